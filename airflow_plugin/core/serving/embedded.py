"""The embedded server: TensorFlow Serving's gRPC services over any of our runtimes.

One event loop reads and answers all requests, which costs less CPU than a thread for each. Models run beside it.
"""

import asyncio
import os
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import grpc
import uvloop
from google.protobuf.message import DecodeError

from airflow_plugin.core.data.protobuf.builder import message
from airflow_plugin.core.documents.base import Value
from airflow_plugin.core.runtimes.runtime import Options
from airflow_plugin.core.serving import protocol
from airflow_plugin.core.serving.catalogue import Catalogue, model_spec
from airflow_plugin.core.serving.protocol import StatusError, invalid
from airflow_plugin.core.serving.servable import Capacity
from airflow_plugin.core.specs.models import Kernels

PORT_FILE = "port"
_UNKNOWN, _SERVING = 2, 1


class EmbeddedConfig(Value):
    address: str
    repository: Path
    watch: bool
    """Without it, a model that fails to load ends the server."""
    loaded_versions: int
    kernels: Kernels
    threads: int
    capacity: Capacity


class Services:
    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue

    def handlers(self) -> list[Any]:
        services = {
            protocol.PREDICTION_SERVICE: {
                "Predict": _method(self._predict, "PredictRequest"),
                "GetModelMetadata": _method(self._metadata, "GetModelMetadataRequest"),
            },
            protocol.MODEL_SERVICE: {"GetModelStatus": _method(self._status, "GetModelStatusRequest")},
            "grpc.health.v1.Health": {"Check": _method(self._health, "HealthCheckRequest")},
        }
        return [grpc.method_handlers_generic_handler(name, methods) for name, methods in services.items()]

    async def _predict(self, request: Any) -> Any:
        version, servable = self._catalogue.find(request)
        prediction = servable.predict(request)
        await asyncio.wrap_future(prediction.outputs)
        response = prediction.response()
        response.model_spec.name, response.model_spec.version.value = request.model_spec.name, version
        return response

    async def _metadata(self, request: Any) -> Any:
        model_spec(request)
        if not request.metadata_field:
            raise invalid("GetModelMetadataRequest must specify at least one metadata_field")
        if unknown := [field for field in request.metadata_field if field != "signature_def"]:
            raise invalid(f"Metadata field {unknown[0]} is not supported")
        version, servable = self._catalogue.find(request)
        response = protocol.addressed("GetModelMetadataResponse", request.model_spec.name, version)
        packed = response.metadata["signature_def"]
        packed.type_url = "type.googleapis.com/tensorflow.serving.SignatureDefMap"
        packed.value = message("SignatureDefMap")(signature_def=servable.signatures).SerializeToString()
        return response

    async def _status(self, request: Any) -> Any:
        spec = model_spec(request)
        versions = self._catalogue.models.get(spec.name, {})
        if not versions:
            raise StatusError(grpc.StatusCode.NOT_FOUND, f"Could not find any versions of model {spec.name}")
        numbers = [spec.version.value] if spec.HasField("version") else sorted(versions, reverse=True)
        if numbers[0] not in versions:
            raise StatusError(grpc.StatusCode.NOT_FOUND, f"Could not find version {numbers[0]} of model {spec.name}")
        response = message("GetModelStatusResponse")()
        for number in numbers:
            status = response.model_version_status.add(version=number, state=versions[number].state).status
            status.error_code, status.error_message = (_UNKNOWN * bool(versions[number].error), versions[number].error)
        return response

    async def _health(self, request: Any) -> Any:
        if request.service.removeprefix("tensorflow.serving.") not in ("", "ModelService", "PredictionService"):
            raise StatusError(grpc.StatusCode.NOT_FOUND, "service name unknown")
        return message("HealthCheckResponse")(status=_SERVING)


def _method(answer: Callable[[Any], Awaitable[Any]], request_type: str) -> Any:
    parse = message(request_type).FromString

    async def handle(content: bytes, context: grpc.aio.ServicerContext[bytes, bytes]) -> bytes:
        try:
            return bytes((await answer(parse(content))).SerializeToString())
        except StatusError as error:
            await context.abort(error.code, str(error))
        except DecodeError:
            await context.abort(grpc.StatusCode.INTERNAL, "Error parsing the request")

    return grpc.unary_unary_rpc_method_handler(handle)


def main(path: Path) -> None:
    uvloop.run(_serve(path))


async def _serve(path: Path) -> None:
    config = EmbeddedConfig.model_validate_json(path.read_bytes())
    capacity = config.capacity
    catalogue = Catalogue(
        config.repository, Options(threads=config.threads, kernels=config.kernels), capacity, config.loaded_versions
    )
    # gRPC shares ports by default, and an older server would then answer some of our requests.
    options = [*protocol.LARGE_MESSAGES, ("grpc.so_reuseport", 0)]
    server = grpc.aio.server(handlers=Services(catalogue).handlers(), options=options)
    try:
        port = server.add_insecure_port(config.address)
    except RuntimeError:
        sys.exit(f"cannot listen on {config.address}: the address is in use, or is not this machine's")
    await asyncio.to_thread(catalogue.refresh)
    if not config.watch and any(v.error for versions in catalogue.models.values() for v in versions.values()):
        sys.exit(2)
    sys.setswitchinterval(0.0005)
    await server.start()
    path.with_name(".port").write_text(str(port))
    os.replace(path.with_name(".port"), path.with_name(PORT_FILE))
    while config.watch:
        await asyncio.sleep(1)
        try:
            await asyncio.to_thread(catalogue.refresh)
        except OSError as error:  # What is loaded stays in service.
            print(f"cannot read {config.repository}: {error}", file=sys.stderr)
    await server.wait_for_termination()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
