"""A model that a worker runs, as a `Runtime`, so that it is fed and recorded like any other."""

import copy
import threading
from array import array
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from airflow_plugin.core.backends.runtime import PackedModel, Runtime
from airflow_plugin.core.base.values import Json
from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.documents.model import Structure
from airflow_plugin.core.documents.recording import Layer
from airflow_plugin.core.documents.target import TargetFacts, Timing
from airflow_plugin.core.targets.link import Link


class TargetRuntime(Runtime):
    """What describes the model comes from the host's own runtime, and so do the values of its layers."""

    target: TargetFacts

    def __init__(
        self, on_host: Runtime, packed: PackedModel, start_worker: Callable[[], Link], facts: TargetFacts
    ) -> None:
        self._on_host, self._packed, self._start_worker = on_host, packed, start_worker
        self.inputs, self.outputs, self.card = on_host.inputs, on_host.outputs, on_host.card
        self.stateful, self.exact_batches = on_host.stateful, on_host.exact_batches
        self.takes_ranges_from_the_batch = on_host.takes_ranges_from_the_batch
        self.outputs_without_batch_axis = on_host.outputs_without_batch_axis
        self._counting, self._seconds, self._total_seconds, self._peak_memory_bytes = (
            threading.Lock(),
            array("d"),
            0.0,
            0,
        )
        self._open()
        self.target = TargetFacts.model_validate(dict(facts) | self._link.result().ask("facts")[0])
        self.requests_in_flight = 3 if facts.is_a_device else 1  # Samples and answers travel while the device works.

    def _open(self) -> None:
        """Workers start side by side. The thread holds nothing of this object, whose end is also the worker's."""
        background, start_worker, packed = ThreadPoolExecutor(1), self._start_worker, self._packed
        self._link: Future[Link] = background.submit(lambda: start_worker().open(packed))
        background.shutdown(wait=False)

    def for_thread(self) -> Runtime:
        if self.target.is_a_device:
            return self
        other = copy.copy(self)
        other._open()
        return other

    def run(self, inputs: Arrays) -> Arrays:
        return next(self.run_each([inputs]))

    def run_each(self, calls: Iterable[Arrays]) -> Iterator[Arrays]:
        measured, outputs = self._link.result().ask("run", list(calls), resets=self.stateful)
        self._count(measured)
        return iter(outputs)

    def _count(self, measured: Json) -> None:
        with self._counting:
            self._total_seconds += sum(measured["seconds"])
            if self.target.is_a_device:
                self._seconds.extend(measured["seconds"])
                self._peak_memory_bytes = measured["peak_memory_bytes"]

    def clock(self) -> float:
        return self._total_seconds

    def take_timing(self) -> Timing | None:
        seconds, self._seconds = self._seconds, array("d")
        return _timing_of(seconds, self._peak_memory_bytes) if seconds else None

    def structure(self) -> Structure:
        return self._on_host.structure()

    def trace(self, inputs: Arrays) -> Iterator[tuple[Layer, Array]]:
        return self._on_host.trace(inputs)


def _timing_of(seconds: "array[float] | list[float]", peak_memory_bytes: int) -> Timing:
    milliseconds = 1000 * np.asarray(seconds)
    p50, p90, p99 = np.percentile(milliseconds, [50, 90, 99], method="inverted_cdf").tolist()
    return Timing(
        calls=len(seconds),
        p50_ms=p50,
        p90_ms=p90,
        p99_ms=p99,
        mean_ms=milliseconds.mean(),
        peak_memory_bytes=peak_memory_bytes,
    )
