"""Confidence intervals for the difference between two models on the same samples."""

import math
from collections.abc import Callable
from statistics import NormalDist

from airflow_plugin.core.documents.base import Value


class Interval(Value):
    estimate: float
    lower: float
    upper: float


def _z(confidence: float) -> float:
    return NormalDist().inv_cdf(0.5 + confidence / 2)


def paired_drop(lost: float, gained: float, count: float, confidence: float = 0.95) -> Interval:
    """Tango's (1998) score interval for paired proportions. It holds with few disagreements, or none."""
    from scipy.optimize import brentq

    z, estimate = _z(confidence), (lost - gained) / count

    def upper(lost: float, gained: float) -> float:
        def excess(drop: float) -> float:
            b = -lost - gained + (2 * count - lost + gained) * drop
            gain = (math.sqrt(max(0, b * b + 8 * count * gained * drop * (1 - drop))) - b) / (4 * count)
            return count * drop - lost + gained - z * math.sqrt(max(0, count * (2 * gain + drop * (1 - drop))))

        start = (lost - gained) / count + 1e-13
        return 1.0 if start >= 1 else float(brentq(excess, start, 1.0, xtol=1e-13))

    return Interval(estimate=estimate, lower=-upper(gained, lost), upper=upper(lost, gained))


def mean_drop(mean: float, deviation: float, count: float, confidence: float = 0.95) -> Interval:
    """Student's interval for the mean of paired differences."""
    from scipy.special import stdtrit

    margin = float(stdtrit(count - 1, 0.5 + confidence / 2)) * deviation / math.sqrt(count)
    return Interval(estimate=mean, lower=mean - margin, upper=mean + margin)


def samples_needed(interval_at: Callable[[int], Interval], count: int, budget: float) -> int | None:
    """About how many samples would decide, if the models went on disagreeing at today's rates.

    No number decides a drop that equals the budget. Within half a budget of it, the answer is the number that
    narrows the interval to half a budget on each side.
    """
    estimate = interval_at(count).estimate
    margin = max(abs(budget - estimate), budget / 2)

    def enough(size: int) -> bool:
        found = interval_at(size)
        width = found.upper - estimate if estimate <= budget else estimate - found.lower
        return width <= margin

    if enough(count):  # The interval is narrow already, and it is the estimate that is close.
        margin = abs(budget - estimate)
    size = count
    while not enough(size := math.ceil(size * 1.05)):
        if size > 1e9:
            return None
    step = 10 ** max(0, len(str(size)) - 2)
    return int(math.ceil(size / step) * step)


def lowest_plausible(correct: int, count: int, confidence: float) -> float:
    """The lower end of Wilson's interval for one proportion."""
    z, share = _z(confidence), correct / count
    spread = z * math.sqrt(share * (1 - share) / count + (z / count / 2) ** 2)
    return (share + z * z / count / 2 - spread) / (1 + z * z / count)
