import json

import pytest

from tests.support.language import write_rows
from tests.support.running import refused


def logged(folder, prompt="p", **scores_by_task):
    """A run's folder, with the fields that lm-evaluation-harness writes for a task with choices."""
    folder.mkdir()
    for task, scores in scores_by_task.items():
        rows = [
            {"doc_id": number, "filter": "none", "metrics": ["acc"], "acc": float(score), "prompt_hash": prompt}
            for number, score in enumerate(scores)
        ]
        write_rows(folder / f"samples_{task}_2026-05-01T10-20-30.123456.jsonl", rows[:: 1 if prompt == "p" else -1])
    return folder


def test_each_benchmark_is_paired_and_gated_by_itself(quantgate, tmp_path):
    right = [1] * 600 + [0] * 400
    reference = logged(tmp_path / "float", arc=right, piqa=right)
    evaluation = quantgate.evaluate(
        reference=reference, candidate=logged(tmp_path / "q", arc=right, piqa=[0] * 50 + right[50:])
    )
    metrics = evaluation.summary["metrics"]
    assert [metrics[name]["candidate"] for name in ("arc", "piqa")] == pytest.approx([0.6, 0.55])
    verdict = quantgate.gate(evaluation=evaluation).summary
    assert (verdict["verdict"], "piqa" in verdict["reason"]) == ("fail", True)
    assert "60.00% candidate, on 1,000 questions" in quantgate.main("gate", "--evaluation", evaluation)[1]
    assert quantgate.gate(evaluation=evaluation, max_drop="piqa=0.07").summary["verdict"] == "pass"


def test_the_subjects_of_one_benchmark_are_judged_together(quantgate, tmp_path):
    folders = [logged(tmp_path / name, mmlu_law=[1, 0, 0], mmlu_art=[1]) for name in ("float", "q")]
    groups = {"mmlu": ["mmlu_other"], "mmlu_other": ["mmlu_law", "mmlu_art"]}
    (folders[0] / "results_2026.json").write_text(json.dumps({"group_subtasks": groups}))
    metrics = quantgate.evaluate(reference=folders[0], candidate=folders[1]).summary["metrics"]
    assert {name: metric["reference"] for name, metric in metrics.items()} == {"mmlu": 0.5}


def test_runs_on_other_samples_or_prompts_are_refused(quantgate, tmp_path):
    reference = logged(tmp_path / "float", arc=[1, 0, 1])
    with refused("1 samples are on one side only"):
        quantgate.evaluate(reference=reference, candidate=logged(tmp_path / "fewer", arc=[1, 0]))
    with refused("other prompts in 3 samples"):
        quantgate.evaluate(reference=reference, candidate=logged(tmp_path / "other", "q", arc=[1, 0, 1]))
