"""The embedded server's gRPC services, in both protocols."""

import asyncio
from typing import Any

import grpc

from airflow_plugin import __version__
from airflow_plugin.core.base.errors import quoted
from airflow_plugin.core.data.blocks import Arrays
from airflow_plugin.core.documents.tensor import Tensor, format_shape, shapes_fit
from airflow_plugin.core.serving.embedded.servable import Servable
from airflow_plugin.core.serving.embedded.versions import LoadedVersions
from airflow_plugin.core.serving.embedded.workers import StatusError, invalid_argument, method_handler
from airflow_plugin.core.serving.protocols.open_inference import (
    DATATYPES,
    INFERENCE_SERVICE,
    OIP_MESSAGES,
    read_tensors,
    write_tensors,
)
from airflow_plugin.core.serving.protocols.tensorflow_serving import (
    MODEL_SERVICE,
    PREDICTION_SERVICE,
    SERVING_MESSAGES,
    model_spec,
)

_ERROR_CODE_UNKNOWN = 2
_HEALTH_SERVING = 1


class TensorFlowServingServices:
    def __init__(self, versions: LoadedVersions) -> None:
        self._versions = versions

    def handlers(self) -> list[Any]:
        services = {
            PREDICTION_SERVICE: {
                "Predict": method_handler(self._predict, SERVING_MESSAGES.PredictRequest),
                "GetModelMetadata": method_handler(self._metadata, SERVING_MESSAGES.GetModelMetadataRequest),
            },
            MODEL_SERVICE: {"GetModelStatus": method_handler(self._status, SERVING_MESSAGES.GetModelStatusRequest)},
            "grpc.health.v1.Health": {"Check": method_handler(self._health, SERVING_MESSAGES.HealthCheckRequest)},
        }
        return [grpc.method_handlers_generic_handler(name, methods) for name, methods in services.items()]

    async def _predict(self, request: Any) -> Any:
        version, servable = self._find(_checked_spec(request))
        prediction = servable.predict(request)
        await asyncio.wrap_future(prediction.outputs)
        response = prediction.response()
        response.model_spec.name, response.model_spec.version.value = request.model_spec.name, version
        return response

    async def _metadata(self, request: Any) -> Any:
        spec = _checked_spec(request)
        if not request.metadata_field:
            raise invalid_argument("GetModelMetadataRequest must specify at least one metadata_field")
        if unknown := [name for name in request.metadata_field if name != "signature_def"]:
            raise invalid_argument(f"Metadata field {unknown[0]} is not supported")
        version, servable = self._find(spec)
        return metadata_response(spec.name, version, servable.signatures)

    async def _status(self, request: Any) -> Any:
        spec = _checked_spec(request)
        versions = self._versions.models.get(spec.name, {})
        if not versions:
            raise StatusError(grpc.StatusCode.NOT_FOUND, f"Could not find any versions of model {spec.name}")
        numbers = [spec.version.value] if spec.HasField("version") else sorted(versions, reverse=True)
        if numbers[0] not in versions:
            raise StatusError(grpc.StatusCode.NOT_FOUND, f"Could not find version {numbers[0]} of model {spec.name}")
        response = SERVING_MESSAGES.GetModelStatusResponse()
        for number in numbers:
            error = versions[number].error
            status = {"error_code": _ERROR_CODE_UNKNOWN if error else 0, "error_message": error}
            response.model_version_status.add(version=number, state=versions[number].state, status=status)
        return response

    async def _health(self, request: Any) -> Any:
        if request.service.removeprefix("tensorflow.serving.") not in ("", "ModelService", "PredictionService"):
            raise StatusError(grpc.StatusCode.NOT_FOUND, "service name unknown")
        return SERVING_MESSAGES.HealthCheckResponse(status=_HEALTH_SERVING)

    def _find(self, spec: Any) -> tuple[int, Servable]:
        if spec.version_label:
            raise invalid_argument(f"Unrecognized servable version label: {spec.version_label}")
        servables = self._versions.servables(spec.name)
        number = spec.version.value if spec.HasField("version") else max(servables, default=-1)
        if number not in servables:
            asked = f"Specific({spec.name}, {number})" if spec.HasField("version") else f"Latest({spec.name})"
            raise StatusError(grpc.StatusCode.NOT_FOUND, f"Servable not found for request: {asked}")
        return number, servables[number]


def metadata_response(name: str, version: int, signatures: dict[str, Any]) -> Any:
    response = SERVING_MESSAGES.GetModelMetadataResponse(model_spec=model_spec(name, version))
    packed = response.metadata["signature_def"]
    packed.type_url = "type.googleapis.com/tensorflow.serving.SignatureDefMap"
    packed.value = SERVING_MESSAGES.SignatureDefMap(signature_def=signatures).SerializeToString()
    return response


def _checked_spec(request: Any) -> Any:
    if not request.HasField("model_spec"):
        raise invalid_argument("Missing ModelSpec")
    if not request.model_spec.name:
        raise invalid_argument("ModelSpec has no name specified.")
    return request.model_spec


class OpenInferenceServices:
    def __init__(self, versions: LoadedVersions) -> None:
        self._versions = versions

    def handlers(self) -> list[Any]:
        questions = {
            "ServerLive": self._yes,
            "ServerReady": self._yes,
            "ServerMetadata": self._server_metadata,
            "ModelReady": self._model_ready,
            "ModelMetadata": self._model_metadata,
        }
        methods = {name: method_handler(answer, OIP_MESSAGES.Question) for name, answer in questions.items()}
        methods["ModelInfer"] = method_handler(self._infer, OIP_MESSAGES.ModelInferRequest)
        return [grpc.method_handlers_generic_handler(INFERENCE_SERVICE, methods)]

    async def _yes(self, question: Any) -> Any:
        return OIP_MESSAGES.Answer(yes=True)

    async def _server_metadata(self, question: Any) -> Any:
        return OIP_MESSAGES.ServerMetadataResponse(name="quantgate", version=__version__)

    async def _model_ready(self, question: Any) -> Any:
        loaded = list(map(str, self._versions.servables(question.name)))
        return OIP_MESSAGES.Answer(yes=question.version in loaded if question.version else bool(loaded))

    async def _model_metadata(self, question: Any) -> Any:
        runtime, _ = self._find(question.name, question.version)[1].default()
        versions = [question.version] if question.version else sorted(self._versions.servables(question.name))
        response = OIP_MESSAGES.ModelMetadataResponse(
            name=question.name, versions=map(str, versions), platform="quantgate"
        )
        for described, tensors in ((response.inputs, runtime.inputs), (response.outputs, runtime.outputs)):
            for tensor in tensors:
                described.add(name=tensor.name, datatype=DATATYPES.get(tensor.dtype, "BYTES"), shape=tensor.shape)
        return response

    async def _infer(self, request: Any) -> Any:
        version, servable = self._find(request.model_name, request.model_version)
        runtime, workers = servable.default()
        inputs, wanted = _checked_inputs(request, runtime.inputs), _checked_outputs(request, runtime.outputs)
        outputs = await asyncio.wrap_future(workers.submit(inputs))
        response = OIP_MESSAGES.ModelInferResponse(
            model_name=request.model_name, model_version=str(version), id=request.id
        )
        # A client that sends typed contents may read no others, but half-precision values have no such form.
        is_raw = bool(request.raw_input_contents) or any(outputs[name].dtype.name == "float16" for name in wanted)
        write_tensors(
            {name: outputs[name] for name in wanted}, response.outputs, response.raw_output_contents if is_raw else None
        )
        return response

    def _find(self, name: str, version: str) -> tuple[int, Servable]:
        servables = self._versions.servables(name)
        number = int(version) if version.isdecimal() else -1 if version else max(servables, default=-1)
        if number not in servables:
            which = f"Version {version} of the model" if version else "The model"
            raise StatusError(grpc.StatusCode.NOT_FOUND, f'{which} "{name}" is not loaded')
        return number, servables[number]


def _checked_inputs(request: Any, required: list[Tensor]) -> Arrays:
    sent, names = [tensor.name for tensor in request.inputs], [tensor.name for tensor in required]
    if sorted(sent) != sorted(names):
        raise invalid_argument(f"The request has the inputs {quoted(sent)}, but the model takes {quoted(names)}")
    try:
        inputs = read_tensors(request.inputs, request.raw_input_contents)
    except ValueError as error:
        raise invalid_argument(f"The request cannot be read: {error}") from None
    for tensor in required:
        array = inputs[tensor.name]
        # The rows are left to the workers, which pad a short batch, and to a .tflite, which takes more than it states.
        if array.dtype.name != tensor.dtype or not shapes_fit(tensor.sample_shape, array.shape[1:]):
            found = f"{array.dtype.name} {format_shape(array.shape)}"
            raise invalid_argument(f"The model takes {tensor} as {tensor.dtype}, but the request has {found}")
    return inputs


def _checked_outputs(request: Any, outputs: list[Tensor]) -> list[str]:
    known = [tensor.name for tensor in outputs if tensor.dtype in DATATYPES]
    wanted = [output.name for output in request.outputs] or known
    if unknown := [name for name in wanted if name not in known]:
        raise invalid_argument(f"The request asks for {quoted(unknown)}, but the model gives {quoted(known)}")
    return wanted
