"""TensorFlow Serving's gRPC methods and their messages."""

from typing import Any

import grpc

from airflow_plugin.core.data.blocks import Arrays
from airflow_plugin.core.data.protobuf import tensor_proto
from airflow_plugin.core.data.protobuf.builder import message
from airflow_plugin.core.documents.tensor import Tensor

PREDICTION_SERVICE = "tensorflow.serving.PredictionService"
MODEL_SERVICE = "tensorflow.serving.ModelService"
PREDICT = f"/{PREDICTION_SERVICE}/Predict"
GET_METADATA = f"/{PREDICTION_SERVICE}/GetModelMetadata"
GET_STATUS = f"/{MODEL_SERVICE}/GetModelStatus"
DEFAULT_SIGNATURE = "serving_default"
LOADING, AVAILABLE, END = 20, 30, 50
LARGE_MESSAGES = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]


class StatusError(Exception):
    """A server's refusal, as it goes over the wire."""

    def __init__(self, code: grpc.StatusCode, text: str) -> None:
        super().__init__(text if len(text) <= 1024 else f"{text[:1024]}...TRUNCATED")
        self.code = code


def invalid(text: str) -> StatusError:
    return StatusError(grpc.StatusCode.INVALID_ARGUMENT, text)


def addressed(kind: str, name: str, version: int | None, signature: str = "") -> Any:
    """A message of that kind with its model_spec set."""
    result = message(kind)()
    result.model_spec.name, result.model_spec.signature_name = name, signature
    if version is not None:
        result.model_spec.version.value = version
    return result


def predict_request(name: str, version: int | None, inputs: Arrays, signature: str = "") -> Any:
    request = addressed("PredictRequest", name, version, signature)
    for key, array in inputs.items():
        tensor_proto.encode(array, request.inputs[key])
    return request


def read_answer(content: bytes) -> Arrays:
    outputs = message("PredictResponse").FromString(content).outputs
    return {name: tensor_proto.decode(outputs[name]) for name in sorted(outputs)}


def signature_of(inputs: dict[str, Tensor], outputs: dict[str, Tensor]) -> Any:
    signature = message("SignatureDef")(method_name="tensorflow/serving/predict")
    for infos, tensors in ((signature.inputs, inputs), (signature.outputs, outputs)):
        for key, tensor in tensors.items():
            infos[key].name = tensor.tensor_name or tensor.name
            infos[key].dtype = tensor_proto.TYPE_NUMBERS[tensor.dtype]
            tensor_proto.set_shape(infos[key].tensor_shape, tensor.shape)
    return signature
