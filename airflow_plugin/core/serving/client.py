"""Reaching a served model: waiting for it, and using it as a runtime."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import grpc

from airflow_plugin.core.data.blocks import Arrays
from airflow_plugin.core.data.protobuf import tensor_proto
from airflow_plugin.core.data.protobuf.builder import message
from airflow_plugin.core.data.synthetic import SyntheticSource, samples_of
from airflow_plugin.core.documents.tensor import Tensor, pair_tensors
from airflow_plugin.core.execution.job import Credentials
from airflow_plugin.core.runtimes.runtime import ModelError, Runtime, choose_signature
from airflow_plugin.core.serving import lease, protocol
from airflow_plugin.core.specs.serving import Endpoint
from airflow_plugin.core.wording.errors import InputError, QuantgateError

_PASSING = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.RESOURCE_EXHAUSTED)
_DENIED = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)


def open_channel(target: str, credentials: Credentials) -> grpc.Channel:
    options = [
        *protocol.LARGE_MESSAGES,
        ("grpc.enable_http_proxy", 0),  # A proxy in between would be measured too.
        ("grpc.enable_retries", 0),
        ("grpc.initial_reconnect_backoff_ms", 50),
        ("grpc.max_reconnect_backoff_ms", 500),
        ("grpc.use_local_subchannel_pool", 1),
    ]
    if not credentials.tls:
        return grpc.insecure_channel(target, options)
    authority = credentials.ca_certificate.encode() if credentials.ca_certificate else None
    return grpc.secure_channel(target, grpc.ssl_channel_credentials(authority), options)


def call_metadata(credentials: Credentials) -> tuple[tuple[str, str], ...] | None:
    return (("authorization", f"Bearer {credentials.token}"),) if credentials.token else None


def describe_failure(error: grpc.RpcError) -> str:
    return f"{error.code().name}: {error.details()}"


class Client(contextlib.AbstractContextManager["Client"]):
    def __init__(self, target: str, credentials: Credentials) -> None:
        self.target = target
        self._channel = open_channel(target, credentials)
        self._metadata = call_metadata(credentials)

    def __exit__(self, *_: object) -> None:
        self._channel.close()

    def call(self, method: str, request: Any, timeout_seconds: float = 60) -> bytes:
        send: Any = self._channel.unary_unary(method)
        return bytes(send(request.SerializeToString(), timeout=timeout_seconds, metadata=self._metadata))

    def statuses(self, name: str, version: int | None) -> list[Any]:
        reply = self.call(protocol.GET_STATUS, protocol.addressed("GetModelStatusRequest", name, version), 10)
        return list(message("GetModelStatusResponse").FromString(reply).model_version_status)

    def explain(self, error: grpc.RpcError) -> QuantgateError:
        text = describe_failure(error)
        if error.code() in _PASSING:
            return QuantgateError(f"cannot reach the server at {self.target}: {text}")
        if error.code() in _DENIED:
            return InputError(f"the server at {self.target} answered {error.code().name}; check the connection's token")
        return ModelError(f"the server at {self.target} answered {text}")

    def wait_until_available(
        self, name: str, version: int, timeout_seconds: float, check: Callable[[], None] = lambda: None
    ) -> None:
        """`check` raises if waiting has become pointless."""
        deadline, last = time.monotonic() + timeout_seconds, "no answer"
        while time.monotonic() < deadline:
            check()
            try:
                status = self.statuses(name, version)[0]
            except grpc.RpcError as error:
                if error.code() not in (*_PASSING, grpc.StatusCode.NOT_FOUND):
                    raise self.explain(error) from None
                last = describe_failure(error)
            else:
                if status.state == protocol.AVAILABLE:
                    return
                if status.state == protocol.END:
                    reason = status.status.error_message or "it was unloaded"
                    raise InputError(f'the server cannot load version {version} of "{name}": {reason}')
                last = "it is still loading"
            time.sleep(0.05)
        raise QuantgateError(f'version {version} of "{name}" is not available after {timeout_seconds:g} s ({last})')


class ServedRuntime(Runtime):
    """One version of a served model: the endpoint's, or the latest when this is made."""

    def __init__(self, client: Client, endpoint: Endpoint) -> None:
        self._client, self._endpoint = client, endpoint
        request = protocol.addressed("GetModelMetadataRequest", endpoint.name, endpoint.version)
        request.metadata_field.append("signature_def")
        reply = message("GetModelMetadataResponse").FromString(self._call(protocol.GET_METADATA, request))
        self.version: int = reply.model_spec.version.value
        signatures = message("SignatureDefMap").FromString(reply.metadata["signature_def"].value).signature_def
        self._signature = choose_signature(None, sorted(name for name in signatures if not name.startswith("__")))
        self.inputs = with_scales(tensor_proto.described(signatures[self._signature].inputs), endpoint.inputs)
        self.outputs = with_scales(tensor_proto.described(signatures[self._signature].outputs), endpoint.outputs)

    def _call(self, method: str, request: Any) -> bytes:
        try:
            return self._client.call(method, request)
        except grpc.RpcError as error:
            if self._endpoint.folder and (crash := lease.crash(Path(self._endpoint.folder))):
                raise QuantgateError(crash) from None
            raise self._client.explain(error) from None

    @property
    def fixed_batch(self) -> int:
        return self._endpoint.fixed_batch or super().fixed_batch

    def request(self, inputs: Arrays) -> Any:
        return protocol.predict_request(self._endpoint.name, self.version, inputs, self._signature)

    def run(self, inputs: Arrays) -> Arrays:
        return protocol.read_answer(self._call(protocol.PREDICT, self.request(inputs)))

    def prove(self) -> bool:
        """Get one real answer. False if no input can be made up."""
        try:
            tensors = samples_of(self.inputs)
        except InputError:
            return False
        arrays = SyntheticSource(tensors, 1, value_range=(0, 1)).head(1)[0].arrays
        self.run(
            {
                t.name: arrays[t.name].repeat(self.fixed_batch, 0) if t.shape else arrays[t.name][0, ...]
                for t in self.inputs
            }
        )
        return True


def with_scales(served: list[Tensor], known: list[Tensor]) -> list[Tensor]:
    """The served tensors, with what the model's own file says of them."""
    pairs = pair_tensors(served, known, lambda *_: False)
    result = []
    for tensor in served:
        if (own := pairs.get(tensor.name)) and own.dtype == tensor.dtype:
            update = {"scale": own.scale, "zero_point": own.zero_point, "signature_key": own.name}
            tensor = tensor.model_copy(update=update)
        result.append(tensor)
    return result


@contextlib.contextmanager
def connect(endpoint: Endpoint, credentials: Credentials) -> Iterator[ServedRuntime]:
    """The endpoint as a runtime. A server of ours has its lease renewed meanwhile."""
    lease.check_host(endpoint)
    renewal = lease.renewing(Path(endpoint.folder)) if endpoint.folder else contextlib.nullcontext()
    with renewal, Client(endpoint.target, credentials) as client:
        yield ServedRuntime(client, endpoint)
