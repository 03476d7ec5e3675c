"""One loaded version of a model, which answers Predict as TensorFlow Serving does."""

import queue
import threading
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import grpc

from airflow_plugin.core.data.blocks import Arrays
from airflow_plugin.core.data.protobuf import tensor_proto
from airflow_plugin.core.data.protobuf.builder import message
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.runtimes.model_files import ModelFile
from airflow_plugin.core.runtimes.runtime import Runtime
from airflow_plugin.core.serving.batcher import Batcher
from airflow_plugin.core.serving.protocol import DEFAULT_SIGNATURE, StatusError, invalid, signature_of
from airflow_plugin.core.wording.errors import InputError


@dataclass(frozen=True)
class Capacity:
    workers: int = 1
    max_queue: int = 256
    max_batch_size: int | None = None
    batch_timeout_ms: float = 1.0


def _served_names(tensors: list[Tensor]) -> dict[str, Tensor]:
    """The server ignores a .tflite's signatures, and cuts its tensors' names at the colon."""
    names = [tensor.tensor_name or tensor.name for tensor in tensors]
    cut = [name.partition(":")[0] for name in names]
    served = dict(zip(cut if len(set(cut)) == len(cut) else names, tensors, strict=True))
    return {
        key: t.model_copy(update={"shape": (1, *t.shape[1:])}) if t.shape and t.tensor_name else t
        for key, t in served.items()
    }


def _own_names(infos: Any, tensors: list[Tensor]) -> dict[str, str]:
    """The runtime's name for each of a signature's keys."""
    names = {tensor.tensor_name or tensor.name: tensor.name for tensor in tensors}
    return {key: names.get(info.name) or names[info.name.partition(":")[0]] for key, info in infos.items()}


def _set(names: Iterable[str]) -> str:
    return "{" + ",".join(sorted(names)) + "}"


class _Workers:
    """The copies of a model that run one signature, behind a bounded queue."""

    def __init__(self, runtime: Runtime, signature: Any, capacity: Capacity, failure: grpc.StatusCode) -> None:
        self._inputs = _own_names(signature.inputs, runtime.inputs)
        self._outputs = _own_names(signature.outputs, runtime.outputs)
        self._failure = failure
        self._idle: queue.SimpleQueue[Runtime] = queue.SimpleQueue()
        for number in range(capacity.workers):
            self._idle.put(runtime.for_thread() if number else runtime)
        self._threads = ThreadPoolExecutor(capacity.workers)
        fixed = runtime.fixed_batch
        rows = fixed if fixed > 1 else capacity.max_batch_size
        self._places = threading.Semaphore(capacity.workers * (rows or 1) + capacity.max_queue)
        seconds = capacity.batch_timeout_ms / 1000
        self.batcher = Batcher(self._run, rows, fixed, seconds, capacity.workers) if rows else None

    def submit(self, inputs: Arrays) -> Future[Arrays]:
        if not self._places.acquire(blocking=False):
            text = "The batch scheduling queue to which this task was submitted is full"
            raise StatusError(grpc.StatusCode.UNAVAILABLE, text)
        try:
            answer = self.batcher.submit(inputs) if self.batcher else self._threads.submit(self._run, inputs)
        except BaseException:
            self._places.release()
            raise
        answer.add_done_callback(lambda _: self._places.release())
        return answer

    def _run(self, inputs: Arrays) -> Arrays:
        runtime = self._idle.get()
        try:
            if runtime.stateful:
                runtime.reset()
            outputs = runtime.run({self._inputs[key]: array for key, array in inputs.items()})
        except InputError as error:
            raise StatusError(self._failure, str(error)) from None
        finally:
            self._idle.put(runtime)
        return {key: outputs[name] for key, name in self._outputs.items()}


@dataclass(frozen=True)
class Prediction:
    """A request that was taken on. Cancelling `outputs` drops it, unless it is running already."""

    outputs: Future[Arrays]
    signature_name: str
    wanted: list[str]

    def response(self) -> Any:
        """Waits for the outputs. The model_spec still lacks the name and the version."""
        outputs, response = self.outputs.result(), message("PredictResponse")()
        response.model_spec.signature_name = self.signature_name
        for key in self.wanted:
            tensor_proto.encode(outputs[key], response.outputs[key], typed=True)
        return response


class Servable:
    def __init__(self, model: ModelFile, runtime: Runtime, capacity: Capacity | None = None) -> None:
        self._runtime, self._capacity = runtime, capacity or Capacity()
        self._failure = grpc.StatusCode.INTERNAL if model.format == "tflite" else grpc.StatusCode.INVALID_ARGUMENT
        self.signatures = {
            name: message("SignatureDef").FromString(s) for name, s in runtime.served_signatures().items()
        }
        if not self.signatures:
            self.signatures[DEFAULT_SIGNATURE] = signature_of(*map(_served_names, (runtime.inputs, runtime.outputs)))
        self._workers: dict[str, _Workers] = {}
        self._lock = threading.Lock()
        if DEFAULT_SIGNATURE in self.signatures:  # Or the first request would wait for the model's copies.
            self._workers_for(DEFAULT_SIGNATURE)

    def predict(self, request: Any) -> Prediction:
        name = request.model_spec.signature_name or DEFAULT_SIGNATURE
        if (signature := self.signatures.get(name)) is None or name.startswith("__"):
            raise StatusError(grpc.StatusCode.FAILED_PRECONDITION, f'Serving signature key "{name}" not found.')
        inputs = _read_inputs(request.inputs, signature)
        wanted = _read_filter(list(request.output_filter), signature)
        for place, (key, array) in enumerate(inputs.items()):
            expected = tensor_proto.dtype_of(signature.inputs[key].dtype)
            if array.dtype.name != expected:
                names = map(tensor_proto.tensorflow_name, (expected, array.dtype.name))
                raise invalid(f"Expects arg[{place}] to be {next(names)} but {next(names)} is provided")
        return Prediction(self._workers_for(name).submit(inputs), name, wanted)

    def _workers_for(self, name: str) -> _Workers:
        with self._lock:
            if name not in self._workers:
                runtime = self._runtime.for_signature(name)
                runtime = runtime.for_thread() if self._workers else runtime
                self._workers[name] = _Workers(runtime, self.signatures[name], self._capacity, self._failure)
            return self._workers[name]

    def close(self) -> None:
        with self._lock:
            for workers in self._workers.values():
                if workers.batcher:
                    workers.batcher.close()


def _read_inputs(sent: Any, signature: Any) -> Arrays:
    keys, required = set(sent), set(signature.inputs)
    if len(keys) > len(required) or (len(keys) < len(required) and not signature.defaults):
        text = f"input size does not match signature: {len(keys)}!={len(required)} "
        text += f"len({_set(keys)}) != len({_set(required)})"
        text += f". Sent extra: {_set(keys - required)}" if keys - required else ""
        text += f". Missing but required: {_set(required - keys)}" if required - keys else ""
        raise invalid(f"{text}.")
    inputs = {}
    for key in sorted(required):
        if key not in keys and key not in signature.defaults:
            raise invalid(
                f"Signature input alias: {key}(feed name: {signature.inputs[key].name}) not found in request "
                "and no default value provided."
            )
        try:
            inputs[key] = tensor_proto.decode(sent[key] if key in keys else signature.defaults[key])
        except ValueError:
            raise invalid(f"tensor parsing error: {key}") from None
    if keys - required:
        raise invalid(f"Inputs contains invalid name. Unknown inputs: {_set(keys - required)}")
    return inputs


def _read_filter(wanted: list[str], signature: Any) -> list[str]:
    for place, key in enumerate(wanted):
        if key not in signature.outputs:
            raise invalid(
                f"output tensor alias not found in signature: {key} "
                f"Outputs expected to be in the set {_set(signature.outputs)}."
            )
        if key in wanted[:place]:
            raise invalid(f"duplicate output tensor alias: {key}")
    return wanted or list(signature.outputs)
