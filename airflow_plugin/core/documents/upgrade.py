"""Reading an evaluation of version 1 or 2, which kept what is now one list of measurements in many fields."""

import math
import re
from collections.abc import Iterator

from airflow_plugin.core.base.values import Json
from airflow_plugin.core.documents.measurements import (
    CLASS_AGREEMENT,
    CLASS_RECALL,
    FALSE_ANSWERS,
    RIGHT_DECISIONS,
    TOP1,
    TOP5,
    Measurement,
    MetricLabel,
    PairedDrops,
    Scope,
)

_ALL_CLASSES = "all classes together"


def upgrade_evaluation(old: Json) -> Json:
    try:
        metrics = _metrics(old)
        measurements = [*metrics, *_slices(old, metrics), *_side_metrics(old), *_classes(old, metrics)]
        are_identical = all(errors["max_absolute_error"] == 0 for errors in old["outputs"].values())
    except (KeyError, TypeError, IndexError) as error:
        raise ValueError(f"it lacks {error}") from None
    return old | {"measurements": measurements, "identical_outputs": are_identical}


def upgrade_summary(old: Json) -> Json:
    """A classifier's had only `accuracy`."""
    if not (accuracy := old.get("accuracy")):
        return old
    before, after = accuracy["reference"], accuracy["candidate"]
    top1 = TOP1.measured(before["top1"], after["top1"], _drops(accuracy | {"samples": old["count"]}))
    top5 = TOP5.measured(before["top5"], after["top5"])
    return old | {"metrics": {"top1": dict(top1, drop=accuracy["drop"]), "top5": dict(top5, drop=None)}}


def _metrics(old: Json) -> list[Measurement]:
    metrics = [
        Measurement(**metric, by_labels=metric["name"] != "neighbour_recall") for metric in old.get("task_metrics", [])
    ]
    if accuracy := old.get("accuracy"):
        before, after, count = accuracy["reference"], accuracy["candidate"], old["count"]
        has_top5 = accuracy["classes"] > 5  # Otherwise every label is among the five highest scores.
        metrics = metrics or [
            TOP1.measured(before["top1"], after["top1"], _drops(accuracy | {"samples": count})),
            TOP5.measured(before["top5"], after["top5"]) if has_top5 else TOP5.measured(None, None),
        ]
        metrics[0].chance = accuracy["chance"]
        metrics[0].reference_error, metrics[0].candidate_error = (
            math.sqrt(side["top1"] * (1 - side["top1"]) / count) for side in (before, after)
        )
    return metrics


def _slices(old: Json, metrics: list[Measurement]) -> Iterator[Measurement]:
    for field, kind in (("slices", "slice"), ("class_slices", "class")):
        for part in old.get(field, []):
            scope = Scope.model_validate(part | {"kind": kind})
            values = part["reference"], part["candidate"], part["drops"]
            yield metrics[0].measured(*values, scope=scope, why_undefined=part["why_undefined"])


def _side_metrics(old: Json) -> Iterator[Measurement]:
    for side in old.get("side_metrics", []):
        metric, where = side["metric"], re.fullmatch(r'for (.*?) "(.*)"', side["where"], re.DOTALL)
        column, value = where.groups() if where else (_ALL_CLASSES, None)
        is_share = metric["unit"] == "share"
        kind = "channel" if not is_share else "class" if column in ("class", _ALL_CLASSES) else "slice"
        scope = {"kind": kind, "column": column, "value": value, "samples": (metric["drops"] or old)["count"]}
        if where or is_share:
            yield Measurement.model_validate(metric | {"scope": scope, "is_side": True, "at_threshold": is_share})


def _classes(old: Json, metrics: list[Measurement]) -> Iterator[Measurement]:
    """Only the classes that had lost were stored, so the whole set stands for the others."""
    per_group = old.get("samples_per_group", 1)
    if accuracy := old.get("accuracy"):
        yield from (_of_class(CLASS_RECALL, loss, per_group) for loss in accuracy["class_losses"])
        yield metrics[0].model_copy(
            update={"scope": Scope(kind="class", column=_ALL_CLASSES, samples=old["count"]), "chance": None}
        )
        if rare := accuracy.get("rare_classes"):
            scope = Scope(kind="class", column="the rarest classes together", samples=rare["samples"])
            yield _of_class(CLASS_RECALL, rare, per_group).model_copy(update={"scope": scope})
        for loss in accuracy.get("false_answers", []):
            changes = {"reference": 0.0, "candidate": loss["lost"] / loss["samples"], "is_side": True}
            yield _of_class(FALSE_ANSWERS, loss, per_group).model_copy(update=changes)
    yield from (_of_class(CLASS_AGREEMENT, loss, per_group) for loss in old.get("answer_losses", []))
    if threshold := old.get("threshold"):
        marks = {"is_side": True, "at_threshold": True}
        yield from (_of_class(CLASS_RECALL, loss, per_group).model_copy(update=marks) for loss in threshold["classes"])
        counts = ("samples", "lost", "gained", "reference_right")
        both = {name: sum(loss[name] for loss in threshold["classes"]) for name in counts} | {"label": 0, "name": ""}
        if threshold["is_given"] or old["task"] != "anomaly":
            yield _of_class(RIGHT_DECISIONS, both, per_group).model_copy(update=marks | {"scope": Scope()})


def _of_class(label: MetricLabel, loss: Json, per_group: float) -> Measurement:
    drops, right = _drops(loss, loss.get("samples_per_group") or per_group), loss.get("reference_right")
    before = None if right is None else right / loss["samples"]
    scope = Scope(kind="class", column="class", value=loss["name"] or str(loss["label"]), samples=loss["samples"])
    return label.measured(before, None if before is None else before - drops.mean, drops, scope=scope)


def _drops(loss: Json, per_group: float = 1) -> PairedDrops:
    count, lost, gained = loss["samples"], loss["lost"], loss["gained"]
    return PairedDrops(
        count=count, mean=(lost - gained) / count, lost_and_gained=(lost, gained), samples_per_group=per_group
    )
