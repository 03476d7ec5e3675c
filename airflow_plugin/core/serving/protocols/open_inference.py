"""The Open Inference Protocol over gRPC, which Triton, KServe, MLServer and OpenVINO Model Server speak.

The embedded server answers with these same messages.
"""

import contextlib
import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.data.protobuf.messages import Messages
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.serving.protocols.wire_protocol import Readiness, SendCall, ServedModel, WireProtocol

_VERSION_THAT_NOBODY_HAS = 2**62
INFERENCE_SERVICE = "inference.GRPCInferenceService"

OIP_MESSAGES = Messages(
    "open_inference",
    {
        "Question": "name 1 string, version 2 string",
        "Answer": "yes 1 bool",
        "ServerMetadataResponse": "name 1 string, version 2 string",
        "TensorMetadata": "name 1 string, datatype 2 string, shape 3 int64[]",
        "ModelMetadataResponse": "name 1 string, versions 2 string[], platform 3 string, "
        "inputs 4 TensorMetadata[], outputs 5 TensorMetadata[]",
        "Contents": "bool_contents 1 bool[], int_contents 2 int32[], int64_contents 3 int64[], "
        "uint_contents 4 uint32[], uint64_contents 5 uint64[], fp32_contents 6 float[], fp64_contents 7 double[]",
        "InferTensor": "name 1 string, datatype 2 string, shape 3 int64[], contents 5 Contents",
        "RequestedOutput": "name 1 string",
        "ModelInferRequest": "model_name 1 string, model_version 2 string, id 3 string, inputs 5 InferTensor[], "
        "outputs 6 RequestedOutput[], raw_input_contents 7 bytes[]",
        "ModelInferResponse": "model_name 1 string, model_version 2 string, id 3 string, outputs 5 InferTensor[], "
        "raw_output_contents 6 bytes[]",
    },
)
"""The requests for liveness, readiness and metadata all fit a Question, and the replies to the first two an Answer."""


class _Type(NamedTuple):
    numpy_name: str
    contents_field: str | None


_TYPES = {
    "BOOL": _Type("bool", "bool_contents"),
    **{f"INT{bits}": _Type(f"int{bits}", "int_contents") for bits in (8, 16, 32)},
    **{f"UINT{bits}": _Type(f"uint{bits}", "uint_contents") for bits in (8, 16, 32)},
    "INT64": _Type("int64", "int64_contents"),
    "UINT64": _Type("uint64", "uint64_contents"),
    "FP16": _Type("float16", None),
    "FP32": _Type("float32", "fp32_contents"),
    "FP64": _Type("float64", "fp64_contents"),
}
DATATYPES = {entry.numpy_name: name for name, entry in _TYPES.items()}


class OpenInferenceProtocol(WireProtocol):
    name = "oip"
    title = "the Open Inference Protocol"
    predict_method = f"/{INFERENCE_SERVICE}/ModelInfer"

    def ask_readiness(self, send: SendCall, name: str, version: int | None) -> Readiness:
        return Readiness(OIP_MESSAGES.Answer.FromString(_ask(send, "ModelReady", name, version)).yes)

    def describe_model(self, send: SendCall, name: str, version: int | None) -> ServedModel:
        reply = OIP_MESSAGES.ModelMetadataResponse.FromString(_ask(send, "ModelMetadata", name, version))
        if version is not None and str(version) not in reply.versions and self._has_every_version(send, name):
            raise InputError(
                f'the server answers for any version of "{name}", as KServe does, so nothing shows that it runs '
                f"version {version}; load the model there yourself, and test it by its target and name alone"
            )
        if version is None:  # A version is any text here, and only a number can be told to be the latest.
            version = max((int(text) for text in reply.versions if text.isdecimal()), default=None)
        return ServedModel(name, version, list(map(_describe, reply.inputs)), list(map(_describe, reply.outputs)))

    def _has_every_version(self, send: SendCall, name: str) -> bool:
        with contextlib.suppress(InputError):
            return self.ask_readiness(send, name, _VERSION_THAT_NOBODY_HAS).is_ready
        return False

    def build_request(self, model: ServedModel, inputs: Arrays) -> bytes:
        request = OIP_MESSAGES.ModelInferRequest(model_name=model.name, model_version=_as_text(model.version))
        write_tensors(inputs, request.inputs, request.raw_input_contents)
        return bytes(request.SerializeToString())

    def read_reply(self, content: bytes) -> Arrays:
        try:
            reply = OIP_MESSAGES.ModelInferResponse.FromString(content)
            return read_tensors(reply.outputs, reply.raw_output_contents)
        except (DecodeError, ValueError) as error:
            raise ValueError(f"the reply is not a sound ModelInferResponse: {error}") from None


def write_tensors(arrays: Arrays, tensors: Any, raw_contents: Any | None) -> None:
    """Add the arrays to a message: as raw bytes, or with no `raw_contents` as typed lists."""
    for name, array in arrays.items():
        datatype = DATATYPES[array.dtype.name]
        tensor = tensors.add(name=name, datatype=datatype, shape=array.shape)
        if raw_contents is None:
            getattr(tensor.contents, str(_TYPES[datatype].contents_field)).extend(array.ravel().tolist())
        else:
            raw_contents.append(array.tobytes())


def read_tensors(tensors: Sequence[Any], raw_contents: Sequence[bytes]) -> Arrays:
    """Read either form. Raises ValueError."""
    if raw_contents and len(raw_contents) != len(tensors):
        raise ValueError(f"there are {len(tensors)} tensors, but raw contents for {len(raw_contents)}")
    return {tensor.name: _read_tensor(tensor, raw) for tensor, raw in zip_longest(tensors, raw_contents)}


def _read_tensor(tensor: Any, raw: bytes | None) -> Array:
    if tensor.datatype not in _TYPES:
        raise ValueError(f'"{tensor.name}" has the type {tensor.datatype}, which is not supported')
    dtype, field = _TYPES[tensor.datatype]
    if raw is None:
        listed = np.array(getattr(tensor.contents, field) if field else [])
        values = listed.astype(dtype)
        if values.dtype.kind != "f" and not np.array_equal(values, listed):
            raise ValueError(f'"{tensor.name}" has values that do not fit {tensor.datatype}')
    else:
        values = np.frombuffer(raw, dtype)
    if min(tensor.shape, default=0) < 0 or values.size != math.prod(tensor.shape):
        raise ValueError(f'"{tensor.name}" has the shape {list(tensor.shape)}, but {values.size} values')
    return values.reshape(tuple(tensor.shape))


def _as_text(version: int | None) -> str:
    return "" if version is None else str(version)


def _ask(send: SendCall, method: str, name: str, version: int | None) -> bytes:
    question = OIP_MESSAGES.Question(name=name, version=_as_text(version))
    return send(f"/{INFERENCE_SERVICE}/{method}", question.SerializeToString())


def _describe(metadata: Any) -> Tensor:
    dtype = _TYPES[metadata.datatype].numpy_name if metadata.datatype in _TYPES else "object"
    return Tensor(name=metadata.name, dtype=dtype, shape=tuple(metadata.shape) or None)
