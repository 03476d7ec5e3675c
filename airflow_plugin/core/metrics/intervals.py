"""Confidence intervals for the drop from one model to another. Where both saw the same samples, they are paired.

SciPy is imported where it is used, since it is slow to import and most evaluations need only a part of it.
"""

import bisect
import functools
import math
import statistics
from collections.abc import Sequence

from airflow_plugin.core.base.wording import show
from airflow_plugin.core.documents.measurements import (
    Disagreements,
    Interval,
    Measurement,
    Metric,
    MetricSummary,
    PairedDrops,
)

_STEPS = 10**13
_SEARCH_GROWTH = 1.05
_MAX_SAMPLES_NEEDED = 1e9
_MIN_FREEDOM = 3.5
"""Five samples that matter, or five groups, less a margin for rounding."""
_STANDARD_ERRORS = 3
_LEAST_SHARE_OF_THE_WAY_TO_PERFECT, _CLEAR_SHARE_OF_THE_WAY = 0.02, 0.25
_CLEAR_SHARE_OF_CHANCE = 0.5


def has_interval(drops: PairedDrops | None) -> bool:
    return drops is not None and (drops.freedom is None or drops.freedom >= _MIN_FREEDOM)


def drop_interval(drops: PairedDrops, confidence: float = 0.95, count: int | None = None) -> Interval:
    """Return the interval of the mean drop, or with `count` what it would be if that many samples behaved alike."""
    if drops.disagreements:
        return disagreement_interval(drops.disagreements, drops.mean, confidence)
    count = count or drops.count
    if drops.stake is not None:
        return guarded_interval(drops, count, confidence)
    if drops.lost_and_gained is None:
        return student_interval(drops.mean, drops.deviation, count, confidence)
    lost, gained = (samples * count / drops.count / drops.samples_per_group for samples in drops.lost_and_gained)
    return tango_interval(lost, gained, count / drops.samples_per_group, confidence)


def confidence_of_each(confidence: float, count: int) -> float:
    """Return the level at which so many intervals all hold at once (Bonferroni's correction)."""
    return 1 - (1 - confidence) / max(1, count)


def widened_intervals(measurements: Sequence[Measurement], confidence: float) -> list[Interval | None]:
    """Return intervals that all hold at once."""
    testable = [found.drops if has_interval(found.drops) else None for found in measurements]
    level = confidence_of_each(confidence, sum(drops is not None for drops in testable))
    return [drop_interval(drops, level) if drops else None for drops in testable]


def unpaired_drop(earlier: Metric, value: float, error: float | None, count: int, confidence: float = 0.95) -> Interval:
    """Return the drop from an earlier candidate's value to one that was measured on other samples."""
    assert earlier.candidate is not None
    errors = [earlier.candidate_error or earlier.reference_error or 0, error or 0]
    if earlier.unit == "share":  # A perfect score on a few samples has no spread, and is no certainty.
        errors += [2 / count, 2 / earlier.drops.count if earlier.drops else 0]
    margin = statistics.NormalDist().inv_cdf(0.5 + confidence / 2) * math.hypot(*errors)
    drop = (earlier.candidate - value) * (1 if earlier.higher_is_better else -1)
    return Interval(estimate=drop, lower=drop - margin, upper=drop + margin)


def unpaired_drop_of_a_share(before: tuple[float, float], after: tuple[float, float], confidence: float) -> Interval:
    """Return Newcombe's (1998) interval for the drop between two shares, each given with its number of samples."""
    z = statistics.NormalDist().inv_cdf(0.5 + confidence / 2)

    def reach_down_and_up(share: float, count: float) -> tuple[float, float]:  # To the ends of Wilson's interval.
        centre = (share * count + z * z / 2) / (count + z * z)
        half_width = z * math.sqrt(share * (1 - share) * count + z * z / 4) / (count + z * z)
        return share - centre + half_width, centre + half_width - share

    (down, up), (after_down, after_up) = reach_down_and_up(*before), reach_down_and_up(*after)
    drop = before[0] - after[0]
    return Interval(estimate=drop, lower=drop - math.hypot(down, after_up), upper=drop + math.hypot(up, after_down))


def tango_interval(lost: float, gained: float, count: float, confidence: float = 0.95) -> Interval:
    """Return Tango's (1998) score interval for paired proportions. It holds with few disagreements, or none."""
    z = statistics.NormalDist().inv_cdf(0.5 + confidence / 2)
    return Interval(
        estimate=(lost - gained) / count,
        lower=-_tango_upper_end(gained, lost, count, z),  # The interval is symmetric in the two models.
        upper=_tango_upper_end(lost, gained, count, z),
    )


@functools.lru_cache(maxsize=4096)  # Among a thousand classes, most have the same few counts.
def _tango_upper_end(lost: float, gained: float, count: float, z: float) -> float:
    """Return the upper end of Tango's interval.

    It is the drop that lies `z` standard errors above the observed one, where the error is what that drop would have.
    """

    def excess(drop: float) -> float:
        # The likeliest share of gained samples, given this drop, is the root of a quadratic with this middle term.
        middle = -lost - gained + (2 * count - lost + gained) * drop
        discriminant = middle * middle + 8 * count * gained * drop * (1 - drop)
        gained_share = (math.sqrt(max(0, discriminant)) - middle) / (4 * count)
        variance = count * (2 * gained_share + drop * (1 - drop))
        return count * drop - lost + gained - z * math.sqrt(max(0, variance))

    # A search among whole steps, since importing scipy.optimize would take longer than all the rest of a gate.
    steps = range(math.floor((lost - gained) / count * _STEPS) + 2, _STEPS)
    return min(1.0, (steps.start + bisect.bisect(steps, 0.0, key=lambda step: excess(step / _STEPS))) / _STEPS)


def student_interval(mean: float, deviation: float, count: float, confidence: float = 0.95) -> Interval:
    """Return Student's interval for the mean of paired differences."""
    from scipy.special import stdtrit

    margin = float(stdtrit(count - 1, 0.5 + confidence / 2)) * deviation / math.sqrt(count)
    return Interval(estimate=mean, lower=mean - margin, upper=mean + margin)


def guarded_interval(drops: PairedDrops, count: int, confidence: float) -> Interval:
    """Return Student's interval, widened so that it also holds where the samples happen to show little of the damage.

    As in a score interval, the upper end is the drop that lies t standard errors above the observed one, where the
    error is what that drop would have: its excess would consist of lost answers, each of the usual size.
    Answers may also be lost whole that no sample shows. With no disagreement at all, that leaves about the
    3.84 / count of Tango's interval, and otherwise it is one more independent error.
    """
    from scipy.special import stdtrit

    assert drops.stake is not None and drops.freedom is not None
    t = float(stdtrit((drops.freedom + 1) * count / drops.count - 1, 0.5 + confidence / 2))
    variance, weight = drops.deviation**2 / count, drops.stake / count
    usual = weight if drops.usual_stake is None else drops.usual_stake / count
    by_usual_losses = t * t * usual / 2 + t * math.sqrt(variance + (t * usual / 2) ** 2)
    upper = drops.mean + max(by_usual_losses, t * math.sqrt(variance + (t * weight) ** 2))
    lower = drops.mean - t * math.sqrt(variance + weight**2)  # One more sample might have gone the other way.
    bound = 1 if drops.is_share and abs(drops.mean) <= 1 else math.inf  # An error rate can exceed 100%.
    return Interval(estimate=drops.mean, lower=max(-bound, lower), upper=min(bound, upper))


def disagreement_interval(found: Disagreements, estimate: float, confidence: float) -> Interval:
    """Return the interval of a drop whose unlabelled samples count too. It holds after any number of rounds of labels.

    Two things are uncertain, and each gets half of the risk: what the disagreements with no label add up to, and how
    other samples would differ from these. A labelled dataset also gets a look of its own, for half of all the risk.
    """
    from airflow_plugin.core.metrics.betting import highest_total

    alone = found.by_dataset if has_interval(found.by_dataset) else None
    level = confidence_of_each(confidence, 2 if alone else 1)
    of_each = confidence_of_each(level, 2)
    lost_or_gained = found.weight - sum(weight - abs(drop) for _, weight, drop in found.labelled)

    def upper_end(sign: int) -> float:
        known = [(place, weight, sign * drop) for place, weight, drop in found.labelled]
        total, margin = highest_total(found.count, found.weight, known, (1 - of_each) / 2)
        total = max(total, -lost_or_gained)
        counts = (lost_or_gained + total) / 2, (lost_or_gained - total) / 2, found.samples
        lost, gained, samples = (max(0, each) / found.samples_per_group for each in counts)
        reach = tango_interval(lost, gained, samples, of_each).upper - total / found.samples
        return min(1, (total - margin) / found.samples + math.hypot(reach, margin / found.samples))

    lower, upper = -upper_end(-1), upper_end(1)
    if alone and (own := drop_interval(alone, level)).lower <= upper and lower <= own.upper:
        lower, upper = max(lower, own.lower), min(upper, own.upper)
    lower, upper = sorted((lower, upper))
    return Interval(estimate=min(upper, max(lower, estimate)), lower=lower, upper=upper)


def share_interval(share: float, count: int, confidence: float = 0.95) -> Interval:
    """Return the exact (Clopper and Pearson) interval for a share of the samples."""
    from scipy.special import betaincinv  # scipy.stats has it by name, but takes a second longer to import.

    hits, tail = round(share * count), (1 - confidence) / 2
    lower = betaincinv(hits, count - hits + 1, tail) if hits else 0
    upper = betaincinv(hits + 1, count - hits, 1 - tail) if hits < count else 1
    return Interval(estimate=share, lower=lower, upper=upper)


def samples_needed(drops: PairedDrops, budget: float, confidence: float) -> int | None:
    """Estimate how many samples would decide, if the models went on disagreeing at today's rates.

    No number decides a drop that equals the budget. Within half a budget of it, the answer is the number that
    narrows the interval to half a budget on each side.
    """
    estimate = drop_interval(drops, confidence).estimate

    def reach_towards_budget(count: int) -> float:
        interval = drop_interval(drops, confidence, count)
        return interval.upper - estimate if estimate <= budget else estimate - interval.lower

    margin = max(abs(budget - estimate), budget / 2)
    if reach_towards_budget(drops.count) <= margin:
        # The interval is narrow already, and it is the estimate that is close.
        margin = abs(budget - estimate)
    count = math.ceil(drops.count * _SEARCH_GROWTH)
    while reach_towards_budget(count) > margin:
        if count > _MAX_SAMPLES_NEEDED:
            return None
        count = math.ceil(count * _SEARCH_GROWTH)
    two_digit_step = 10 ** max(0, len(str(count)) - 2)
    return int(math.ceil(count / two_digit_step) * two_digit_step)


def is_near_chance(metric: Metric) -> bool:
    if metric.chance is None or metric.reference is None:
        return False
    perfect, sign = (1, 1) if metric.higher_is_better else (0, -1)
    way = abs(perfect - metric.chance)
    margin = max(_STANDARD_ERRORS * (metric.reference_error or 0), _LEAST_SHARE_OF_THE_WAY_TO_PERFECT * way)
    if metric.unit == "share":  # A model with the wrong preprocessing often keeps a little of its skill.
        margin = max(margin, min(_CLEAR_SHARE_OF_CHANCE * metric.chance, _CLEAR_SHARE_OF_THE_WAY * way))
    return sign * (metric.reference - metric.chance) <= margin


def describe_chance(metric: Metric) -> str:
    value, chance = show(metric.reference, metric.unit), show(metric.chance, metric.unit)
    sentence = f"The reference's {metric.title} of {value} is not clearly better than chance ({chance})."
    if not is_near_chance(metric.model_copy(update={"reference_error": 0})):
        error = show(metric.reference_error, metric.drop_unit)
        return f"{sentence} The samples are so few that its standard error is {error}."
    is_inverted = metric.name == "auc" and not is_near_chance(
        metric.model_copy(update={"reference": 1 - (metric.reference or 0)})
    )
    return sentence + (
        " It is far below, as if the positive and the negative class were swapped." if is_inverted else ""
    )


def with_interval(metric: Metric) -> MetricSummary:
    has_one = metric.drops is not None and has_interval(metric.drops)
    return MetricSummary(**dict(metric), drop=drop_interval(metric.drops) if metric.drops and has_one else None)
