"""An upper bound on the sum of a list of values, of which someone has looked at the first few.

It holds however often they look, and wherever they stop. It is the test of ALPHA (arXiv 2201.02707), with fixed bets:
a gambler stakes a share of the capital on each value being below what a supposed sum implies. If that sum is true,
the capital ever grows k-fold with a chance of at most 1 / k.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_STAKES = np.array([[0.06], [0.17], [0.6]])
_SHARES_OF_THE_CAPITAL = np.array([0.25, 0.6, 0.15])
"""The first stake suits some thousands of values, the second 50 to 500, and the third a dozen."""
_HALVINGS = 30


class Bound(NamedTuple):
    total: float
    margin: float
    """How much of it allows for chance."""


def highest_total(count: int, weight: float, known: Sequence[tuple[int, float, float]], risk: float) -> Bound:
    """Each value is at most its own weight. `known` gives the place, the weight and the value of some, by place.

    One that was passed over counts as its highest, so the bound holds whichever were chosen to be looked at.
    """
    places, weights, values = np.reshape(known, (-1, 3)).T
    shortfalls, passed_over = weights - values, places - np.arange(len(places))
    so_far = np.cumsum(shortfalls)

    def log_capital(supposed_shortfall: float) -> NDArray[np.float64]:
        expected = (supposed_shortfall - so_far + shortfalls) / (count - places)
        ratios = np.divide(shortfalls, expected, out=np.ones_like(expected), where=expected > 0)
        by_stake = np.cumsum(np.log1p(_STAKES * (ratios - 1)), axis=1) + passed_over * np.log1p(-_STAKES)
        return np.asarray(np.logaddexp.reduce(by_stake + np.log(_SHARES_OF_THE_CAPITAL)[:, None]))

    refuted, possible = float(shortfalls.sum()), 2 * weight
    if not 0 < len(places) < count or log_capital(refuted).max() < -np.log(risk):
        return Bound(weight - refuted, 0)
    for _ in range(_HALVINGS):
        middle = (refuted + possible) / 2
        refuted, possible = (middle, possible) if log_capital(middle).max() >= -np.log(risk) else (refuted, middle)
    best = log_capital(refuted).argmax()
    return Bound(weight - refuted, max(0, float(so_far[best] * count / (places[best] + 1)) - refuted))
