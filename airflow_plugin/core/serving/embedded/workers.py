"""The threads that run one signature of a served model behind a bounded queue, and their refusals."""

import itertools
import queue
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import grpc
import numpy as np
from google.protobuf.message import DecodeError

from airflow_plugin.core.backends.runtime import Runtime, RuntimePool
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.data.blocks import Array, Arrays, row_count, slice_arrays

_LONGEST_TEXT = 1024


class StatusError(Exception):
    def __init__(self, code: grpc.StatusCode, text: str) -> None:
        super().__init__(text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}...TRUNCATED")
        self.code = code


def invalid_argument(text: str) -> StatusError:
    return StatusError(grpc.StatusCode.INVALID_ARGUMENT, text)


def method_handler(answer: Callable[[Any], Awaitable[Any]], request_class: Any) -> Any:
    """Make a gRPC method of a function from a request to its reply, which may raise StatusError."""

    async def handle(content: bytes, context: grpc.aio.ServicerContext[bytes, bytes]) -> bytes:
        try:
            response = await answer(request_class.FromString(content))
        except StatusError as error:
            await context.abort(error.code, str(error))
        except DecodeError:
            await context.abort(grpc.StatusCode.INTERNAL, "Error parsing the request")
        return bytes(response.SerializeToString())

    return grpc.unary_unary_rpc_method_handler(handle)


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


@dataclass(frozen=True)
class Capacity:
    workers: int = 1
    max_queue: int = 256
    max_batch_size: int | None = None
    """None runs each request alone."""
    batch_timeout_ms: float = 1.0


class Workers:
    def __init__(self, runtime: Runtime, capacity: Capacity, failure_code: grpc.StatusCode) -> None:
        """`failure_code` is the status with which a request is refused if the model fails on it."""
        self._runtimes, self._failure_code = RuntimePool(runtime, capacity.workers), failure_code
        self._threads = ThreadPoolExecutor(capacity.workers)
        batch_rows = runtime.fixed_batch if runtime.fixed_batch > 1 else capacity.max_batch_size
        self._fixed_batch, self._batcher = runtime.fixed_batch, None
        if batch_rows:
            timeout_seconds = capacity.batch_timeout_ms / 1000
            self._batcher = Batcher(self._run, batch_rows, runtime.fixed_batch, timeout_seconds, capacity.workers)
        self._free_places = threading.Semaphore(capacity.workers * (batch_rows or 1) + capacity.max_queue)

    def submit(self, inputs: Arrays) -> Future[Arrays]:
        if not self._free_places.acquire(blocking=False):
            text = "The batch scheduling queue to which this task was submitted is full"
            raise StatusError(grpc.StatusCode.UNAVAILABLE, text)
        try:
            if self._batcher and not self._fills_a_fixed_batch(inputs):
                outputs = self._batcher.submit(inputs)
            else:
                outputs = self._threads.submit(self._run, inputs)
        except BaseException:
            self._free_places.release()
            raise
        outputs.add_done_callback(lambda _: self._free_places.release())
        return outputs

    def close(self) -> None:
        if self._batcher:
            self._batcher.close()

    def _fills_a_fixed_batch(self, inputs: Arrays) -> bool:
        """Such a request runs alone. So does each one of a model whose fixed first axis is no batch, but channels."""
        return self._fixed_batch > 1 and all(array.shape[:1] == (self._fixed_batch,) for array in inputs.values())

    def _run(self, inputs: Arrays) -> Arrays:
        with self._runtimes.borrow() as runtime:
            try:
                if runtime.stateful:
                    runtime.reset()
                return runtime.run(inputs)
            except InputError as error:
                raise StatusError(self._failure_code, str(error)) from None
