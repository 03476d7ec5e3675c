"""The manual's commands and examples are real."""

import datetime
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from airflow_plugin.cli.arguments import spec_from
from airflow_plugin.cli.main import build_parser
from airflow_plugin.core.execution.invocation import AirflowRun
from airflow_plugin.core.specs.table import SPECS
from tests.support.documents import PAGES, ROOT, blocks, commands


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    for words in commands(page, "quantgate"):
        arguments = build_parser()[0].parse_args(words)
        assert arguments.subcommand not in SPECS or spec_from(arguments, SPECS[arguments.subcommand])
    for target, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text()):
        assert (page.parent / target).exists()
        headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]


@pytest.mark.slow
def test_the_reference_is_current():
    assert (
        runpy.run_path(str(ROOT / "docs" / "write_reference.py"))["reference"]()
        == (ROOT / "docs" / "reference.md").read_text()
    )


@pytest.mark.slow
def test_the_example_dags_in_the_docs_parse():
    examples = [code for page in PAGES if page.name != "developing.md" for code in blocks(page, "python")]
    assert examples
    for code in examples:
        exec(code, {})


@pytest.mark.slow
def test_the_readmes_walk_through_passes_and_writes_its_report(quantgate, digits):
    for path in (digits.keras, digits.data, digits.pool):
        shutil.copy(path, quantgate.folder)
    (script,) = [code for code in blocks(ROOT / "README.md", "sh") if "quantgate gate" in code]
    environment = f"export QUANTGATE_STORE={shlex.quote(str(quantgate.root))} PATH={Path(sys.executable).parent}:$PATH"
    done = subprocess.run(
        ["sh", "-e", "-c", f"{environment}\n{script}"], cwd=quantgate.folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "PASS" in done.stdout
    assert (quantgate.folder / "report.html").is_file()


@pytest.mark.slow
def test_the_manuals_history_and_retention_commands_succeed(quantgate, digits):
    for day in (1, 2):
        model = quantgate.quantize(
            model=digits.float, calibration=quantgate.sample(dataset=digits.pool, count=100 * day)
        )
        night = AirflowRun("nightly_tflite", "run", datetime.date(2026, 3, day))
        quantgate.promote(
            model=model,
            verdict=quantgate.gate(
                evaluation=digits.evaluate(quantgate, model), max_accuracy_drop=0.05, airflow_run=night
            ),
        )
    listed = [words for words in commands(ROOT / "docs" / "running.md", "quantgate") if words[0] != "init"]
    assert [quantgate.main(*words)[0] for words in listed] == [0] * 8
