"""`quantgate check` and `api.check`. tests/operators/test_check_model.py has the same chain as tasks."""

import json
import os
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from airflow_plugin import api
from tests.support.faults import with_hard_keras_layer
from tests.support.images import write_digit_photos
from tests.support.pipelines import WEIGHTS, linear_model, samples
from tests.support.running import bare_outputs, descendants, in_process, refused
from tests.support.zoo import tflite_of

pytestmark = pytest.mark.slow


@pytest.fixture
def check(quantgate, digits):
    def run(**options):
        defaults = {"model": tflite_of(digits.float), "dataset": digits.data, "store": quantgate.root}
        with in_process():
            return api.check(**defaults | options)

    return run


def test_a_check_gives_the_bare_interpreters_figures_and_the_model_that_the_stages_make(check, digits, tmp_path):
    result = check(model=digits.keras, calibration=digits.pool, output=tmp_path / "int8.tflite")
    data = np.load(digits.data)
    reference, candidate = (
        np.mean(bare_outputs(path, data["image"]).argmax(axis=1) == data["label"])
        for path in (tflite_of(digits.float), tmp_path / "int8.tflite")
    )
    assert (result.verdict, result.metric) == ("pass", "top1")
    assert (result.reference_value, result.candidate_value) == pytest.approx((reference, candidate))
    assert Path(result.model, "1/model.tflite").read_bytes() == (tmp_path / "int8.tflite").read_bytes()
    assert result.summary["provenance"]["calibration_note"].startswith("200 samples")


def test_a_second_check_with_another_budget_computes_only_the_verdict(check, quantgate, digits):
    assert check(candidate=tflite_of(digits.int8))
    before = set(quantgate.artifacts())
    result = check(candidate=tflite_of(digits.int8), max_size_bytes=10)
    assert (result.verdict, bool(result)) == ("fail", False)
    assert set(quantgate.artifacts()) - before == {Path(result.uri)}


def test_new_weights_do_not_prepare_the_photos_again_and_a_small_pool_is_taken_whole(
    check, quantgate, digits, tmp_path
):
    write_digit_photos(digits, tmp_path)
    photos = {"dataset": tmp_path / "photos/val", "calibration": tmp_path / "photos/train", "divide_by": 255}
    first = check(model=digits.keras, **photos)
    datasets = quantgate.artifacts("dataset")
    with_hard_keras_layer(digits, tmp_path / "other.keras", factor=2)
    check(model=tmp_path / "other.keras", **photos)
    assert first.reference_value > 0.9
    assert first.summary["provenance"]["calibration_note"].startswith("150 samples")
    assert quantgate.artifacts("dataset") == datasets
    assert quantgate.main("reproduce", first.uri)[0] == 0
    with refused("calibration_count is 200, but the pool has only 150 samples"):
        check(**photos, calibration_count=200)


def test_a_failed_model_is_not_written_and_a_repair_mends_it(check, quantgate, digits, tmp_path):
    with_hard_keras_layer(digits, tmp_path / "hard.keras")
    files = [tmp_path / name for name in ("int8.tflite", "junit.xml", "report.md", "report.html")]
    words = ["--model", tmp_path / "hard.keras", "--calibration", digits.pool, "--dataset", digits.data]
    assert quantgate.main("check", *words, "--output", *files)[0] == 1
    assert [path.exists() for path in files] == [False, True, True, True]
    assert int(ElementTree.parse(files[1]).find("testsuite").get("failures")) > 0

    (tmp_path / "limits.toml").write_text('max_accuracy_drop = "2%"\nallow_inconclusive = true')
    status, printed = quantgate.main("check", *words, "--repair", "--limits", tmp_path / "limits.toml", "--json")
    result = json.loads(printed.splitlines()[-1])
    repair = quantgate.store.open(result["model"]).manifest
    assert (status, repair.summary["repaired"], repair.spec["max_accuracy_drop"]) == (0, True, 0.02)
    assert repair.summary["tuning_samples"] + result["summary"]["figures"]["samples"] == 1000


def test_with_a_pipeline_a_check_is_a_night_that_can_be_promoted_and_compared_with(check, quantgate, digits):
    first = check(candidate=tflite_of(digits.int8), pipeline="p")
    assert quantgate.promote(model=first.model, verdict=first.uri).summary["version"] == 1
    second = check(calibration=digits.pool, calibration_count=50, pipeline="p")
    assert second.summary["figures"]["baseline_drop"] is not None
    assert "calibration" in [change["what"] for change in second.summary["changes"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_acuracy_drop": 0.1}, 'did you mean "max_accuracy_drop"?'),
        ({"max_accuracy_drop": "a lot"}, "max_accuracy_drop is 'a lot'"),
        ({"calibration_count": 0}, "calibration_count is 0"),
        ({"candidate": "int8.tflite"}, "give either candidate or calibration"),
        ({"max_p99_ms": 5}, "max_p99_ms needs requests"),
        ({"max_trials": 5}, "max_trials needs repair"),
        ({"output": "report.pdf"}, "it must be a file that ends in .html"),
        ({"limits": "absent.toml"}, "absent.toml does not exist"),
        ({"dataset": "absent.npz"}, "absent.npz does not exist"),
    ],
)
def test_a_mistake_is_refused_before_any_work(check, quantgate, digits, options, message):
    with refused(message):
        check(calibration=digits.pool, **options)
    assert not quantgate.artifacts()


def test_advice_is_spelt_as_its_reader_would_write_it(check, quantgate, digits):
    files = {"model": tflite_of(digits.float), "candidate": tflite_of(digits.int8), "dataset": digits.data}
    words = ["check", *(word for name, path in files.items() for word in (f"--{name}", path))]
    result, (_, printed) = check(**files, max_accuracy_drop="50%"), quantgate.main(*words, "--max-accuracy-drop", "50%")
    assert "A usual limit is `--max-accuracy-drop 1%`. [" in printed
    assert result.summary["warnings"][0]["next_step"] == 'A usual limit is `max_accuracy_drop="1%"`.'
    assert "--max" not in result.html
    assert "error: --max-p99-ms needs requests" in quantgate.main(*words, "--max-p99-ms", 5)[1]


def test_the_reference_is_recorded_beside_the_quantiser_and_ends_with_it(quantgate, tmp_path):
    model = linear_model(tmp_path / "model.onnx", WEIGHTS)
    data = quantgate.npz(**samples(2000, 2))
    with refused("no_such_layer"):
        api.check(model=model, dataset=data, keep_float="no_such_layer", store=quantgate.root)
    assert not descendants(os.getpid(), "airflow_plugin.core.stages")


def test_models_in_the_wrong_places_are_named_by_their_options(check, digits, tmp_path):
    with refused("model is quantised already; give it as candidate"):
        check(model=tflite_of(digits.int8), calibration=digits.pool)
    with refused("candidate is not quantised"):
        check(candidate=tflite_of(digits.float))
    with refused("candidate: ", "absent.tflite does not exist"):
        check(candidate="absent.tflite")
    with refused("must not calibrate it"):
        check(calibration=digits.data)
    own = shutil.copy(tflite_of(digits.float), tmp_path)
    with refused("output is the same file as model"):
        check(model=own, calibration=digits.pool, output=own)


def test_a_result_shows_its_report_in_a_notebook_without_restyling_it(check, digits, browser):
    page = browser.new_page()
    page.set_content(f"<h1>Notebook</h1>{check(candidate=tflite_of(digits.int8))._repr_html_()}")
    assert page.frame_locator("iframe").locator("h1").inner_text() == "Pass: good enough to ship"
    assert page.locator("h1").evaluate("heading => getComputedStyle(heading).fontSize") == "32px"


def test_one_dataset_is_enough_and_what_calibrates_never_judges(check, quantgate, digits):
    result = check(ignore="calibration_overlap")
    (picked,) = (
        path for path in quantgate.artifacts("dataset") if quantgate.store.open(str(path)).manifest.command == "sample"
    )
    rows = np.concatenate([np.load(part)["id"] for part in picked.glob("part-*.npz")])
    data, others = np.load(digits.data), np.setdiff1d(np.arange(1000), rows)
    answers = bare_outputs(Path(result.model, "1/model.tflite"), data["image"][others]).argmax(axis=1)
    assert (len(rows), result.summary["figures"]["samples"], result.summary["findings"]) == (200, 800, [])
    assert result.candidate_value == pytest.approx(np.mean(answers == data["label"][others]))
    backwards = quantgate.npz(**{name: array[::-1] for name, array in data.items()})
    assert check(dataset=backwards).candidate_value == result.candidate_value


def test_a_report_sets_size_and_speed_beside_the_float_models_and_can_limit_the_speed(check, digits):
    result = check(candidate=tflite_of(digits.int8), max_latency_ratio=0.001)
    sizes = [result.summary["size"][side]["bytes"] for side in ("reference", "candidate")]
    assert sizes == [tflite_of(model).stat().st_size for model in (digits.float, digits.int8)]
    (failed,) = (found for found in result.summary["checks"] if found["status"] == "fail")
    assert (failed["name"], failed["value"]) == ("max_latency_ratio", result.summary["speed"]["latency_ratio"])
    assert "ms for a sample, against" in result.markdown
    assert result.summary["metrics"]["top1"]["drop"]["estimate"] == pytest.approx(result.drop)


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (None, {}, "The data has no labels"),
        (None, {"max_accuracy_drop": "1%", "min_sqnr_db": 10}, "max_accuracy_drop is set, but cannot be measured"),
        (lambda labels: np.append(labels[:-1], 10), {}, "dataset has labels beyond the model's 10 classes"),
        (np.copy, {"task": "binary"}, "the task binary does not fit"),
        (np.copy, {"max_drop": "auc=1%"}, 'max_drop names "auc"'),
        (np.copy, {"max_metric_drop": 1}, "max_metric_drop is set, but cannot be measured"),
        (np.copy, {"slice_by": "camera"}, 'slice_by is "camera"'),
    ],
)
def test_what_could_give_no_verdict_is_refused_before_quantising(check, quantgate, digits, labels, options, message):
    data = np.load(digits.data)
    dataset = quantgate.npz(image=data["image"], **({"label": labels(data["label"])} if labels else {}))
    with refused(message):
        check(dataset=dataset, **options)
    assert (len(quantgate.artifacts("model")), quantgate.artifacts("recording")) == (1, [])


def test_the_help_fits_a_screen_and_shows_only_what_exists(quantgate):
    short, whole = (quantgate.command("check", option).stdout for option in ("--help", "--help-all"))
    assert len(short.splitlines()) < 24 and max(map(len, short.splitlines())) <= 80
    assert (short.count("quantgate check --model"), short.count("\n  --")) == (3, 12)
    assert set(re.findall(r"--[\w-]+", short)) < set(re.findall(r"--[\w-]+", whole))


def test_samples_that_calibrate_do_not_judge_and_nor_do_their_groups(check, quantgate, digits):
    data = dict(np.load(digits.data))
    count = len(data["label"]) // 10 * 10
    data = {name: array[:count] for name, array in data.items()}
    options = {"model": digits.keras, "dataset": quantgate.npz(**data, video=np.arange(count) % 10), "columns": "video"}
    for group_by, set_aside in [(None, 60), ("video", count // 5)]:
        result = check(**options, calibration_count=60, group_by=group_by)
        assert result.summary["provenance"]["calibration_note"].startswith("60 samples")
        assert result.summary["figures"]["samples"] == count - set_aside
