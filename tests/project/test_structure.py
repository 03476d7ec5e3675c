"""Rules of the code's layout that import-linter cannot state."""

import ast
import re
import tomllib

from airflow_plugin.core.backends.table import FORMATS
from airflow_plugin.core.base.tools import MODULES_BY_EXTRA
from tests.support.documents import ROOT

PACKAGE = ROOT / "airflow_plugin"


def source_files(*suffixes):
    return {str(path.relative_to(PACKAGE)): path for path in PACKAGE.rglob("*") if path.suffix in suffixes}


def test_only_the_classification_task_and_released_names_know_top_1():
    files = source_files(".py", ".html")
    knowing = {name for name, path in files.items() if re.search(r"top[-_]?1", path.read_text(), re.IGNORECASE)}
    assert knowing == {
        "core/tasks/classification.py",
        "core/tasks/class_order.py",  # A part of that task.
        "core/tasks/embedding.py",  # It has a metric of that name.
        "core/documents/measurements.py",  # The stored `accuracy`.
        "core/documents/upgrade.py",
        "core/documents/history.py",  # The stored `reference_top1` and `candidate_top1`.
        "core/options/scoring.py",
        "core/stages/gate/spec.py",  # The help of the gate's options.
    }


def test_only_the_back_ends_compare_a_formats_name():
    names = {model_format.name for model_format in FORMATS} | {model_format.suffix for model_format in FORMATS} - {""}
    comparing = set()
    for file_name, path in source_files(".py").items():
        for node in ast.walk(ast.parse(path.read_text())):
            is_comparison = isinstance(node, ast.Compare | ast.MatchValue)
            if is_comparison and any(isinstance(part, ast.Constant) and part.value in names for part in ast.walk(node)):
                comparing.add(file_name)
    assert {name for name in comparing if not name.startswith("core/backends/")} == set()


def test_no_two_classes_share_a_name():
    names = [
        name
        for path in source_files(".py").values()
        for name in re.findall(r"^class ([A-Z]\w+)", path.read_text(), re.M)
    ]
    assert {name for name in names if names.count(name) > 1} == set()


def test_both_distributions_require_the_same_versions():
    full, slim = (tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"] for folder in (".", "slim"))

    def with_extras(*extras):
        requirements = set(slim["dependencies"])
        for requirement in (item for extra in extras for item in slim["optional-dependencies"][extra]):
            own_extras = re.fullmatch(rf"{slim['name']}\[(.*)\]", requirement)
            requirements |= with_extras(*own_extras[1].split(",")) if own_extras else {requirement}
        return requirements

    assert with_extras("airflow", "tensorflow") == set(full["dependencies"])
    for extra, requirements in full["optional-dependencies"].items():
        assert with_extras("airflow", "tensorflow", extra) == {*full["dependencies"], *requirements}
    assert set(MODULES_BY_EXTRA) == set(slim["optional-dependencies"])
