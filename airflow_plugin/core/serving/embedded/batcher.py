"""Server-side batching: requests that arrive together run as one call. Refusals are in TensorFlow Serving's words."""

import itertools
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import pairwise

import grpc
import numpy as np

from airflow_plugin.core.data.blocks import Array, Arrays, row_count, slice_arrays
from airflow_plugin.core.serving.embedded.status import StatusError, invalid_argument


@dataclass
class _Request:
    inputs: Arrays
    rows: int
    outputs: Future[Arrays] = field(default_factory=Future)


class Batcher:
    def __init__(
        self, run: Callable[[Arrays], Arrays], max_rows: int, pad_to: int, timeout_seconds: float, workers: int
    ) -> None:
        """A batch runs at `max_rows`, or `timeout_seconds` after its first request. It is padded to `pad_to` rows."""
        self._run, self._max_rows, self._pad_to, self._timeout_seconds = run, max_rows, pad_to, timeout_seconds
        self._queue: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        """None in it tells a worker to stop."""
        self._did_not_fit: _Request | None = None
        self._gathering, self._closing = threading.Lock(), threading.Lock()
        self._is_closed = False
        for _ in range(workers):
            threading.Thread(target=self._work, daemon=True).start()

    def submit(self, inputs: Arrays) -> Future[Arrays]:
        if any(array.ndim == 0 for array in inputs.values()):
            raise invalid_argument("Batching input tensors must have at least one dimension")
        if len({len(array) for array in inputs.values()}) != 1:
            raise invalid_argument("Batching input tensors must have equal 0th-dimension size")
        request = _Request(inputs, row_count(inputs))
        if request.rows > self._max_rows:
            raise invalid_argument(f"Task size {request.rows} is larger than maximum input batch size {self._max_rows}")
        with self._closing:
            if self._is_closed:
                raise StatusError(grpc.StatusCode.UNAVAILABLE, "This version of the model is being unloaded")
            self._queue.put(request)
        return request.outputs

    def close(self) -> None:
        """Take no more requests. Those that are queued already are still answered."""
        with self._closing:
            self._is_closed = True
            self._queue.put(None)

    def _work(self) -> None:
        while gathered := self._gather():
            # A request whose caller has left is cancelled, and is not run.
            requests = [request for request in gathered if request.outputs.set_running_or_notify_cancel()]
            if not requests:
                continue
            try:
                for request, outputs in zip(requests, self._run_together(requests), strict=True):
                    request.outputs.set_result(outputs)
            except Exception as error:
                for request in requests:
                    request.outputs.set_exception(error)

    def _gather(self) -> list[_Request]:
        """Wait for the next batch. One worker gathers at a time, so that batches fill up. An empty one means stop."""
        with self._gathering:
            batch: list[_Request] = []
            request, self._did_not_fit = self._did_not_fit or self._queue.get(), None
            deadline, rows = time.monotonic() + self._timeout_seconds, 0
            while request:
                if rows + request.rows > self._max_rows:
                    self._did_not_fit = request
                    return batch
                batch.append(request)
                rows += request.rows
                if rows == self._max_rows:
                    return batch
                try:
                    request = self._queue.get(timeout=max(0, deadline - time.monotonic()))
                except queue.Empty:
                    return batch
            self.close()  # This passes the signal to stop on to the other workers.
            return batch

    def _run_together(self, requests: list[_Request]) -> list[Arrays]:
        edges = [0, *itertools.accumulate(request.rows for request in requests)]
        padding = max(0, self._pad_to - edges[-1])
        outputs = self._run({name: _stack(name, requests, padding) for name in requests[-1].inputs})
        if any(array.shape[:1] != (edges[-1] + padding,) for array in outputs.values()):
            text = "Batched output tensor's 0th dimension does not equal the inputs' rows"
            raise StatusError(grpc.StatusCode.FAILED_PRECONDITION, text)
        return [slice_arrays(outputs, slice(start, end)) for start, end in pairwise(edges)]


def _stack(name: str, requests: list[_Request], padding: int) -> Array:
    arrays = [request.inputs[name] for request in requests]
    if len({array.shape[1:] for array in arrays}) > 1:
        text = f"Tensors with name '{name}' have different shapes, and padding is turned off"
        raise StatusError(grpc.StatusCode.FAILED_PRECONDITION, text)
    return np.concatenate([*arrays, arrays[-1][:1].repeat(padding, axis=0)])
