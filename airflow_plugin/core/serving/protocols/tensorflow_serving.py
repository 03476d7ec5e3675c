"""TensorFlow Serving's gRPC protocol. The embedded server answers with these same messages."""

import enum
from typing import Any

from google.protobuf.message import DecodeError

from airflow_plugin.core.backends.runtime import callable_signatures, choose_signature
from airflow_plugin.core.data.blocks import Arrays
from airflow_plugin.core.data.protobuf.messages import TENSORFLOW_MESSAGES, Messages
from airflow_plugin.core.data.protobuf.tensor_proto import decode_tensor, encode_tensor, signature_tensors
from airflow_plugin.core.serving.protocols.wire_protocol import Readiness, SendCall, ServedModel, WireProtocol

PREDICTION_SERVICE = "tensorflow.serving.PredictionService"
MODEL_SERVICE = "tensorflow.serving.ModelService"
SERVING_MESSAGES = Messages(
    "tensorflow_serving",
    {
        "Int64Value": "value 1 int64",
        "Any": "type_url 1 string, value 2 bytes",
        "ModelSpec": "name 1 string, version 2 Int64Value, signature_name 3 string, version_label 4 string",
        "PredictRequest": "model_spec 1 ModelSpec, inputs 2 TensorProto{}, output_filter 3 string[]",
        "PredictResponse": "outputs 1 TensorProto{}, model_spec 2 ModelSpec",
        "PredictLog": "request 1 PredictRequest",
        "PredictionLog": "predict_log 6 PredictLog",
        "SignatureDefMap": "signature_def 1 SignatureDef{}",
        "GetModelMetadataRequest": "model_spec 1 ModelSpec, metadata_field 2 string[]",
        "GetModelMetadataResponse": "model_spec 1 ModelSpec, metadata 2 Any{}",
        "GetModelStatusRequest": "model_spec 1 ModelSpec",
        "StatusProto": "error_code 1 int32, error_message 2 string",
        "ModelVersionStatus": "version 1 int64, state 2 int32, status 3 StatusProto",
        "GetModelStatusResponse": "model_version_status 1 ModelVersionStatus[]",
        "HealthCheckRequest": "service 1 string",
        "HealthCheckResponse": "status 1 int32",
    },
    uses=TENSORFLOW_MESSAGES,
)


class VersionState(enum.IntEnum):
    LOADING = 20
    AVAILABLE = 30
    END = 50
    """Unloaded, or failed to load."""


class TensorFlowServingProtocol(WireProtocol):
    name = "tensorflow_serving"
    title = "TensorFlow Serving's protocol"
    predict_method = f"/{PREDICTION_SERVICE}/Predict"

    def ask_readiness(self, send: SendCall, name: str, version: int | None) -> Readiness:
        request = SERVING_MESSAGES.GetModelStatusRequest(model_spec=model_spec(name, version))
        reply = send(f"/{MODEL_SERVICE}/GetModelStatus", request.SerializeToString())
        for entry in SERVING_MESSAGES.GetModelStatusResponse.FromString(reply).model_version_status:
            if entry.state == VersionState.END:
                return Readiness(False, entry.status.error_message or "it was unloaded")
            if entry.state == VersionState.AVAILABLE:
                return Readiness(True)
        return Readiness(False)

    def describe_model(self, send: SendCall, name: str, version: int | None) -> ServedModel:
        request = SERVING_MESSAGES.GetModelMetadataRequest(
            model_spec=model_spec(name, version), metadata_field=["signature_def"]
        )
        content = send(f"/{PREDICTION_SERVICE}/GetModelMetadata", request.SerializeToString())
        reply = SERVING_MESSAGES.GetModelMetadataResponse.FromString(content)
        signatures = SERVING_MESSAGES.SignatureDefMap.FromString(reply.metadata["signature_def"].value).signature_def
        chosen = choose_signature(None, callable_signatures(signatures))
        inputs, outputs = signature_tensors(signatures[chosen].inputs), signature_tensors(signatures[chosen].outputs)
        return ServedModel(name, reply.model_spec.version.value, inputs, outputs, chosen)

    def build_request(self, model: ServedModel, inputs: Arrays) -> bytes:
        return bytes(
            predict_request(model_spec(model.name, model.version, model.signature), inputs).SerializeToString()
        )

    def read_reply(self, content: bytes) -> Arrays:
        try:
            outputs = SERVING_MESSAGES.PredictResponse.FromString(content).outputs
            return {name: decode_tensor(outputs[name]) for name in sorted(outputs)}
        except (DecodeError, ValueError):
            raise ValueError("the reply is not a PredictResponse") from None


def model_spec(name: str, version: int | None, signature: str = "") -> Any:
    """Return the part of a message that says which model it is about."""
    spec = SERVING_MESSAGES.ModelSpec(name=name, signature_name=signature)
    if version is not None:
        spec.version.value = version
    return spec


def predict_request(spec: Any, inputs: Arrays) -> Any:
    request = SERVING_MESSAGES.PredictRequest(model_spec=spec)
    for key, array in inputs.items():
        encode_tensor(array, request.inputs[key])
    return request
