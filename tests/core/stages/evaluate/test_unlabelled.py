"""Verdicts from unlabelled samples, and from labels for the disagreements alone. NumPy gives the right answers."""

import csv
import json
import shutil

import numpy as np
import pytest

from airflow_plugin import api
from tests.support.pipelines import WEIGHTS, linear_model, samples
from tests.support.running import in_process, refused

NAMES = ["cat", "dog", "=fox", "Émeu"]
BLURRED = WEIGHTS + 0.07 * np.random.default_rng(1).normal(size=WEIGHTS.shape).astype("f")


class Team:
    """Its two models differ on about 4% of the samples, and are about equally good."""

    def __init__(self, quantgate):
        self.quantgate, self.folder = quantgate, quantgate.folder
        self.list, self.answers = self.folder / "to_label.csv", self.folder / "labelled.csv"
        self.pool = samples(20_000, seed=3, noise=4)

    def outputs(self, name, x, weights):
        return self.quantgate.npz(name, y=x @ weights)

    def evaluate(self, x=None, candidate=BLURRED, ids=None, **options):
        x = self.pool["x"] if x is None else x
        data = self.quantgate.npz("pool", x=x, **({} if ids is None else {"sample_id": ids}))
        sides = {"reference": self.outputs("before", x, WEIGHTS), "candidate": self.outputs("after", x, candidate)}
        return self.quantgate.evaluate(**sides, unlabelled=data, to_label=self.list, **options)

    def beside(self, labelled, /, x=None, **options):
        x = self.pool["x"] if x is None else x
        sides = {"reference": WEIGHTS, "candidate": BLURRED}
        arguments = {side: self.outputs(side, labelled["x"], weights) for side, weights in sides.items()}
        arguments |= {f"unlabelled_{side}": self.outputs(f"pool_{side}", x, weights) for side, weights in sides.items()}
        data = {"dataset": self.quantgate.npz(**labelled), "unlabelled": self.quantgate.npz("pool", x=x)}
        return self.quantgate.evaluate(**arguments, **data, to_label=self.list, **options)

    def listed(self):
        with self.list.open(encoding="utf-8-sig") as file:
            return list(csv.DictReader(file))

    def label(self, count, truth=None):
        rows = [int(row["sample_id"]) for row in self.listed()]
        labels = self.pool["label"] if truth is None else truth
        cells = [f"{row},{labels[row] if place < count else ''}" for place, row in enumerate(rows)]
        self.answers.write_text("\n".join(["sample_id,label", *cells]))
        return self.answers

    def differing(self, candidate=BLURRED):
        return np.flatnonzero((self.pool["x"] @ WEIGHTS).argmax(1) != (self.pool["x"] @ candidate).argmax(1))

    def true_drop(self, candidate=BLURRED):
        before, after = ((self.pool["x"] @ weights).argmax(1) == self.pool["label"] for weights in (WEIGHTS, candidate))
        return before.mean() - after.mean()

    def gate(self, evaluation, **limits):
        return self.quantgate.gate(evaluation=evaluation, **limits).summary


@pytest.fixture
def team(quantgate):
    return Team(quantgate)


def test_a_model_that_rarely_disagrees_passes_with_no_label_at_all(team):
    close = WEIGHTS + (BLURRED - WEIGHTS) / 10
    verdict = team.gate(team.evaluate(candidate=close))
    assert (verdict["verdict"], verdict["labelled"], verdict["to_label"]) == ("pass", 0, len(team.differing(close)))
    assert verdict["reason"].startswith("The top-1 drop is at most 0.")
    assert len(team.differing(close)) / 20_000 < verdict["metrics"]["top1"]["drop"]["upper"] < 0.01


def test_the_labels_that_the_verdict_asks_for_settle_it_and_the_list_hides_the_answers(team):
    first = team.gate(team.evaluate())
    (needed,) = (check["labels_needed"] for check in first["checks"] if check["status"] == "inconclusive")
    assert first["reason"].startswith(f"About {needed} labels should settle it")
    rows = [int(row["sample_id"]) for row in team.listed()]
    assert sorted(rows) == team.differing().tolist() != rows
    assert {(tuple(row), row["label"]) for row in team.listed()} == {(("sample_id", "label"), "")}
    page = team.list.with_suffix(".html").read_text()
    team.quantgate.evaluate(
        reference=team.folder / "after.npz",
        candidate=team.folder / "before.npz",
        unlabelled=team.folder / "pool.npz",
        to_label=team.list,
    )
    assert team.list.with_suffix(".html").read_text() == page
    second = team.gate(team.evaluate(labelled=team.label(2 * needed)))
    drop = second["metrics"]["top1"]["drop"]
    assert (second["verdict"], second["labelled"], second["to_label"]) == ("pass", 2 * needed, len(rows) - 2 * needed)
    assert drop["lower"] <= team.true_drop() <= drop["upper"]


def test_a_harmful_model_fails_on_a_few_labels(team):
    harmful = WEIGHTS + 12 * (BLURRED - WEIGHTS)
    team.evaluate(candidate=harmful)
    verdict = team.gate(team.evaluate(candidate=harmful, labelled=team.label(300)), ignore="max_class_drop")
    drop = verdict["metrics"]["top1"]["drop"]
    assert (verdict["verdict"], drop["lower"] <= team.true_drop(harmful) <= drop["upper"]) == ("fail", True)


def test_labels_are_remembered_by_content_and_an_old_list_keeps_its_meaning_when_the_rows_move(team):
    team.evaluate(pipeline="p")
    labelled = [int(row["sample_id"]) for row in team.listed()[:50]]
    answers = team.label(50)
    moved = team.evaluate(x=team.pool["x"][::-1], pipeline="p", labelled=answers).summary
    assert {19_999 - int(row["sample_id"]) for row in team.listed()} == set(team.differing()) - set(labelled)
    again = team.evaluate(pipeline="p").summary
    assert (again["labelled"], again["metrics"]) == (50, moved["metrics"])
    shutil.rmtree(team.quantgate.root / "labels/p/asked")  # As when the list is months old.
    assert team.evaluate(x=team.pool["x"][::-1], pipeline="p", labelled=answers).summary["metrics"] == moved["metrics"]
    assert team.evaluate(pipeline="another").summary["labelled"] == 0


def test_labels_from_a_runs_parameters_count_for_that_run_alone(team):
    team.evaluate(pipeline="p")
    (team.folder / "data").mkdir()
    given = shutil.copy(team.label(50), team.folder / "data")
    assert team.evaluate(pipeline="p", labelled=given, untrusted=["labelled"]).summary["labelled"] == 50
    assert team.evaluate(pipeline="p").summary["labelled"] == 0


def test_labels_that_another_models_disagreements_chose_narrow_nothing_that_they_should_not(team):
    """They are the samples on which the harmful model gains, or is at least no worse."""
    harmful, x, label = WEIGHTS + 5 * (BLURRED - WEIGHTS), team.pool["x"], team.pool["label"]
    easy = [row for row in team.differing(harmful) if (x[row] @ WEIGHTS).argmax() != label[row]]
    team.answers.write_text("\n".join(["sample_id,label", *(f"{row},{label[row]}" for row in easy)]))
    drop = team.evaluate(candidate=harmful, labelled=team.answers).summary["metrics"]["top1"]["drop"]
    assert 0.01 < team.true_drop(harmful) <= drop["upper"]


def test_a_spreadsheets_file_with_class_names_gives_the_same_as_a_clean_one(team):
    (classes := team.folder / "classes.txt").write_text("\n".join(NAMES))
    x, ids = team.pool["x"][:2000], np.array([f"{row:05}" if row % 2 else f"=é{row}" for row in range(2000)])
    data = team.quantgate.dataset(source=team.quantgate.npz("named", x=x, sample_id=ids), classes=classes)
    sides = {"reference": team.outputs("before", x, WEIGHTS), "candidate": team.outputs("after", x, BLURRED)}

    def result(**options):
        return team.quantgate.evaluate(**sides, dataset=data, to_label=team.list, **options).summary

    result()
    cells = [row["sample_id"] for row in team.listed()][:30]
    assert {cell[0] for cell in cells} == {"0", "'"}
    labels = [team.pool["label"][int(cell.lstrip("'=é"))] for cell in cells]
    team.answers.write_text("\n".join(["sample_id,label", *map("{},{}".format, cells, labels)]))
    clean = result(labelled=team.answers)
    typed = [f"{cell.lstrip('0')};{NAMES[label].upper()} ;" for cell, label in zip(cells, labels, strict=True)]
    team.answers.write_bytes("\r\n".join(["Sample ID;Label;Note", *typed, "00001;?;blurred", ""]).encode("cp1252"))
    assert (clean["labelled"], result(labelled=team.answers)["metrics"]) == (30, clean["metrics"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sample_id,label\n5,4", 'line 2: the label "4" must be a number from 0 to 3'),
        ("sample_id,label\nphoto.png,1", '"photo.png" is no sample'),
        ("sample_id,label\n5,1\n5,2", "line 3: this sample was given another label"),
        ("id,answer\n5,1", 'needs the columns "sample_id" and "label"'),
    ],
)
def test_a_file_that_cannot_be_right_is_refused(team, text, message):
    team.answers.write_text(text)
    with refused(message):
        team.evaluate(x=team.pool["x"][:100], labelled=team.answers)


def test_a_list_into_which_labels_were_typed_is_not_overwritten(team):
    team.evaluate(x=team.pool["x"][:1000])
    typed = team.label(3).read_text()
    team.list.write_text(typed)
    with refused("may hold labels"):
        team.evaluate(x=team.pool["x"][:1000])
    assert team.list.read_text() == typed


def test_labels_that_fit_neither_model_and_a_reference_with_one_answer_pass_nothing(team):
    team.evaluate()
    scores = team.pool["x"] @ WEIGHTS
    assert (
        "seldom either model's answer" in team.gate(team.evaluate(labelled=team.label(200, scores.argmin(1))))["reason"]
    )
    assert "the same answer" in team.gate(team.evaluate(x=team.pool["x"][:3000] / 100 + WEIGHTS[:, 0]))["reason"]


def test_a_labelled_dataset_is_pooled_and_its_samples_count_once(team):
    labelled = {name: array[:872] for name, array in team.pool.items()}
    alone = team.gate(
        team.quantgate.evaluate(
            reference=team.outputs("a", labelled["x"], WEIGHTS),
            candidate=team.outputs("b", labelled["x"], BLURRED),
            dataset=team.quantgate.npz(**labelled),
        )
    )
    assert alone["reason"].startswith("To settle it with the fewest labels, add samples that have none")
    supported = alone["reason"].partition("supports a budget of ")[2].partition("%")[0]
    assert 0 <= float(supported) / 100 - alone["figures"]["drop_upper"] < 0.001
    team.beside(labelled)
    assert sorted(int(row["sample_id"]) for row in team.listed()) == [row for row in team.differing() if row >= 872]
    pooled = team.gate(team.beside(labelled, labelled=team.label(400)))
    assert (pooled["verdict"], pooled["figures"]["reference_top1"]) == ("pass", alone["figures"]["reference_top1"])
    assert f"disagree on {len(team.differing())} of 20,000 samples" in pooled["reason"]


def test_samples_from_another_source_are_not_pooled(team):
    verdict = team.gate(team.beside(samples(872, seed=4, noise=4), x=samples(20_000, seed=5, noise=1)["x"]))
    assert [warning["code"] for warning in verdict["warnings"]] == ["different_sources"]
    assert (verdict["metrics"]["top1"]["drops"]["count"], verdict["to_label"]) == (872, 0)
    assert "do not count, since they seem to come from another source: the models disagree on" in verdict["reason"]


@pytest.mark.parametrize(("task", "columns"), [("binary", 1), ("multilabel", 4)])
def test_decisions_at_a_threshold_are_bounded_and_labelled_too(team, task, columns):
    x, truth = (
        team.pool["x"][:3000],
        (team.pool["x"][:3000] @ BLURRED[::-1] + team.pool["x"][:3000] @ WEIGHTS)[:, :columns] > 0,
    )
    before, after = (x @ weights[:, :columns] for weights in (WEIGHTS, BLURRED))
    given = {"reference": team.quantgate.npz("before", y=before), "candidate": team.quantgate.npz("after", y=after)}
    given |= {"unlabelled": team.quantgate.npz("pool", x=x), "task": task, "to_label": team.list}
    blind = team.quantgate.evaluate(**given).summary["metrics"]["accuracy"]["drop"]
    assert blind["estimate"] == pytest.approx(np.mean((before >= 0) != (after >= 0)))
    cells = [";".join(map(str, np.flatnonzero(row))) or "none" if columns > 1 else str(row[0]) for row in truth]
    evaluation = team.quantgate.evaluate(**given, labelled=team.label(3000, cells))
    expected = np.mean((before >= 0) == truth) - np.mean((after >= 0) == truth)
    assert evaluation.summary["metrics"]["accuracy"]["drop"]["estimate"] == pytest.approx(expected)
    assert team.gate(evaluation, max_accuracy_drop=0.02)["verdict"] == "pass"


def test_a_verdict_says_which_metrics_disagreements_cannot_bound(team):
    x = team.pool["x"][:300]
    values = team.beside({"x": x, "label": x @ WEIGHTS + 1}, x=team.pool["x"][300:900], task="regression")
    assert (
        "600 unlabelled samples do not count, since disagreements do not bound the RMSE" in team.gate(values)["reason"]
    )


@pytest.mark.slow
def test_check_calibrates_on_unlabelled_samples_that_then_do_not_judge_and_needs_no_dataset(quantgate):
    model, pool = linear_model(quantgate.folder / "model.onnx", WEIGHTS), samples(3000, seed=3, noise=3)
    options = {"model": model, "unlabelled": quantgate.npz("pool", x=pool["x"], label=np.zeros(3000, int))}
    options |= {"store": quantgate.root, "pipeline": "p", "max_accuracy_drop": "3%"}
    with in_process():
        alone = api.check(**options, date="2026-03-01")
        quantgate.promote(model=alone.model, verdict=alone.uri)
        assert api.check(**options, date="2026-03-02", seed=1).verdict == "pass"
        both = api.check(**options, date="2026-03-03", dataset=quantgate.npz(**samples(400, seed=4, noise=3)))
        with refused("to_label needs unlabelled"):
            api.check(model=model, dataset=options["unlabelled"], to_label="list.csv", store=quantgate.root)
    assert (alone.verdict, alone.metric, alone.reference_value) == ("pass", "top1", None)
    assert ("of 2,800 samples" in alone.reason, "of 3,200 samples" in both.reason) == (True, True)
    assert both.summary["provenance"]["data_note"] == "400 samples and 2,800 unlabelled ones"


def test_random_labels_among_four_classes_pass_nothing(team):
    team.evaluate()
    labelled = team.label(60, np.random.default_rng(0).integers(4, size=20_000))
    assert "seldom either model's answer" in team.gate(team.evaluate(labelled=labelled))["reason"]


def test_gaps_in_a_datasets_labels_are_not_taken_for_ties(quantgate):
    """The candidate loses 3% of the decisions, and nine in ten of the dataset's labels are missing."""
    random, arguments = np.random.default_rng(0), {}
    for prefix, name, count in (("", "dataset", 3000), ("unlabelled_", "unlabelled", 20_000)):
        before = random.normal(size=(count, 4))
        labels = {} if prefix else {"label": np.where(random.random(before.shape) < 0.9, np.nan, before >= 0)}
        after = np.where(random.random(before.shape) < 0.03, -before, before)
        files = {f"{prefix}reference": {"y": before}, f"{prefix}candidate": {"y": after}, name: {"x": before, **labels}}
        arguments |= {argument: quantgate.npz(argument, **arrays) for argument, arrays in files.items()}
    assert quantgate.evaluate(**arguments, task="multilabel").summary["metrics"]["accuracy"]["drop"]["upper"] > 0.03


@pytest.mark.parametrize(("fault", "check"), [("nan", "finite_outputs"), ("lost class", "max_class_drop")])
def test_damage_that_only_the_unlabelled_samples_show_fails_beside_a_dataset_too(team, fault, check):
    team.beside(samples(872, seed=4, noise=4))
    scores = team.pool["x"] @ BLURRED
    scores[np.s_[:30] if fault == "nan" else np.s_[:, 3]] = np.nan if fault == "nan" else -99
    files = {name: team.folder / f"{name}.npz" for name in ("reference", "candidate")}
    files |= {"dataset": team.folder / "data.npz", "unlabelled_reference": team.folder / "pool_reference.npz"}
    verdict = team.gate(team.quantgate.evaluate(**files, unlabelled_candidate=team.quantgate.npz("broken", y=scores)))
    assert [found["name"] for found in verdict["checks"] if found["status"] == "fail"] == [check]


def test_a_later_file_mends_an_earlier_one_and_someone_elses_page_stays(team):
    (folder := team.folder / "labels").mkdir()
    given = {"x": team.pool["x"][:1000], "pipeline": "p", "labelled": folder}
    team.evaluate(**given)
    row = int(team.listed()[0]["sample_id"])
    drops = []
    for name, weights in (("b.csv", WEIGHTS), ("a.csv", BLURRED), ("a.csv", BLURRED)):
        (folder / name).write_text(f"sample_id,label\n{row},{(team.pool['x'][row] @ weights).argmax()}")
        drops += team.evaluate(**given).summary["metrics"]["top1"]["drops"]["disagreements"]["labelled"]
    assert [drop for _, _, drop in drops] == [1, -1, -1]
    team.list.with_suffix(".html").write_text("my own page")
    with refused("would replace"):
        team.evaluate(**given)


@pytest.mark.slow
def test_an_old_list_is_not_read_as_the_rows_of_new_data_after_retraining(quantgate):
    def check(seed, **options):
        model = linear_model(quantgate.folder / "model.onnx", WEIGHTS * seed)
        table = quantgate.folder / "pool.csv"
        rows = [",".join(map(str, row)) + "," for row in samples(2000, seed=seed, noise=4)["x"]]
        table.write_text("\n".join([",".join(f"x{number}" for number in range(32)) + ",label", *rows]))
        with in_process():
            return api.check(model=model, unlabelled=table, store=quantgate.root, **options).summary

    listed = check(1, to_label=quantgate.folder / "list.csv")["to_label"]
    answers = quantgate.folder / "answers.csv"
    answers.write_text((quantgate.folder / "list.csv").read_text().replace(",\n", ",0\n"))
    assert check(1, labelled=answers)["labelled"] == listed > 0
    result = check(2, labelled=answers)
    evaluation = json.loads(
        max(quantgate.artifacts("evaluation"), key=lambda path: path.name).joinpath("labels.json").read_text()
    )
    first = json.loads(
        min(quantgate.artifacts("evaluation"), key=lambda path: path.name).joinpath("labels.json").read_text()
    )
    assert (set(evaluation["labels"]["by_sample"]), result["labelled"]) == (set(first["asked"].values()), 0)
