import html
import re
from pathlib import Path

import numpy as np
import pytest

from airflow_plugin.core.documents import check as codes
from airflow_plugin.core.stages.gate.spec import GateSpec
from airflow_plugin.core.tasks import speech
from tests.support.documents import ROOT
from tests.support.outputs import evaluate
from tests.support.running import refused

RANDOM = np.random.default_rng(1)
LABEL = np.arange(5000) % 10


def scores(label=LABEL, wrong=0):
    answers = np.where(np.arange(len(label)) < wrong, (label + 1) % 10, label)
    return 0.9 * np.eye(10)[answers] + 0.1 * RANDOM.dirichlet(np.ones(10), len(label))


def negated_vectors():
    vectors = RANDOM.normal(size=(1000, 4, 8))
    vectors /= np.linalg.norm(vectors, axis=(1, 2), keepdims=True)
    return vectors, np.where(np.isin(np.arange(1000), [7, 8, 9, 10])[:, None, None], -vectors, vectors)


def answering(answers):
    return scores(np.asarray(answers))


def with_rare_classes(sizes):
    """Return labels whose first classes have these few samples, and whose other classes share the rest."""
    rare = np.repeat(np.arange(len(sizes)), sizes)
    return np.concatenate([rare, len(sizes) + np.arange(10_000 - len(rare)) % (10 - len(sizes))])


def false_wakes():
    label = with_rare_classes([100])
    return answering(label), answering(np.where(np.arange(10_000) < 140, 0, label)), label


def lost_second_choices():
    label, is_second = LABEL, np.arange(5000) < 2000
    reference = scores(wrong=2000) + 0.05 * np.eye(10)[label]
    return reference / 1.05, (reference - 0.05 * is_second[:, None] * np.eye(10)[label]) / 1.03, label


def segmenter_that_loses_a_class():
    reference = RANDOM.normal(size=(40, 32, 32, 3)) * [5, 5, 0] + [0, 0, -50]
    reference[:, :2, :2] = [1, 0, 1.2]
    return reference, reference - [0, 0, 0.3]


RARE = with_rare_classes([2, 2])
LARGE = RANDOM.normal(1000, 3, (1000, 1))
VECTORS = RANDOM.normal(2, 1, (1000, 4, 8))
IS_EARLY = np.arange(1000)[:, None, None] < 2
ONE_CLASS = np.zeros(5000, int)
CASES = {
    "same_recording: whole numbers": ((np.eye(10)[LABEL], np.eye(10)[LABEL], LABEL), {}),
    "loose_budget": ((scores(), scores(wrong=500), LABEL), {"max_accuracy_drop": 0.2}),
    "missing_classes": ((scores(ONE_CLASS), scores(ONE_CLASS), ONE_CLASS), {}),
    "few_samples": ((scores()[:10], scores()[:10]), {"min_agreement": 0.99}),
    "repeated_outputs": ((np.tile(scores()[:10], (500, 1)), np.tile(scores()[:10], (500, 1))), {"min_agreement": 0.99}),
    "worst_sample": (negated_vectors(), {"min_cosine": 0.99}),
    "worst_sample: replaced by the mean": ((VECTORS, np.where(IS_EARLY, 2, VECTORS)), {"min_cosine": 0.99}),
    "worst_sample: zeroed": ((VECTORS, np.where(IS_EARLY, 0, VECTORS)), {"min_sqnr_db": 20}),
    "noisy_output: a large mean": ((LARGE, np.round(LARGE / 8) * 8), {"min_sqnr_db": 30}),
    "noisy_output: no limit": (
        ({"scores": scores(), "age": LARGE.repeat(5, 0)}, {"scores": scores(), "age": LARGE.repeat(5, 0) + 1}, LABEL),
        {},
    ),
    "class_drop: two samples each": ((answering(RARE), answering(np.maximum(RARE, 2)), RARE), {}),
    "class_drop: in a segmenter": (segmenter_that_loses_a_class(), {"min_sqnr_db": 30}),
    "false_answers": (false_wakes(), {}),
    "confidence_shift": ((scores(), 0.095 + 0.05 * scores(), LABEL), {}),
    "top5_drop": (lost_second_choices(), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_doubtful_pass_has_a_warning_that_can_fail_it_or_be_turned_off(quantgate, case):
    (arrays, limits), code = CASES[case], case.partition(":")[0]
    evaluation = evaluate(quantgate, *arrays)
    verdict = quantgate.gate(evaluation=evaluation, **limits).summary
    assert (verdict["verdict"], [warning["code"] for warning in verdict["warnings"]]) == ("pass", [code])
    assert verdict["headline"] == "Pass with 1 warning: look before you ship"
    failed = quantgate.gate(evaluation=evaluation, fail_on=code, **limits).summary
    assert (failed["verdict"], failed["warnings"]) == ("fail", [])
    assert verdict["warnings"][0]["title"] in failed["reason"]
    assert quantgate.gate(evaluation=evaluation, ignore=code, **limits).summary["warnings"] == []


def test_a_healthy_model_has_no_warning(quantgate):
    evaluation = evaluate(quantgate, scores(wrong=5), scores(wrong=15), LABEL)
    verdict = quantgate.gate(evaluation=evaluation, fail_on=sorted(codes.WARNINGS | codes.FINDINGS)).summary
    assert (verdict["headline"], verdict["warnings"]) == ("Pass: good enough to ship", [])


@pytest.mark.parametrize("limits", [{"min_sqnr_db": 30}, {"min_cosine": 0.99}])
def test_outputs_that_were_only_rounded_to_int8_have_no_warning(quantgate, limits):
    outputs = {"map": RANDOM.normal(size=(200, 16, 16, 4)), "tokens": VECTORS[:200], "value": LARGE[:200]}
    steps = {name: np.ptp(values) / 255 for name, values in outputs.items()}
    rounded = {name: np.round(values / steps[name]) * steps[name] for name, values in outputs.items()}
    assert quantgate.gate(evaluation=evaluate(quantgate, outputs, rounded), **limits).summary["warnings"] == []


def test_a_limit_in_the_outputs_own_unit_settles_how_noisy_it_may_be(quantgate):
    evaluation = evaluate(quantgate, LARGE, np.round(LARGE / 8) * 8)
    assert quantgate.gate(evaluation=evaluation, max_absolute_error=5).summary["warnings"] == []


def test_a_model_that_is_likely_beyond_its_budget_is_not_advised_to_loosen_it(quantgate):
    label = np.arange(100) % 10
    answers = np.where(np.arange(100) < 2, (label + 1) % 10, label)
    evaluation = evaluate(quantgate, np.eye(10)[label], np.eye(10)[answers], label)
    verdict = quantgate.gate(evaluation=evaluation).summary
    assert verdict["verdict"] == "inconclusive"
    assert ("`--repair`" in verdict["reason"], "supports a budget" in verdict["reason"]) == (True, False)


def test_warnings_stand_right_below_the_headline_everywhere(quantgate):
    evaluation = evaluate(quantgate, np.eye(10)[LABEL], np.eye(10)[LABEL], LABEL)
    status, text = quantgate.main("gate", "--evaluation", evaluation, "--max-accuracy-drop", "25%", "--pipeline", "p")
    lines = text.splitlines()
    assert (status, lines[0].split()) == (0, ["verdict", "PASS", "with", "2", "warnings"])
    assert [line.split()[0] for line in lines[1:3]] == ["warning", "warning"]
    assert "`--max-accuracy-drop 1%`" in lines[2]
    page = html.unescape(Path(re.search(r"report +(\S+)", text)[1]).read_text())
    assert re.search("<h1>Pass with 2 warnings.*Check before you ship", page.partition("<details")[0], re.S)
    assert "good enough to ship" not in page
    assert "pass with 2 warnings" in quantgate.main("history")[1]
    assert "same_recording" in quantgate.main("history", "--csv")[1]


def test_a_finding_can_fail_the_verdict(quantgate):
    rows = np.arange(5000) % 2500
    evaluation = quantgate.evaluate(
        reference=quantgate.npz("reference", y=scores()[rows]),
        candidate=quantgate.npz("candidate", y=scores()[rows]),
        dataset=quantgate.npz("data", x=rows, label=LABEL),
    )
    assert quantgate.gate(evaluation=evaluation).summary["verdict"] == "pass"
    assert quantgate.gate(evaluation=evaluation, fail_on="identical_samples").summary["verdict"] == "fail"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fail_on": "few_sample"}, '"few_sample" is not one of barely'),
        ({"ignore": "finite_outputs"}, '"finite_outputs" is not one of barely'),
        ({"ignore": "few_samples", "fail_on": "few_samples"}, "both asked for and in ignore"),
        ({"max_accuracy_drop": "150%"}, "which nothing could exceed"),
        ({"max_accuracy_drop": 1}, "write 1% if that was meant"),
        ({"max_class_drop": "5"}, "write 5% if that was meant"),
        ({"min_agreement": 99}, "write 99% if that was meant"),
        ({"max_accuracy_drop": "one%"}, "max_accuracy_drop is 'one%'"),
    ],
)
def test_a_misspelt_code_or_share_is_refused(quantgate, arguments, message):
    with refused(message):
        quantgate.gate(evaluation="unread", **arguments)


def test_a_budget_can_be_written_as_a_percentage(quantgate):
    evaluation = evaluate(quantgate, scores(), scores(), LABEL)
    assert quantgate.gate(evaluation=evaluation, max_accuracy_drop="0.7 %").summary["figures"]["budget"] == 0.007


def test_agreement_has_its_interval_and_count(quantgate):
    evaluation = evaluate(quantgate, scores()[:10], scores()[:10])
    # With every sample agreeing, the exact interval starts where p ** 10 is 0.025.
    assert evaluation.summary["agreement_interval"]["lower"] == pytest.approx(0.025**0.1)
    assert "100.00% (95%: 69.15% to 100.00%) of 10 samples" in quantgate.main("show", evaluation)[1]


def test_the_worst_samples_cosine_stands_beside_the_pooled_one(quantgate):
    errors = evaluate(quantgate, *negated_vectors()).summary["outputs"]["y"]
    assert errors["cosine"] == pytest.approx(1 - 2 * 4 / 1000)
    assert errors["worst_cosine"]["cosine"] == pytest.approx(-1)
    assert errors["worst_cosine"]["id"] in (7, 8, 9, 10)
    assert "pooled" in GateSpec.model_fields["min_cosine"].description


def test_a_gate_with_only_a_load_test_says_that_only_speed_was_checked(quantgate):
    load_test = min(ROOT.glob("tests/store_v1/artifacts/*/*/*/load_test.json"))
    verdict = quantgate.gate(load_test=load_test)
    assert verdict.summary["headline"] == "Pass with 1 warning: only speed was checked"
    assert "only speed was checked" in quantgate.main("show", verdict)[1].splitlines()[0]
    assert quantgate.gate(load_test=load_test, fail_on="speed_only").summary["verdict"] == "fail"


def test_a_comparison_shows_each_budget_and_warns_if_they_differ(quantgate):
    evaluation = min(ROOT.glob("tests/store_v1/artifacts/*/*/*/evaluation.json"))
    strict, loose = (quantgate.gate(evaluation=evaluation, max_accuracy_drop=budget) for budget in (0.001, 0.19))
    comparison = quantgate.compare(verdicts=[strict.uri, loose.uri])
    assert comparison.summary["warnings"][0]["code"] == "different_budgets"
    text = quantgate.main("show", comparison)[1]
    assert "budget 0.10 points" in text
    assert "budget 19 points" in text
    assert "different_budgets" not in str(quantgate.compare(verdicts=[loose.uri, loose.uri]).summary)


def test_every_code_in_the_source_can_be_named_and_is_documented():
    source = "".join(path.read_text() for path in ROOT.glob("airflow_plugin/core/**/*.py"))
    raised = set(re.findall(r'\b(?:code=|_unsound\()"(\w+)"', source)) | codes.OTHER_TEXT | set(speech._FAULTS)
    assert raised - {"different_budgets", "synthetic_data", *codes.HOLDS} == codes.FINDINGS | codes.WARNINGS
    manual = "".join((ROOT / f"docs/reference/{name}.md").read_text() for name in ("evaluation", "tasks"))
    assert [code for code in raised.union(*codes.IGNORABLE.values()) if f"`{code}`" not in manual] == []
