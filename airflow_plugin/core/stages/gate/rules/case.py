"""What a rule is given, and what it gives."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from airflow_plugin.core.base.wording import Unit, option
from airflow_plugin.core.documents.check import Check
from airflow_plugin.core.documents.compilation import Compilation
from airflow_plugin.core.documents.evaluation import Evaluation, Finding
from airflow_plugin.core.documents.history import OwnNight, Promotion
from airflow_plugin.core.documents.load_test import LoadTest
from airflow_plugin.core.documents.speed import Speed
from airflow_plugin.core.documents.target import TargetFacts
from airflow_plugin.core.stages.gate.spec import GateSpec

NO_EVALUATION = "no evaluation was given"


class Latency(NamedTuple):
    p50_ms: float | None = None
    p99_ms: float | None = None
    samples_per_second: float | None = None
    ratio: float | None = None
    throughput_ratio: float | None = None
    peak_memory_bytes: int | None = None


@dataclass(frozen=True)
class Case:
    """The user's limits, and what is known of one model. The rules judge whichever results it holds."""

    limits: GateSpec
    evaluation: Evaluation | None = None
    baseline_evaluation: Evaluation | None = None
    """The candidate against the promoted model, where `evaluation` is against the float one."""
    load_test: LoadTest | None = None
    speed: Speed | None = None
    compilation: Compilation | None = None
    promoted: Promotion | None = None
    own_night: OwnNight | None = None
    other_batches: str | None = None
    """Where the candidate was recorded in two ways: what became of the one that does not decide."""

    @property
    def target(self) -> TargetFacts | None:
        """Where the candidate was judged, with its timing if that is of the same device."""
        target, timed = (result.target if result else None for result in (self.evaluation, self.speed))
        return timed if target and target.is_the_same_as(timed) else target

    @property
    def latency(self) -> Latency:
        """A verdict about a target goes by that target's own times, and never by those of a server on the host."""
        if self.target and self.speed and (timing := self.target.timing):
            throughput, ratio = 1000 * self.speed.batch_size / timing.mean_ms, self.speed.latency_ratio
            return Latency(
                timing.p50_ms, timing.p99_ms, throughput, ratio, ratio and 1 / ratio, timing.peak_memory_bytes
            )
        if self.target:
            return Latency()
        ratio, test = self.speed.latency_ratio if self.speed and not self.speed.target else None, self.load_test
        if test is None:
            return Latency(ratio=ratio)
        ratios = (test.baseline.latency_ratio, test.baseline.throughput_ratio) if test.baseline else (ratio, None)
        return Latency(
            test.figures.latency_ms.p50, test.figures.latency_ms.p99, test.figures.samples_per_second, *ratios
        )

    @property
    def candidate_digest(self) -> str | None:
        return self.evaluation.candidate.digest if self.evaluation and self.evaluation.candidate else None


Outcomes = Iterator[Check | Finding]
"""A rule's checks, and its warnings, which are doubts that a sound comparison of a good model can also raise."""
Rule = Callable[[Case], Outcomes]


class Figure(NamedTuple):
    argument: str
    """The gate's argument that sets its limit."""
    title: str
    value: float | None
    unit: Unit = "number"


def check_limits(limits: GateSpec, figures: Iterable[Figure], why_missing: str = "") -> Iterator[Check]:
    """Check each figure for which the user has set a limit. One that is missing then fails."""
    for figure in figures:
        limit = getattr(limits, figure.argument)
        if limit is not None:
            yield Check.of_limit(figure.argument, figure.title, figure.value, limit, figure.unit, why_missing)


def check_same_model(name: str, subject: str, is_same: bool) -> Check:
    problem = None if is_same else f"The {subject} is of another model than the evaluation."
    return Check.of_condition(name, f"The {subject} is of the evaluated model", problem)


def if_meant(argument: str, value: str) -> str:
    return f"If that is meant, add {option(argument, value)}."
