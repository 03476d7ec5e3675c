"""What the labelled disagreements suggest of the others, and how many more labels would decide."""

import itertools
import math
from collections.abc import Iterator

from airflow_plugin.core.documents.measurements import Disagreements, PairedDrops
from airflow_plugin.core.metrics.intervals import disagreement_interval

_LEAST_SHARE_LABELLED = 0.9
_ROUND_NUMBERS = (10, 15, 20, 30, 40, 50, 70)
LABELS_FOR_AN_ESTIMATE = 10


def leading_drops(found: Disagreements) -> list[float]:
    """Return those of the longest start of the order that has next to no gaps. Only that is a random sample."""
    labelled = enumerate(found.labelled, 1)
    count = max(
        (number for number, (place, _, _) in labelled if number >= _LEAST_SHARE_LABELLED * (place + 1)), default=0
    )
    return [drop for _, _, drop in found.labelled[:count]]


def as_drops(found: Disagreements) -> PairedDrops:
    """Until labels say otherwise, the estimate is that every disagreement is a loss."""
    leading, total = leading_drops(found), sum(drop for _, _, drop in found.labelled)
    if found.open_count:
        mean = (sum(leading) + found.weight / found.count) / (len(leading) + 1)
        total = sum(leading) + mean * (found.count - len(leading))
    mean = disagreement_interval(found, total / found.samples, 0.95).estimate
    return PairedDrops(count=found.samples, mean=mean, disagreements=found)


def labels_needed(found: Disagreements, budget: float, confidence: float) -> int | None:
    """Return how many more labels should decide, or None if even all might not."""
    for count in itertools.takewhile(lambda count: count < found.open_count, _round_numbers()):
        if _would_decide(found, count, budget, confidence, bad_luck=1):
            return count
    return (
        found.open_count if found.open_count and _would_decide(found, found.open_count, budget, confidence, 0) else None
    )


def _round_numbers() -> Iterator[int]:
    return (number * 10**power for power in itertools.count() for number in _ROUND_NUMBERS)


def _would_decide(found: Disagreements, count: int, budget: float, confidence: float, bad_luck: float) -> bool:
    """Make up labels that are like those so far, but `bad_luck` standard errors nearer to the budget."""
    leading, taken = leading_drops(found), {place for place, _, _ in found.labelled}
    weight = (found.weight - sum(weight for _, weight, _ in found.labelled)) / found.open_count
    supposed = len(leading) + LABELS_FOR_AN_ESTIMATE  # As if some more had been losses and gains in equal numbers.
    mean = sum(leading) / supposed / weight
    at_the_budget = budget * found.samples / found.weight
    mean += math.copysign(min(bad_luck / math.sqrt(count), abs(at_the_budget - mean)), at_the_budget - mean)
    labelled, owed = list(found.labelled), 0.0
    for place in itertools.islice((place for place in range(found.count) if place not in taken), count):
        sign = 1 if owed + mean >= 0 else -1
        owed += mean - sign
        labelled.append((place, weight, sign * weight))
    interval = disagreement_interval(found.model_copy(update={"labelled": sorted(labelled)}), 0, confidence)
    return not interval.lower <= budget < interval.upper
