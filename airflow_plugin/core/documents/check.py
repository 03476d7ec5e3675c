"""One line of a verdict: a figure, its limit and the outcome."""

import math
from typing import Literal, Self

from airflow_plugin.core.documents.base import Value, omitted_when
from airflow_plugin.core.documents.metric import Interval
from airflow_plugin.core.wording.numbers import Unit, show

Status = Literal["pass", "fail", "inconclusive"]
CheckStatus = Literal[Status, "unjudged"]
"""A check that fails only on proof is unjudged where the samples show neither. That does not hold a model back."""


class Check(Value):
    name: str
    """The argument that sets the limit, or the name of a check that always applies."""
    title: str
    status: CheckStatus
    value: float | None
    limit: float | None
    unit: Unit = "number"
    bound: Literal["at most", "at least"] = "at most"
    interval: Interval | None = None
    samples_needed: int | None = None
    metric: str | None = omitted_when(None)
    """The name of the metric whose drop from the float model it holds to a budget."""
    detail: str
    """One sentence that can stand as the verdict's reason."""
    next_step: str | None = omitted_when(None)
    """How to go on if a default check has failed something that was meant."""

    @property
    def holds_back(self) -> bool:
        return self.status in ("fail", "inconclusive")

    @property
    def in_full(self) -> str:
        return f"{self.detail} {self.next_step}" if self.next_step else self.detail

    @property
    def limit_in_words(self) -> str:
        return ("" if self.limit is None else f"{self.bound} ") + show(self.limit, self.unit)

    @classmethod
    def of_limit(
        cls, name: str, title: str, value: float | None, limit: float, unit: Unit = "number", why_missing: str = ""
    ) -> Self:
        """Compare a figure with its limit, which is a floor if the name starts with "min_". A missing figure fails."""
        is_floor = name.startswith("min_")
        bound: Literal["at most", "at least"] = "at least" if is_floor else "at most"
        if value is None or math.isnan(value):
            value, passed = None, False
            detail = f"{title} is not known: {why_missing}." if why_missing else f"{title} is not known."
        else:
            passed = value >= limit if is_floor else value <= limit
            detail = f"{title} is {show(value, unit)}, and must be {bound} {show(limit, unit)}."
        status: Status = "pass" if passed else "fail"
        return cls(
            name=name, title=title, status=status, value=value, limit=limit, unit=unit, bound=bound, detail=detail
        )

    @classmethod
    def of_condition(cls, name: str, title: str, problem: str | None, next_step: str | None = None) -> Self:
        """State a condition that has no figure. It fails if there is a problem."""
        status: Status = "fail" if problem else "pass"
        detail, next_step = (problem, next_step) if problem else (f"{title}.", None)
        return cls(name=name, title=title, status=status, value=None, limit=None, detail=detail, next_step=next_step)
