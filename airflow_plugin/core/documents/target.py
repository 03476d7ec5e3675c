"""What is known of the place where a candidate ran, if that was not the worker's own runtime."""

from airflow_plugin.core.base.values import Value
from airflow_plugin.core.base.wording import show
from airflow_plugin.core.documents.measurements import MetricSummary

TFLITE_MICRO = "tflite-micro"
MODES_OF_TFLITE_MICRO = ("int8", "int16")


class Timing(Value):
    """As a device's own clock measured it, so without the way there and back."""

    calls: int
    p50_ms: float
    p90_ms: float
    p99_ms: float
    mean_ms: float
    peak_memory_bytes: int
    """Of the whole process, with Python and the runtime."""

    def __str__(self) -> str:
        percentiles = (f"p{rank} {show(getattr(self, f'p{rank}_ms'), 'ms')}" for rank in (50, 90, 99))
        return (
            f"{', '.join(percentiles)} over {self.calls:,} calls, in {show(self.peak_memory_bytes, 'bytes')} of memory"
        )


class TargetFacts(Value):
    name: str
    """As the argument `target` had it."""
    identity: dict[str, str]
    """All that tells this device and its software from another. A result is reused only where all of it is the same."""
    arena_bytes: int | None = None
    flash_bytes: int | None = None
    operators: list[str] | None = None
    """For TFLite Micro: the smallest arena that works, the model's own size, and the operators to register."""
    delegated_share: float | None = None
    """The share of the operators that the delegate or the provider took."""
    timing: Timing | None = None
    """Only summaries and timings have it, since a recording must follow from its inputs alone."""

    @property
    def is_a_device(self) -> bool:
        return self.name != TFLITE_MICRO

    def is_the_same_as(self, other: "TargetFacts | None") -> bool:
        return other is not None and self.identity == other.identity

    def rows(self) -> list[tuple[str, str]]:
        """Return it in words, each with a label."""
        named = [name for name in ("board", "processor", "system") if name in self.identity]
        machine = ", ".join(self.identity[name] for name in named)
        rows = [("target", f"{self.name} ({machine})" if machine else self.name)]
        if self.arena_bytes:
            rows.append(("memory", f"an arena of {self.arena_bytes:,} bytes, and {self.flash_bytes:,} bytes of flash"))
        if self.operators:
            rows.append(("operators", ", ".join(self.operators)))
        if self.delegated_share is not None:
            rows.append(("delegated", f"{self.delegated_share:.0%} of the operators"))
        return rows + [("latency", str(self.timing))] * bool(self.timing)


class HostComparison(Value):
    """The candidate on its target, beside the same file on the worker's own runtime."""

    samples: int
    different_samples: int
    largest_difference: float | None
    largest_steps: float | None
    """That difference in steps of a quantised output."""
    sqnr_db: float | None
    """The lowest of the outputs on the host, against the float model."""
    by_quantization: MetricSummary | None
    """The main metric of the float model, and of the candidate on the host."""
    by_kernels: MetricSummary | None
    """That of the candidate on the host, and on the target. It needs labels."""

    def __str__(self) -> str:
        if not self.different_samples:
            return "every output is the same on the target as on the host"
        largest = show(self.largest_difference)
        if self.largest_steps:
            largest = f"{self.largest_steps:,.0f} step" + "s" * (round(self.largest_steps) != 1)
        words = f"{self.different_samples:,} of {self.samples:,} samples differ from the host's, by up to {largest}"
        if (first := self.by_quantization) and (second := self.by_kernels) and first.drops and second.drops:
            drops = [show(metric.drops.mean, metric.drop_unit) for metric in (first, second) if metric.drops]
            words += (
                f"; the {first.title} drops by {drops[0]} in quantisation, and by {drops[1]} in the target's kernels"
            )
        return words
