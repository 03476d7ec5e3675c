"""The threads that run one signature of a served model, behind a bounded queue."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import grpc

from airflow_plugin.core.data.blocks import Arrays
from airflow_plugin.core.runtimes.runtime import Runtime, RuntimePool
from airflow_plugin.core.serving.embedded.batcher import Batcher
from airflow_plugin.core.serving.embedded.status import StatusError
from airflow_plugin.core.wording.errors import InputError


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
