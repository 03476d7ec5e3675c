import numpy as np
import pytest

from tests.support.outputs import evaluate
from tests.support.running import refused

LIMITS = '# Agreed with the café team\nmin_sqnr_db = 90\nignore = ["few_samples"]\n\n[max_drop]\ntop1 = "5%"\n'


@pytest.fixture
def gate(quantgate):
    label = np.arange(300) % 6
    evaluation = evaluate(quantgate, np.eye(6)[label], np.eye(6)[label] + 0.01, label)

    def run(content, **arguments):
        (quantgate.folder / "limits.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return quantgate.gate(evaluation=evaluation, limits=quantgate.folder / "limits.toml", **arguments)

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_gives_the_verdict_of_the_same_arguments(quantgate, gate, encoding):
    from_file = gate(LIMITS.replace("\n", "\r\n").encode(encoding))
    evaluation = from_file.inputs["evaluation"].uri
    given = quantgate.gate(evaluation=evaluation, min_sqnr_db=90, ignore="few_samples", max_drop="top1=5%")
    assert from_file.summary == given.summary
    assert from_file.summary["verdict"] == "fail"


def test_an_argument_overrides_the_file_and_the_verdict_outlives_it(quantgate, gate):
    verdict = gate(LIMITS, min_sqnr_db=10)
    (quantgate.folder / "limits.toml").unlink()
    assert verdict.summary["verdict"] == "pass"
    assert quantgate.main("reproduce", verdict)[0] == 0


def test_a_run_cannot_choose_the_file_nor_loosen_its_limits_and_still_promote(gate):
    with refused("limits is for the DAG's author to set"):
        gate(LIMITS, untrusted=["limits"])
    verdict = gate(LIMITS, min_sqnr_db=10, untrusted=["min_sqnr_db"], authors_values={"min_sqnr_db": None})
    assert "looser_gate" in [warning["code"] for warning in verdict.summary["warnings"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("max-accuracy-drop = 0.01", 'did you mean "max_accuracy_drop"?'),
        ("[limits]\nmax_accuracy_drop = 0.01", '"limits" is no limit of the gate'),
        ("max_accuracy_drop = 1%", "is not TOML"),
        ("max_accuracy_drop = 0.01\nmax_accuracy_drop = 0.5", "is not TOML"),
        ("max_accuracy_drop = 5", "max_accuracy_drop is 5"),
        ('ignore = ["identical_samples"]', "is for an earlier stage"),
        ("fail_if_rejected = false", "is no limit of the gate"),
        ('max_size_bytes = ""', "max_size_bytes is empty"),
        ("# Nothing yet", "there are no limits"),
    ],
)
def test_a_file_that_would_guard_less_than_it_says_is_refused(gate, content, message):
    with refused("limits.toml", message):
        gate(content)


@pytest.mark.parametrize(
    ("content", "arguments", "budgets"),
    [
        ('max_drop = {top1 = "10%"}', {"max_accuracy_drop": "1%"}, [0.01]),
        ('max_accuracy_drop = "1%"', {"max_drop": "top1=10%"}, [0.1]),
        ('max_drop = {top1 = "2%"}', {"max_drop": "top5=10%"}, [0.02, 0.1]),
        ('max_relative_drop = {top5 = "10%"}', {}, [0.01, 0.1]),
    ],
)
def test_an_argument_replaces_only_the_files_budget_for_the_same_metric(gate, content, arguments, budgets):
    assert (
        sorted(check["limit"] for check in gate(content, **arguments).summary["checks"] if check["interval"]) == budgets
    )
