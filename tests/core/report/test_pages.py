import json
import re

import numpy as np
import pytest

from airflow_plugin.core.tasks.table import TASKS
from tests.support.faults import with_hard_keras_layer
from tests.support.pages import opened_report
from tests.support.running import stored
from tests.support.task_examples import evaluate_example, example
from tests.support.zoo import tflite_of

pytestmark = pytest.mark.slow


MARKUP = "<img src=x onerror=alert(1)>$a^$&lt;"


@pytest.mark.parametrize("verdict", ["pass", "fail", "inconclusive"])
def test_each_verdict_leads_its_page_in_light_and_dark(quantgate, digits, browser, verdict):
    model = digits.on_pixels(quantgate) if verdict == "fail" else digits.int8
    test = quantgate.load_test(model=model, requests=200)
    result = quantgate.gate(
        evaluation=digits.evaluate(quantgate, model),
        load_test=test,
        max_accuracy_drop=0.003 if verdict == "inconclusive" else 0.01,
    )
    assert stored(result, "verdict.json")["verdict"] == verdict
    page = opened_report(browser, verdict, result)
    assert ("This model is not promoted." in page.inner_text("header")) == (verdict != "pass")
    assert page.inner_text("h1").lower().startswith(verdict)
    assert page.inner_text(".reason") == result.summary["reason"].replace("`", "")
    assert "Synthetic data was used for: load test" in page.inner_text("header")
    assert page.locator("svg").count() == 4
    parts = page.evaluate("[...document.querySelector('main').children].map(part => part.id || part.localName)")
    assert (parts[:3], set(parts[3:])) == (["header", "table", "advice"], {"details"})
    assert verdict != "fail" or page.evaluate("[...document.images].map(image => image.naturalWidth)") == [8] * 12


def test_markup_in_names_stays_text(quantgate, digits, browser):
    evaluation = digits.evaluate(quantgate, digits.on_pixels(quantgate))
    content = stored(evaluation, "evaluation.json")
    content["classes"], content["outputs"] = [MARKUP] * 10, {MARKUP: content["outputs"]["output_0"]}
    content["layers"][0] |= {"name": f"</text>{MARKUP}"[:30], "sudden_drop": True}
    content["flips"][0]["id"] = f'">{MARKUP}'
    (path := quantgate.folder / f"{MARKUP}.json").write_text(json.dumps(content))
    page = opened_report(browser, "markup", quantgate.gate(evaluation=path, min_sqnr_db=99))
    assert page.locator("img[src=x], [onerror], script").count() == 0
    assert page.inner_text("main").count(MARKUP) > 5
    assert "</text><img" in page.locator("svg").nth(1).text_content()


def test_a_comparison_names_the_smallest_model_that_passes(quantgate, digits, browser):
    models = [
        digits.on_pixels(quantgate),
        quantgate.quantize(model=digits.saved, mode="float16"),
        quantgate.quantize(model=digits.saved, calibration=digits.calibration, keep_float="hidden"),
    ]
    result = quantgate.compare(
        verdicts=[quantgate.gate(evaluation=digits.evaluate(quantgate, model)) for model in models]
    )
    assert [model["verdict"] for model in result.summary["models"]] == ["fail", "pass", "pass"]
    page = opened_report(browser, "comparison", result)
    assert page.inner_text("h1") == "Smallest that passes: float16"
    assert str(tflite_of(models[1])) in page.locator("code").all_inner_texts()
    assert page.locator("figure svg").count() == 1


@pytest.mark.parametrize("task", [task for task in TASKS if task != "classification"])
def test_each_tasks_report_can_be_read_on_any_screen(quantgate, browser, task):
    reference, candidate, arrays = example(task, 600)
    candidate[:200] = candidate[200:400]
    arrays["camera"] = np.arange(600) % 14
    evaluation = evaluate_example(quantgate, reference, candidate, arrays, task=task, slice_by="camera")
    page = opened_report(browser, task, quantgate.gate(evaluation=evaluation))
    assert page.get_by_text("camera: ").count() == 14
    assert re.findall(r"\w\.[A-Z]\w+ |\['|\.00 points", page.inner_text("main")) == []


def test_the_reports_of_a_repair_and_of_an_npu_can_be_read_on_any_screen(quantgate, digits, browser, tmp_path):
    with_hard_keras_layer(digits, tmp_path / "hard.keras")
    hard = quantgate.export(model=tmp_path / "hard.keras", format="tflite")
    limits = {"max_accuracy_drop": 0.02, "pipeline": "repaired"}
    quantgate.gate(evaluation=digits.evaluate(quantgate, digits.int8), **limits)
    model = quantgate.repair(model=hard, calibration=digits.calibration, dataset=digits.pool, **limits)
    compilation = quantgate.compile(model=digits.int8)
    repaired = quantgate.gate(evaluation=digits.evaluate(quantgate, model), **limits)
    assert "a new recipe" in opened_report(browser, "repair", repaired).inner_text("main")
    assert "on the CPU" in opened_report(browser, "npu", quantgate.gate(compilation=compilation)).inner_text("main")
