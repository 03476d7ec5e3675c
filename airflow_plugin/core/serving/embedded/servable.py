"""One loaded version of a model, which checks and answers a Predict request in TensorFlow Serving's way and words."""

import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from airflow_plugin.core.backends.format import WARMUP_FILE, ModelFormat
from airflow_plugin.core.backends.runtime import DEFAULT_SIGNATURE, Runtime, callable_signatures, choose_signature
from airflow_plugin.core.backends.tflite.format import TFLITE
from airflow_plugin.core.backends.tflite.signatures import default_signature
from airflow_plugin.core.data.blocks import Arrays
from airflow_plugin.core.data.protobuf.messages import TENSORFLOW_MESSAGES
from airflow_plugin.core.data.protobuf.tensor_proto import decode_tensor, dtype_of, encode_tensor, tensorflow_name
from airflow_plugin.core.data.record_framing import frame_record, read_record_groups
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.serving.embedded.workers import Capacity, StatusError, Workers, invalid_argument
from airflow_plugin.core.serving.protocols.tensorflow_serving import SERVING_MESSAGES


@dataclass(frozen=True)
class Prediction:
    """A request that was taken on. Cancelling `outputs` drops it, unless it is running already."""

    outputs: Future[Arrays]
    signature_name: str
    output_names: dict[str, str]
    """The runtime's name for each signature key that the reply should hold."""

    def response(self) -> Any:
        """Wait for the outputs, and return the reply. Its model_spec still lacks the name and the version."""
        outputs, response = self.outputs.result(), SERVING_MESSAGES.PredictResponse()
        response.model_spec.signature_name = self.signature_name
        for key, name in self.output_names.items():
            encode_tensor(outputs[name], response.outputs[key], as_list=True)
        return response


@dataclass(frozen=True)
class _OpenSignature:
    runtime: Runtime
    workers: Workers
    input_names: dict[str, str]
    output_names: dict[str, str]
    """The runtime's name for each of the signature's keys."""


class Servable:
    def __init__(
        self, model_format: ModelFormat, runtime: Runtime, capacity: Capacity | None = None, default: str | None = None
    ) -> None:
        """`default` names the signature that the runtime was opened with, which then answers as serving_default."""
        self._runtime, self._capacity = runtime, capacity or Capacity()
        is_internal = model_format is TFLITE  # TensorFlow Serving answers so.
        self._failure_code = grpc.StatusCode.INTERNAL if is_internal else grpc.StatusCode.INVALID_ARGUMENT
        self.signatures = _signatures_of(runtime)
        self._default = default if default in self.signatures else None
        if self._default:
            self.signatures[DEFAULT_SIGNATURE] = self.signatures[self._default]
        self._opened: dict[str, _OpenSignature] = {}
        self._lock = threading.Lock()
        if DEFAULT_SIGNATURE in self.signatures:  # Or the first request would wait for the model's copies.
            self._open(DEFAULT_SIGNATURE)

    def predict(self, request: Any) -> Prediction:
        name = request.model_spec.signature_name or DEFAULT_SIGNATURE
        if name not in self.signatures or name.startswith("__"):
            raise StatusError(grpc.StatusCode.FAILED_PRECONDITION, f'Serving signature key "{name}" not found.')
        signature = self.signatures[name]
        inputs = _read_inputs(request.inputs, signature)
        wanted_keys = _read_output_filter(list(request.output_filter), signature)
        _check_types(inputs, signature)
        opened = self._open(name)
        outputs = opened.workers.submit({opened.input_names[key]: array for key, array in inputs.items()})
        return Prediction(outputs, name, {key: opened.output_names[key] for key in wanted_keys})

    def default(self) -> tuple[Runtime, Workers]:
        """Return what runs the model for a protocol that has no signatures, and knows tensors as the file does."""
        names = callable_signatures(self.signatures)
        if DEFAULT_SIGNATURE not in names and len(names) != 1:
            raise StatusError(
                grpc.StatusCode.FAILED_PRECONDITION, "The model has several signatures; serve one of them"
            )
        opened = self._open(choose_signature(None, names))
        return opened.runtime, opened.workers

    def close(self) -> None:
        with self._lock:
            for opened in self._opened.values():
                opened.workers.close()

    def _open(self, name: str) -> _OpenSignature:
        with self._lock:
            if name not in self._opened:
                name_in_file = self._default if self._default and name == DEFAULT_SIGNATURE else name
                runtime, signature = self._runtime.for_signature(name_in_file), self.signatures[name]
                if self._opened:  # Another signature's workers are using the first copy.
                    runtime = runtime.for_thread()
                self._opened[name] = _OpenSignature(
                    runtime=runtime,
                    input_names=_runtime_names(signature.inputs, runtime.inputs),
                    output_names=_runtime_names(signature.outputs, runtime.outputs),
                    workers=Workers(runtime, self._capacity, self._failure_code),
                )
            return self._opened[name]


def _signatures_of(runtime: Runtime) -> dict[str, Any]:
    """Return the SignatureDefs in the file. Where there is none, the server makes one up from the model's tensors."""
    if stored := runtime.served_signatures():
        return {name: TENSORFLOW_MESSAGES.SignatureDef.FromString(content) for name, content in stored.items()}
    return {DEFAULT_SIGNATURE: default_signature(runtime.inputs, runtime.outputs)}


def _runtime_names(infos: Any, tensors: list[Tensor]) -> dict[str, str]:
    by_graph_name = {tensor.tensor_name or tensor.name: tensor.name for tensor in tensors}
    return {
        key: by_graph_name.get(info.name) or by_graph_name[info.name.partition(":")[0]] for key, info in infos.items()
    }


def _as_set(names: Iterable[str]) -> str:
    return "{" + ",".join(sorted(names)) + "}"


def _read_inputs(sent: Any, signature: Any) -> Arrays:
    sent_keys, required = set(sent), set(signature.inputs)
    if len(sent_keys) > len(required) or (len(sent_keys) < len(required) and not signature.defaults):
        raise _wrong_number_of_inputs(sent_keys, required)
    inputs = {}
    for key in sorted(required):
        if key not in sent_keys and key not in signature.defaults:
            raise invalid_argument(
                f"Signature input alias: {key}(feed name: {signature.inputs[key].name}) not found in request "
                "and no default value provided."
            )
        try:
            inputs[key] = decode_tensor(sent[key] if key in sent_keys else signature.defaults[key])
        except ValueError:
            raise invalid_argument(f"tensor parsing error: {key}") from None
    if unknown := sent_keys - required:
        raise invalid_argument(f"Inputs contains invalid name. Unknown inputs: {_as_set(unknown)}")
    return inputs


def _wrong_number_of_inputs(sent: set[str], required: set[str]) -> StatusError:
    text = f"input size does not match signature: {len(sent)}!={len(required)} "
    text += f"len({_as_set(sent)}) != len({_as_set(required)})"
    if sent - required:
        text += f". Sent extra: {_as_set(sent - required)}"
    if required - sent:
        text += f". Missing but required: {_as_set(required - sent)}"
    return invalid_argument(f"{text}.")


def _check_types(inputs: Arrays, signature: Any) -> None:
    for place, (key, array) in enumerate(inputs.items()):
        expected = dtype_of(signature.inputs[key].dtype)
        if array.dtype.name != expected:
            raise invalid_argument(
                f"Expects arg[{place}] to be {tensorflow_name(expected)} "
                f"but {tensorflow_name(array.dtype.name)} is provided"
            )


def _read_output_filter(requested_outputs: list[str], signature: Any) -> list[str]:
    for place, key in enumerate(requested_outputs):
        if key not in signature.outputs:
            raise invalid_argument(
                f"output tensor alias not found in signature: {key} "
                f"Outputs expected to be in the set {_as_set(signature.outputs)}."
            )
        if key in requested_outputs[:place]:
            raise invalid_argument(f"duplicate output tensor alias: {key}")
    return requested_outputs or list(signature.outputs)


def write_warmup_request(request: Any, extra_assets: Path) -> None:
    """Store one Predict request, unless the model came with requests of its own."""
    extra_assets.mkdir(exist_ok=True)
    if not (extra_assets / WARMUP_FILE).exists():
        log = SERVING_MESSAGES.PredictionLog()
        log.predict_log.request.CopyFrom(request)
        (extra_assets / WARMUP_FILE).write_bytes(frame_record(log.SerializeToString(deterministic=True)))


def read_warmup_requests(extra_assets: Path) -> Iterator[Any]:
    """Yield the Predict requests. The file may also hold those of methods that the embedded server lacks."""
    if not (extra_assets / WARMUP_FILE).is_file():
        return
    for group in read_record_groups(extra_assets / WARMUP_FILE):
        for payload in group.payloads:
            log = SERVING_MESSAGES.PredictionLog.FromString(payload.data)
            if log.HasField("predict_log"):
                yield log.predict_log.request
