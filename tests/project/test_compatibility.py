"""What users' programs and stores rely on."""

import inspect
import json
import os
import re
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from airflow_plugin.cli.main import build_parser
from airflow_plugin.core.base.settings import SETTING_DESCRIPTIONS
from airflow_plugin.core.documents import check as codes
from airflow_plugin.core.documents.comparison import ComparisonSummary
from airflow_plugin.core.documents.evaluation import EvaluationSummary
from airflow_plugin.core.documents.load_test import LoadTestSummary
from airflow_plugin.core.documents.manifest import Manifest
from airflow_plugin.core.documents.model import QuantizeSummary
from airflow_plugin.core.documents.repair import RepairSummary
from airflow_plugin.core.documents.verdict import VerdictSummary
from airflow_plugin.core.execution.reuse import Identity
from airflow_plugin.core.stages.table import SPECS
from tests.support.documents import PAGES, ROOT, all_operators
from tests.support.running import stored

TESTS = ROOT / "tests"


DAGS = sorted(ROOT.glob("dags/*.py"))


def surface():
    """One line for each name that the manual shows, with its default."""
    from airflow_plugin import api, hooks, notifications, task_groups
    from airflow_plugin.web.app import app

    for name, operator in all_operators().items():
        for argument, field in operator.SPEC.model_fields.items():
            yield f"{name}({argument}{'' if field.is_required() else f'={field.default!r}'})"
    for module in (task_groups, api, notifications):
        for name in module.__all__:
            item, full_name = getattr(module, name), f"{module.__name__.removeprefix('airflow_plugin.')}.{name}"
            if name.endswith("Error"):
                yield full_name
            elif callable(item):
                parameters = inspect.signature(item).parameters.values()
                yield from (f"{full_name}({parameter.replace(annotation=parameter.empty)})" for parameter in parameters)
    yield from (
        f"task_groups.LOAD_TEST_POOL={task_groups.LOAD_TEST_POOL}",
        f"hooks.TensorFlowServingHook {hooks.TensorFlowServingHook.conn_type}",
    )
    for name, parser in build_parser()[1].parsers.items():
        yield from (
            f"quantgate {name} {option}"
            for a in parser._actions
            for option in a.option_strings or [a.dest]
            if option not in ("-h", "--help")
        )
    code = re.findall(r"```.*?```|`[^`\n]+`", "".join(map(Path.read_text, PAGES)), re.DOTALL)
    documented, released = set(re.findall(r"\w+", " ".join(code))), (TESTS / "public_surface.json").read_text()
    for summary in (
        EvaluationSummary,
        VerdictSummary,
        ComparisonSummary,
        QuantizeSummary,
        LoadTestSummary,
        RepairSummary,
    ):
        stage = summary.__name__.removesuffix("Summary")
        lines = {key: f"summary {stage} {key}" for key in summary.model_fields}
        yield from (line for key, line in lines.items() if key in documented or f'"{line}"' in released)
    yield from (f"code {code}" for code in (codes.FINDINGS | codes.WARNINGS).union(*codes.IGNORABLE.values()))
    yield from (f"setting {name}" for name in SETTING_DESCRIPTIONS)
    yield from (f"route {route.path}" for route in app.routes)
    for path in DAGS:
        dag = runpy.run_path(str(path))["dag"]
        yield from (f"dag {dag.dag_id} {name}={dag.params[name]!r}" for name in dag.params)


@pytest.mark.slow
def test_the_public_surface_only_grows():
    path, actual = TESTS / "public_surface.json", sorted(surface())
    assert set(json.loads(path.read_text())) - set(actual) == set(), "these are released, and must keep working"
    if os.environ.get("QUANTGATE_TEST_ACCEPT_SURFACE"):
        path.write_text(json.dumps(actual, indent=0) + "\n")
    assert json.loads(path.read_text()) == actual


def test_a_released_result_keeps_its_key_unless_its_stage_has_a_higher_revision():
    """Only a raised REVISION, which declares the old result wrong, may stop a store's results from being reused."""
    reused = set()
    for path in TESTS.glob("store_v*/artifacts/*/*/*/manifest.json"):
        manifest = Manifest.parse(path.read_bytes(), path)
        if manifest.revision != SPECS[manifest.command].REVISION:
            assert manifest.revision < SPECS[manifest.command].REVISION
        elif (spec := SPECS[manifest.command].build(manifest.spec)).is_reusable():
            versions = {name: text for name, text in manifest.libraries.items() if name not in ("quantgate", "python")}
            identity = Identity(spec, versions, SimpleNamespace(architecture="x86_64"))
            assert identity.key({name: origin.digest for name, origin in manifest.inputs.items()}) == manifest.key
            reused.add(manifest.command)
    assert reused == {"join"}


def test_a_store_of_the_first_release_opens_whole(quantgate):
    """The store holds two promoted nights of a model that gives x/2 + 2, and one artifact of every kind."""
    from airflow_plugin.core.documents.comparison import Comparison
    from airflow_plugin.core.documents.verdict import Verdict
    from airflow_plugin.web.nights import trend_page
    from airflow_plugin.web.runs import RunPages
    from airflow_plugin.web.site import DagSite
    from airflow_plugin.web.versions import VersionPages

    shutil.copytree(TESTS / "store_v1", quantgate.root)
    assert all(quantgate.main("show", path)[0] == 0 for path in quantgate.artifacts())
    for path in quantgate.artifacts():
        artifact = quantgate.store.open(str(path))
        artifact.verify(path, artifact.manifest.files, quantgate.store.known_digests)
    first = {}
    for path in sorted(quantgate.artifacts(), key=lambda path: path.name):
        first.setdefault(quantgate.store.open(str(path)).manifest.command, path)
    x = quantgate.arrays("dataset", source=first["dataset"])["x"]
    np.testing.assert_allclose(
        quantgate.arrays("record", model=first["quantize"], dataset=first["dataset"])["y"], x / 2 + 2, atol=0.02
    )
    again = quantgate.evaluate(reference=first["record"], candidate=first["join"], dataset=first["dataset"])
    released_errors = json.loads((first["evaluate"] / "evaluation.json").read_text())["outputs"]["y"]
    assert stored(again, "evaluation.json")["outputs"]["y"].items() >= released_errors.items()
    results = {"evaluation": first["evaluate"], "load_test": first["load-test"], "compilation": first["compile"]}
    assert (
        quantgate.gate(**results, max_accuracy_drop=0.5, max_cpu_operators=2, pipeline="example").summary[
            "last_good_date"
        ]
        == "2026-01-02"
    )
    assert Verdict.parse((first["gate"] / "verdict.json").read_bytes(), "verdict").accepted
    assert len(Comparison.parse((first["compare"] / "comparison.json").read_bytes(), "comparison").models) == 2
    site = DagSite(quantgate.store, "example", "")
    assert "2 nights" in trend_page(site).html
    assert "good enough to ship" in RunPages(site, "run-1").report().html
    versions = VersionPages(site, "example")
    assert "Version 2 is live since 2026-01-02" in versions.listing(1, may_roll_back=False).html
    assert b"".join(versions.downloads(1).open("model").pieces) == (first["quantize"] / "1/model.tflite").read_bytes()
    assert quantgate.main("rollback", "--pipeline", "example")[0] == 0
    assert (quantgate.root / "promoted/example/3/model.tflite").read_bytes() == (
        first["quantize"] / "1/model.tflite"
    ).read_bytes()


def test_a_store_of_version_2_opens_whole(quantgate):
    """It holds a detector's night with slices, a regression model's dataset and recording, and a repaired model."""
    from airflow_plugin.core.documents.model import Recipe, RecipeFile

    shutil.copytree(TESTS / "store_v2", quantgate.root)
    by_kind = {path.parent.parent.name: path for path in sorted(quantgate.artifacts(), key=lambda path: path.name)}
    for kind in ("dataset", "recording", "evaluation", "verdict"):
        assert json.loads((by_kind[kind] / f"{kind}.json").read_text())["format_version"] == 2
    assert all(quantgate.main("show", path)[0] == 0 for path in quantgate.artifacts())
    arrays = quantgate.arrays("dataset", source=by_kind["dataset"])
    assert (arrays["label"].tolist(), arrays["site"].tolist()) == ([2.5, 3.5], ["door", "yard"])
    again = quantgate.gate(evaluation=by_kind["evaluation"], pipeline="boxes").summary
    released = json.loads((by_kind["verdict"] / "verdict.json").read_text())["checks"]
    intervals = [[check["interval"] for check in checks if check["interval"]] for checks in (again["checks"], released)]
    assert intervals[0] == intervals[1] != []
    assert {check["name"] for check in released} <= {check["name"] for check in again["checks"]}
    assert "mAP" in quantgate.main("history")[1]
    assert RecipeFile.read_from(by_kind["model"]).recipe == Recipe(without_outliers=True)


def test_a_store_of_release_0_3_opens_whole(quantgate):
    """It holds three grey images, an .onnx that gives an image's mean, and a recording of the two."""
    from airflow_plugin.core.documents.recording import DecodedImages, FedParts

    shutil.copytree(TESTS / "store_v3", quantgate.root)
    assert all(quantgate.main("show", path)[0] == 0 for path in quantgate.artifacts())
    (dataset,), (model,), (recording,) = map(quantgate.artifacts, ("dataset", "model", "recording"))
    assert DecodedImages.read_from(dataset).facts[0].original_size == (6, 8)
    assert FedParts.read_from(recording).parts[0].inputs["image"].range.min == 10
    assert quantgate.arrays("dataset", source=dataset)["label"].tolist() == [0, 0, 1]
    np.testing.assert_allclose(quantgate.arrays("record", model=model, dataset=dataset)["y"][:, 0], [10, 20, 30], 1e-6)
    np.testing.assert_allclose(quantgate.arrays("join", shards=[recording])["y"][:, 0], [10, 20, 30], 1e-6)


def test_a_store_of_release_0_4_opens_whole(quantgate):
    """A classifier of two classes was promoted twice and rolled back. Its second night was then begun again."""
    shutil.copytree(TESTS / "store_v4", quantgate.root)
    assert all(quantgate.main("show", path)[0] == 0 for path in quantgate.artifacts())
    nights = json.loads(quantgate.main("history", "--json")[1])["nights"]
    assert [night["verdict"] for night in nights] == ["pass", "unfinished"]
    assert quantgate.main("history")[1].count("verdict") == 1
    verdict = max(quantgate.artifacts("verdict"), key=lambda path: path.name)
    released = json.loads((verdict / "verdict.json").read_text())
    assert released["format_version"] == 3
    evaluation = quantgate.store.open(str(verdict)).follow_inputs("evaluation").uri
    again = quantgate.gate(evaluation=evaluation, max_accuracy_drop="15%", pipeline="example").summary
    assert (again["figures"]["drop"], again["figures"]["samples"]) == (0, 60)
    assert "rolled_back" in [warning["code"] for warning in again["warnings"]]


def twelve_disagreements(quantgate):
    scores = np.eye(3)[np.arange(12) % 3]
    files = {"reference": {"y": scores}, "candidate": {"y": scores[:, [1, 2, 0]]}, "unlabelled": {"x": np.eye(12)}}
    return {"pipeline": "p", **{name: quantgate.npz(name, **arrays) for name, arrays in files.items()}}


def test_the_labels_of_release_0_4_still_belong_to_their_samples(quantgate):
    """Five have the reference's answer as their label. The hashes of the samples must never change either."""
    shutil.copytree(TESTS / "store_labels", quantgate.root)
    summary = quantgate.evaluate(**twelve_disagreements(quantgate)).summary
    assert [drop for _, _, drop in summary["metrics"]["top1"]["drops"]["disagreements"]["labelled"]] == [1] * 5
