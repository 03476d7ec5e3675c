"""Letting samples with no labels judge. Two models can differ in accuracy only where their answers differ."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from xxhash import xxh3_64_intdigest

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.wording import show
from airflow_plugin.core.data.blocks import Array, fingerprints_from_text
from airflow_plugin.core.documents.evaluation import Finding
from airflow_plugin.core.documents.measurements import Disagreements, PairedDrops
from airflow_plugin.core.documents.model import Calibration
from airflow_plugin.core.metrics.disagreements import LABELS_FOR_AN_ESTIMATE, as_drops
from airflow_plugin.core.metrics.resampling import samples_per_group
from airflow_plugin.core.stages.evaluate.pairing import Pairing, in_step, real_values
from airflow_plugin.core.stages.evaluate.samples import (
    calibrated_on,
    first_of_each_sample,
    groups_of,
    input_fingerprints,
    tuned_on,
)
from airflow_plugin.core.stages.evaluate.spec import EvaluateSpec
from airflow_plugin.core.tasks.task import Answers, Task

_VALUES_AT_ONCE = 1 << 18
_BY_CHANCE = 0.001
_PLAIN_GAP = 0.1
"""Two sets of samples are unlike if a test says so, and their distributions lie at least this far apart."""
_PLAIN_RATIO_OF_DISAGREEMENTS = 1.5
_LEAST_CHANCE = 0.15
"""Classes with neighbouring numbers are often alike, so even among a thousand, wrong numbers fit that often."""
_ODDS_OF_A_MISFIT = 20


@dataclass(frozen=True)
class Answered:
    """Both models' answers to the samples that may judge."""

    pairing: Pairing
    rows: Array
    hashes: Array
    """Of each one's input, or of its id where the inputs are not known."""
    groups: Array | None
    reference: Answers
    candidate: Answers
    non_finite: int

    @property
    def differs(self) -> Array:
        return np.asarray((self.reference.decisions != self.candidate.decisions).any(axis=1))

    def disagreements(self) -> list[tuple[str, int]]:
        """Return each one's name and place. Their order is random, and the same for every pair of models."""
        names = {sample_name(self.hashes[place]): place for place in np.flatnonzero(self.differs).tolist()}
        return sorted(names.items(), key=lambda item: rank(item[0]))

    def weight_and_drop(self, place: int, truth: Array | None) -> tuple[float, float]:
        before, after = self.reference.decisions[place], self.candidate.decisions[place]
        drop = 0 if truth is None else np.mean(before == truth) - np.mean(after == truth)
        return float(np.mean(before != after)), float(drop)


def sample_name(sample_hash: int) -> str:
    """Return the name under which the store remembers a sample's label."""
    return f"{sample_hash:016x}"


def rank(name: str) -> int:
    return xxh3_64_intdigest(name.encode())


def sample_hashes(pairing: Pairing) -> Array:
    """Beside plain files of outputs, a dataset may hold filler in place of the inputs."""
    hashes = input_fingerprints(pairing)
    if hashes is None or (hashes == hashes[0]).all():
        return np.array([xxh3_64_intdigest(str(each).encode()) for each in pairing.reference.source.ids()], np.uint64)
    return hashes


def answered(pairing: Pairing, task: Task, rows: Array | None, spec: EvaluateSpec) -> Answered:
    rows = np.arange(pairing.reference.source.total()) if rows is None else rows
    pieces, non_finite = list[list[Answers]](), 0
    for blocks in in_step(
        [pairing.reference_outputs.read(rows), pairing.candidate_outputs.read(rows)], _VALUES_AT_ONCE
    ):
        sides = real_values(pairing.output_pairs, blocks[0], blocks[1])
        pieces.append(list(map(task.answers, sides)))
        non_finite += sum(int(np.count_nonzero(~np.isfinite(values))) for side in sides for values in side.values())
    before, after = (Answers(*map(np.concatenate, zip(*side, strict=True))) for side in zip(*pieces, strict=True))
    groups = groups_of(pairing, spec.group_by)
    return Answered(
        pairing, rows, sample_hashes(pairing)[rows], None if groups is None else groups[rows], before, after, non_finite
    )


def rows_that_may_judge(pool: Pairing, labelled: Pairing, calibration: Calibration | None, spec: EvaluateSpec) -> Array:
    """Leave out copies, the labelled samples, and those that the candidate was calibrated or tuned on."""
    is_used = np.zeros(pool.reference.source.total(), bool)
    if (own := input_fingerprints(pool)) is not None and (others := input_fingerprints(labelled)) is not None:
        is_used |= np.isin(own, others)
    if calibration and (rows := calibrated_on(calibration, pool, spec.group_by)) is not None:
        is_used |= rows
    if pool.candidate.model and (hashes := pool.candidate.model.tuning_fingerprints):
        is_used |= tuned_on(pool, fingerprints_from_text(hashes))
    rows = first_of_each_sample(pool, groups_of(pool, spec.group_by))
    return np.flatnonzero(~is_used) if rows is None else rows[~is_used[rows]]


def refuse_other_models(pool: Pairing, labelled: Pairing) -> None:
    for side in ("reference", "candidate"):
        models = [getattr(pairing, side).model for pairing in (pool, labelled)]
        if all(models) and models[0].digest != models[1].digest:
            raise InputError(f"unlabelled_{side} was recorded with another model than {side}")


def why_unlike(labelled: Answered, pool: Answered) -> str | None:
    """Say what shows that two sets of samples come from different sources, by what the models make of them."""
    from scipy import stats

    sides = labelled, pool
    counts = [len(side.rows) / samples_per_group(side.groups) for side in sides]

    def is_beyond_chance(first: float, second: float, tests: int = 1) -> bool:
        share = (first * counts[0] + second * counts[1]) / sum(counts)
        error = np.sqrt(share * (1 - share) * (1 / counts[0] + 1 / counts[1]))
        return bool(abs(first - second) > stats.norm.isf(_BY_CHANCE / 2 / tests) * error + 1 / min(counts))

    own, others = (float(side.differs.mean()) for side in sides)
    if is_beyond_chance(own, others) and max(own, others) > _PLAIN_RATIO_OF_DISAGREEMENTS * min(own, others):
        return f"the models disagree on {show(others, 'share')} of them, and on {show(own, 'share')} of the labelled"
    gap = stats.ks_2samp(*(np.nan_to_num(side.reference.sureness) for side in sides), method="asymp").statistic
    if gap > max(_PLAIN_GAP, stats.kstwobign.isf(_BY_CHANCE) * np.sqrt(1 / counts[0] + 1 / counts[1])):
        return "the float model's scores are spread otherwise on them than on the labelled"
    shares = [_share_of_each_class(side, max(each.reference.decisions.max() for each in sides)) for side in sides]
    label = int(np.abs(shares[0] - shares[1]).argmax())
    own, others = (float(each[label]) for each in shares)
    if abs(own - others) > _PLAIN_GAP and is_beyond_chance(own, others, len(shares[0])):
        of_them, of_the_labelled = show(others, "share"), show(own, "share")
        return f"the float model names class {label} for {of_them} of them, and for {of_the_labelled} of the labelled"
    return None


def _share_of_each_class(side: Answered, highest: int) -> Array:
    decisions = side.reference.decisions
    if decisions.dtype == bool:
        return np.asarray(decisions.mean(axis=0))
    return np.bincount(decisions[:, 0].clip(0), minlength=highest + 1) / len(decisions)


def bound_the_drop(
    pool: Answered, given: Mapping[str, Array], labelled: Answered | None, by_dataset: PairedDrops | None
) -> PairedDrops:
    """A labelled dataset's disagreements are a random sample of all, and come first, unless it has groups or gaps."""
    found = [
        (rank(name), *pool.weight_and_drop(place, given.get(name)), name in given)
        for name, place in pool.disagreements()
    ]
    sides = [pool, labelled] if labelled else [pool]
    if labelled:
        truths, own = _truths(labelled), []
        has_a_gap = (np.isnan(truths) & (labelled.reference.decisions != labelled.candidate.decisions)).any(axis=1)
        for place in np.flatnonzero(labelled.differs).tolist():
            order = rank(sample_name(labelled.hashes[place]))
            own.append((order, *labelled.weight_and_drop(place, truths[place]), not has_a_gap[place]))
        found = sorted(own) + found if labelled.groups is None and not has_a_gap.any() else sorted(own + found)
    return as_drops(
        Disagreements(
            samples=sum(sizes := [len(side.rows) for side in sides]),
            samples_per_group=np.average([samples_per_group(side.groups) for side in sides], weights=sizes),
            count=len(found),
            weight=sum(weight for _, weight, _, _ in found),
            labelled=[(place, weight, drop) for place, (_, weight, drop, is_known) in enumerate(found) if is_known],
            by_dataset=by_dataset,
        )
    )


def _truths(labelled: Answered) -> Array:
    """Return the labels in the form of the decisions."""
    pairing, decisions = labelled.pairing, labelled.reference.decisions
    if pairing.targets:
        return np.concatenate([block.arrays["label"] for block in pairing.targets.read(labelled.rows)]).reshape(
            decisions.shape
        )
    assert pairing.labels is not None
    numbers = pairing.labels[labelled.rows, np.newaxis]
    return np.asarray(numbers == np.arange(decisions.shape[1])) if decisions.dtype == bool else numbers


def misfit_of_the_labels(pool: Answered, given: Mapping[str, Array], class_count: int) -> Finding | None:
    """Labels that have nothing to do with the samples favour neither model, and any candidate would pass.

    They are told by how seldom they are one of the two answers, which between two classes they always are.
    """
    truths = {place: given[name] for name, place in pool.disagreements() if name in given}
    if pool.reference.decisions.dtype == bool or class_count == 2:
        return None
    fitting = sum(pool.weight_and_drop(place, truth)[1] != 0 for place, truth in truths.items())
    by_chance = max(2 / class_count, _LEAST_CHANCE)
    usual = (1 + by_chance) / 2
    log_odds = fitting * math.log(by_chance / usual) + (len(truths) - fitting) * math.log((1 - by_chance) / (1 - usual))
    if log_odds < math.log(_ODDS_OF_A_MISFIT) or len(truths) < LABELS_FOR_AN_ESTIMATE:
        return None
    return Finding(
        code="class_order",
        title="The labels of the disagreements are seldom either model's answer",
        evidence=f"Of {len(truths):,}, only {fitting:,} are, which is hardly more than random labels would give.",
        next_step="Check that they number the classes as the model does, from 0, and give the mended file as labelled.",
    )
