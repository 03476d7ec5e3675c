"""Seeded nights of every task whose true drop is known, to count how often an interval lets a model through.

A night's samples are drawn afresh. `struck` marks those whose answer the candidate loses, and `noise` blurs all.
"""

import bisect
from typing import NamedTuple

import numpy as np

from airflow_plugin.core.documents.measurements import Disagreements, PairedDrops, Scope
from airflow_plugin.core.metrics.boxes import MATCH
from airflow_plugin.core.metrics.intervals import disagreement_interval, drop_interval, has_interval, widened_intervals
from airflow_plugin.core.metrics.resampling import compare_metric
from airflow_plugin.core.stages.gate.rules.budgets import position_of
from airflow_plugin.core.tasks.embedding import nearest_neighbours, shares_kept
from airflow_plugin.core.tasks.language_model import NextToken, evidence_of_both
from airflow_plugin.core.tasks.table import TASKS

STATED_RATE = 0.025
POPULATION = 400_000
"""The samples on which the true drop is measured."""


class Scenario(NamedTuple):
    samples: int
    struck: float = 0
    noise: float = 0
    positives: float = 0.5
    copies: int = 1
    """How many near-identical samples make up each group."""


SCENARIOS = {
    "100 samples": Scenario(100, struck=0.1, noise=0.3),
    "1,000 samples": Scenario(1000, struck=0.05, noise=0.3),
    "noise alone": Scenario(1000, noise=0.5),
    "rare positives": Scenario(400, struck=0.1, positives=0.025),
    "mostly no disagreement": Scenario(200, struck=0.005),
    "few disagreements": Scenario(1000, struck=0.004),
    "20 groups": Scenario(20, struck=0.1, noise=0.1, copies=10),
}


def classification(random, count, struck, noise, positives):
    margin = random.normal(1, 1, count)
    after = np.where(struck, -9, margin + noise * random.normal(size=count))
    return ({"is_right": side > 0, "is_among_five_best": side > -1} for side in (margin, after))


def binary(random, count, struck, noise, positives, classes=1):
    is_positive = random.random((count, classes)) < positives
    before = random.normal(2.5 * is_positive)
    after = np.where(struck[:, None] & is_positive, -9, before + noise * random.normal(size=before.shape))
    return (
        {"score": scores, "is_positive": is_positive, "fires": scores >= 1.25}
        for scores in (before, np.round(after * 64) / 64 if noise else after)
    )


def anomaly(random, count, struck, noise, positives):
    """Here it is the normal samples that are struck, and then look like the worst anomalies."""
    is_positive = random.random(count) < positives
    before = random.normal(2.5 * is_positive)
    after = np.where(struck & ~is_positive, 9, before + noise * random.normal(size=count))
    return ({"score": scores, "is_positive": is_positive} for scores in (before, after))


def multilabel(random, count, struck, noise, positives):
    return binary(random, count, struck, noise, positives * np.array([1, 0.6, 0.4]), classes=3)


def regression(random, count, struck, noise, positives):
    """Rare positives are here the few samples with large errors."""
    before = random.normal(size=count) * np.where(random.random(count) < positives, 3, 1)
    after = np.where(struck, 2 * before, before) + noise * random.normal(size=count)
    known = {"known_share": np.ones(len(before))}
    return ({"squared_error": errors**2, "absolute_error": abs(errors), **known} for errors in (before, after))


def embedding(random, count, struck, noise, positives):
    labels = (random.random(count) < positives) + 2 * random.integers(2, size=count)
    before = random.normal(size=(count, 8)) + 2 * np.eye(8)[labels]
    after = np.where(
        struck[:, None], random.normal(size=before.shape), before + noise * random.normal(size=before.shape)
    )
    wanted, found = (nearest_neighbours(side, 10) for side in (before, after))
    return (
        {
            "kept": shares_kept(before, wanted, side),
            "same": (wanted[:, :, None] == side[:, None]).any(2).mean(1),
            "is_right": labels[side[:, 0]] == labels,
        }
        for side in (wanted, found)
    )


def segmentation(random, count, struck, noise, positives):
    """Each mask has a background and up to two objects. What an object loses goes to the background."""
    objects = (random.random((count, 2)) < [0.8, positives]) * random.integers(50, 450, (count, 2))
    labelled = np.column_stack([1000 - objects.sum(1), objects])
    before = random.uniform(0.7, 1, (count, 2))
    after = np.where(struck[:, None], 0, before - 0.1 * noise * random.exponential(size=before.shape)).clip(0)
    for found in (before, after):
        right = np.column_stack([labelled[:, 0], objects * found])
        union = labelled + np.outer((objects * (1 - found)).sum(1), [1, 0, 0])
        pixels = {"all_right": right.sum(1), "pixels": labelled.sum(1)}
        yield {"right": right, "labelled": labelled, "union": union, **pixels}


def detection(random, count, struck, noise, positives):
    """An image has up to one box of each of three classes, and the model proposes two of each."""
    boxes = (random.random((count, 3)) < [0.8, 0.5, positives]).astype(int)
    is_near = np.column_stack([boxes, np.zeros_like(boxes)]) > 0
    scores, fit = random.normal(2 * is_near), random.uniform(2, 11, is_near.shape)
    blurred = (values + size * noise * random.normal(size=values.shape) for values, size in ((scores, 1), (fit, 3)))
    for (side_scores, side_fit), lost in (((scores, fit), False), (blurred, struck[:, None])):
        matches = np.zeros(is_near.shape, MATCH)
        matches["score"], matches["label"] = side_scores, [0, 1, 2] * 2
        matches["found"] = (2 ** side_fit.clip(0, 10).astype(int) - 1) * (is_near & ~np.asarray(lost))
        yield {"matches": matches, "boxes": boxes}


def speech(random, count, struck, noise, positives):
    """Rare positives are here the few long recordings. Most that are struck fall silent, and one in five loops."""
    words = 1 + random.poisson(np.where(random.random(count) < positives, 25, 6))
    before = random.binomial(words, random.beta(1, 12, count))
    after = (before + random.poisson(0.1 * noise * words) - random.binomial(before, min(1, noise))).clip(0)
    after = np.where(struck, words * np.where(random.random(count) < 0.2, 3, 1), after)
    return (
        {"word_errors": errors, "words": words, "character_errors": 2 * errors, "characters": 5 * words}
        for errors in (before, after)
    )


def tagging(random, count, struck, noise, positives):
    """Positives are the sentences that have entities. A wrong answer misses one, and often names another."""
    labelled = (random.random(count) < positives) * (1 + random.poisson(1, count))
    before = random.binomial(labelled, 0.9)
    changed = random.binomial(labelled - before, min(1, noise)) - random.binomial(before, 0.15 * noise)
    for found in (before, np.where(struck, 0, before + changed)):
        named = labelled + found + np.ceil((labelled - found) / 2)
        words = {"words": 8 + 3 * labelled, "right": 8 + labelled + 2 * found}
        yield {"all_found": 2 * found, "all_named": named, "all_labelled": labelled, **words}


def retrieval(random, count, struck, noise, positives):
    """A query has one relevant document, which rare positives find first. A struck pair gets the lowest similarity."""
    rank = np.exp(random.exponential(2 - 2 * positives, count))
    label = np.round(random.uniform(0, 5, count), 1)
    similarity = random.normal(label)
    blur = noise * random.normal(size=count)
    for place, score in (
        (rank, similarity),
        (np.where(struck, 99, rank * np.exp(blur)), np.where(struck, -9, similarity + blur)),
    ):
        place = np.floor(place).clip(1)
        is_found = (place <= 10).astype(float)
        yield {"ndcg": is_found / np.log2(1 + place), "recall": is_found, "similarity": score, "label": label}


def draw(task, scenario, random, count):
    """Return both models' evidence, and the groups."""
    struck = random.random(count) < scenario.struck
    sides = globals()[task](random, count, struck, scenario.noise, scenario.positives)
    rows = np.repeat(np.arange(count), scenario.copies)
    reference, candidate = ({name: values[rows] for name, values in side.items()} for side in sides)
    return reference, candidate, rows if scenario.copies > 1 else None


def true_drop(task, definition, scenario, random):
    """Neighbours depend on how many samples there are, so their drop is the mean of many nights of that size."""
    count, draws = (scenario.samples, POPULATION // scenario.samples) if task == "embedding" else (POPULATION, 1)
    values = []
    for _ in range(draws):
        reference, candidate, _ = draw(task, scenario._replace(copies=1), random, count)
        values.append(definition.value(reference) - definition.value(candidate))
    return np.mean(values) * (1 if definition.label.higher_is_better else -1)


def false_passes(task, definition, scenario, nights, confidences=(0.95,)):
    """Count, for each confidence, the nights that pass a budget which equals the true drop."""
    random = np.random.default_rng([list(TASKS).index(task), scenario.samples, nights])
    budget, passes = true_drop(task, definition, scenario, random), np.zeros(len(confidences), int)
    for _ in range(nights):
        drops = compare_metric(definition, *draw(task, scenario, random, scenario.samples)).overall.drops
        passes += [has_interval(drops) and drop_interval(drops, level).upper <= budget for level in confidences]
    return passes


def false_pass_rate(task, definition, scenario, nights):
    return false_passes(task, definition, scenario, nights)[0] / nights


def false_alarm_rate(task, nights):
    """Return the share of nights on which one of 50 slices fails, where each truly loses just its budget."""
    random, definition = np.random.default_rng(nights), TASKS[task].metrics[0]
    scenario = Scenario(100, struck=0.02, noise=0.2)
    budget, alarms = true_drop(task, definition, scenario, random), 0
    for _ in range(nights):
        metrics = [compare_metric(definition, *draw(task, scenario, random, 100)).overall for _ in range(50)]
        slices = [
            own.model_copy(update={"scope": Scope(kind="slice", value=str(place))}) for place, own in enumerate(metrics)
        ]
        alarms += any(position_of(interval, budget) == "fail" for interval in widened_intervals(slices, 0.95))
    return alarms / nights


class Pool(NamedTuple):
    """Unlabelled samples, beside a labelled dataset or alone."""

    samples: int
    disagreeing: float
    drop: float
    both_wrong: float = 0
    """The share of the disagreements that neither model has right."""
    labelled: int = 0


POOLS_AT_THE_BUDGET = {
    "2% differ": Pool(50_000, 0.02, 0.01),
    "Every disagreement is a loss": Pool(5000, 0.01, 0.01),
    "6% differ, of 5,000": Pool(5000, 0.06, 0.01, both_wrong=0.3),
    "Beside 872 labels": Pool(10_000, 0.02, 0.01, both_wrong=0.3, labelled=872),
    "Beside 5,000 labels": Pool(2000, 0.06, 0.01, labelled=5000),
}


def rounds_of_labels(pool, random, rounds, skips=lambda drops: np.zeros(len(drops), bool)):
    """Yield one night's interval after each number of labels. `skips` marks the rows that the person passes over."""
    decided, mean = 1 - pool.both_wrong, pool.drop / pool.disagreeing
    shares = [(decided + mean) / 2, (decided - mean) / 2, pool.both_wrong]
    own, others = (
        random.choice([1, -1, 0], random.binomial(count, pool.disagreeing), p=shares)
        for count in (pool.labelled, pool.samples)
    )
    by_dataset = None
    if pool.labelled:
        counts = int((own > 0).sum()), int((own < 0).sum())
        by_dataset = PairedDrops(count=pool.labelled, mean=own.sum() / pool.labelled, lost_and_gained=counts)
    drops, is_skipped = np.append(own, others), np.append(np.zeros(len(own), bool), skips(others))
    for count in sorted({min(count, len(others)) for count in rounds}):
        places = np.flatnonzero(~is_skipped[: len(own) + count]).tolist()
        found = Disagreements.model_construct(
            samples=pool.samples + pool.labelled,
            count=len(drops),
            weight=len(drops),
            labelled=[(place, 1, int(drops[place])) for place in places],
            by_dataset=by_dataset,
        )
        yield disagreement_interval(found, 0, 0.95)


def passes_with_labels(pool, nights, rounds=(0, 10, 20, 35, 50, 75, 100, 150, 200, 300, 500, 1000, 10**6), **more):
    """Return the share of nights that pass a budget of one point after any of the rounds."""
    random = np.random.default_rng([pool.samples, nights])
    return np.mean(
        [
            any(interval.upper <= 0.01 for interval in rounds_of_labels(pool, random, rounds, **more))
            for _ in range(nights)
        ]
    )


HARMLESS = {
    "detection": Scenario(0, noise=0.02),
    "segmentation": Scenario(0, noise=0.02),
    "embedding": Scenario(0, noise=0.01),
}
HARMLESS |= dict.fromkeys(("classification", "binary", "multilabel", "regression", "anomaly"), Scenario(0, noise=0.03))
HARMLESS |= dict.fromkeys(("speech", "tagging", "retrieval"), Scenario(0, noise=0.02))


def harmless_pass_rate(task, samples, nights):
    """Return the share of nights on which a model with a little noise passes the default budget."""
    random, definition, passes = np.random.default_rng([samples, nights]), TASKS[task].metrics[0], 0
    for _ in range(nights):
        found = compare_metric(definition, *draw(task, HARMLESS[task], random, samples)).overall
        budget = 0.01 * (1 if task in ("classification", "speech") else found.reference)
        passes += has_interval(found.drops) and drop_interval(found.drops).upper <= budget
    return passes / nights


def samples_for_most_to_pass(task, nights):
    """Return the fewest samples, in steps of a tenth, with which 80% of harmless models pass."""
    sizes = [round(100 * 1.1**step) for step in range(52)]
    place = bisect.bisect_left(sizes, True, key=lambda size: harmless_pass_rate(task, size, nights) >= 0.8)
    return sizes[place] if place < len(sizes) else None


def passes_at_its_divergence(figures, documents, nights):
    """How often a language model whose true divergence is its budget passes. A row has a document's tokens and sum."""
    tokens, divergence = np.array(figures).T
    random, passes = np.random.default_rng(0), 0
    for _ in range(nights):
        rows = random.integers(len(tokens), size=documents)
        evidence = evidence_of_both(tokens[rows], divergence[rows], (tokens[rows],) * 2, tokens[rows])
        drops = compare_metric(NextToken.metrics[0], *evidence, np.arange(documents)).overall.drops
        passes += has_interval(drops) and drop_interval(drops).upper <= divergence.sum() / tokens.sum()
    return passes / nights
