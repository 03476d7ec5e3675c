"""The manual's commands and examples are real."""

import datetime
import re
import runpy
import shlex

import numpy as np
import pytest

from airflow_plugin.cli.arguments import spec_from
from airflow_plugin.cli.main import build_parser
from airflow_plugin.core.execution.invocation import AirflowRun
from airflow_plugin.core.stages.table import SPECS
from tests.support.documents import PAGES, ROOT, blocks, commands
from tests.support.images import encoded, tree
from tests.support.task_examples import example
from tests.support.texts import (
    sentences,
    tagged_sentences,
    tagger,
    text_model,
    tokenizer,
    write_conll,
    write_search_data,
)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    for words in commands(page, "quantgate"):
        arguments = build_parser()[0].parse_args(words)
        assert arguments.subcommand not in SPECS or spec_from(arguments, SPECS[arguments.subcommand])
    for target, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text()):
        assert (page.parent / target).exists()
        headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
        ]


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in PAGES if page.name != "arguments.md") <= 20_000


@pytest.mark.slow
def test_the_reference_is_current():
    assert (
        runpy.run_path(str(ROOT / "docs" / "write_reference.py"))["reference"]()
        == (ROOT / "docs/reference/arguments.md").read_text()
    )


@pytest.mark.slow
def test_the_example_dags_in_the_docs_parse():
    examples = [code for page in PAGES for code in blocks(page, "python") if "with DAG" in code]
    assert examples
    for code in examples:
        exec(code, {"__file__": "dags/mine.py"})


@pytest.mark.slow
def test_the_manuals_rollback_and_pruning_commands_succeed(quantgate, digits):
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
    listed = commands(ROOT / "docs/how-to/roll-back-and-prune.md", "quantgate")
    assert [quantgate.main(*words)[0] for words in listed] == [0] * 3


def write_masked_photos(folder, masks):
    """Write the files from which the manual's example makes the same labels again."""
    random, names = np.random.default_rng(0), [f"{number:04d}.png" for number in range(len(masks))]
    photos = {name: encoded(np.resize(random.integers(256, size=8, dtype="u1"), (8, 8))) for name in names}
    tree(folder / "photos", photos)
    tree(folder / "masks", {name: encoded(mask.astype("u1")) for name, mask in zip(names, masks, strict=True)})


def write_texts(folder, task):
    if task == "speech":
        texts = sentences(1500)
        for name, shift in (("metadata", 0), ("float", 7), ("int8", 7)):
            heard = [text.replace(f"w{shift} ", "") if shift else text for text in texts]
            heard[0] += " too" * (name == "int8")
            (folder / f"{name}.csv").write_text(
                "id,text\n" + "".join(f"{row},{text}\n" for row, text in enumerate(heard))
            )
    elif task == "tagging":
        tagger(folder), write_conll(folder / "test.conll", *tagged_sentences(900))
    else:
        text_model(folder / "embedder.onnx", gives_tokens=True), tokenizer(folder / "tokenizer.json")
        texts = sentences(200)
        write_search_data(folder / "corpus", [f"{text} w1" for text in texts], texts, [{row: 1} for row in range(200)])


@pytest.mark.parametrize("heading", ["Kinds of model", "Segmentation", "Speech", "Tagging", "Retrieval"])
def test_each_tasks_example_passes_a_healthy_model(quantgate, monkeypatch, heading):
    task = "binary" if heading == "Kinds of model" else heading.lower()
    has_photos = task == "segmentation"
    reference, candidate, arrays = example(task, 300 if has_photos else 4000)
    quantgate.npz("float", y=reference), quantgate.npz("int8", y=candidate)
    if has_photos:
        write_masked_photos(quantgate.folder, arrays["label"])
    elif task in ("speech", "tagging", "retrieval"):
        write_texts(quantgate.folder, task)
    else:
        quantgate.npz("data", **arrays, microphone=np.arange(4000) % 3)
    script = re.search(
        rf"^#+ {heading}\n.*?```sh\n(.*?)```", (ROOT / "docs/reference/tasks.md").read_text(), re.M | re.S
    )[1]
    monkeypatch.chdir(quantgate.folder)
    for line in script.splitlines():
        status, printed = quantgate.main(*shlex.split(line)[1:])
        assert status == 0, printed
    assert re.search("^verdict +PASS\nreason", printed, re.M), printed
