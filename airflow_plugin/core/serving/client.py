"""A gRPC connection to a server, with its failures worded for the user."""

import contextlib
import re
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import grpc

from airflow_plugin.core.backends.runtime import ModelError
from airflow_plugin.core.base.errors import InputError, QuantgateError
from airflow_plugin.core.base.wording import option
from airflow_plugin.core.documents.endpoint import Credentials, Endpoint
from airflow_plugin.core.serving.protocols.table import PROTOCOLS, protocol_named
from airflow_plugin.core.serving.protocols.wire_protocol import Readiness

LARGE_MESSAGES = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]
CHANNEL_OPTIONS = [
    *LARGE_MESSAGES,
    ("grpc.enable_http_proxy", 0),  # A proxy in between would be measured too.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
    ("grpc.use_local_subchannel_pool", 1),  # Otherwise channels to one server share a connection.
]
_TEMPORARY = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.RESOURCE_EXHAUSTED)
_MISSING_MODEL = re.compile(r"ModelNotFound|Model .* (not found|does not exist)")
_DENIED = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)


def tls_credentials(credentials: Credentials) -> grpc.ChannelCredentials:
    """Trust the connection's own certificate authority if it has one, and otherwise the usual ones."""
    return grpc.ssl_channel_credentials(credentials.ca_certificate.encode() if credentials.ca_certificate else None)


def open_channel(target: str, credentials: Credentials, options: list[Any]) -> grpc.Channel:
    if credentials.tls:
        return grpc.secure_channel(target, tls_credentials(credentials), options)
    return grpc.insecure_channel(target, options)


def call_metadata(credentials: Credentials) -> tuple[tuple[str, str], ...] | None:
    return (("authorization", f"Bearer {credentials.token}"),) if credentials.token else None


def status_of(error: Any) -> grpc.StatusCode:
    """MLServer and KServe answer UNKNOWN for a model that they lack, and name the cause only in words."""
    status: grpc.StatusCode = error.code()
    is_missing = status is grpc.StatusCode.UNKNOWN and _MISSING_MODEL.search(error.details() or "")
    return grpc.StatusCode.NOT_FOUND if is_missing else status


def describe_failure(error: grpc.RpcError) -> str:
    return f"{status_of(error).name}: {error.details()}"


def _answers_in_plain_http(error: grpc.RpcError) -> bool:
    return "http1.x server" in (error.details() or "")


class Client(contextlib.AbstractContextManager["Client"]):
    def __init__(self, endpoint: Endpoint, credentials: Credentials) -> None:
        self.endpoint = endpoint
        self.protocol = protocol_named(endpoint.protocol)
        self._metadata = call_metadata(credentials)
        self._channel = open_channel(endpoint.target, credentials, [*CHANNEL_OPTIONS, ("grpc.enable_retries", 0)])

    def __exit__(self, *_: object) -> None:
        self._channel.close()

    def send(self, method: str, request: bytes, timeout_seconds: float = 60) -> bytes:
        call: Any = self._channel.unary_unary(method)
        return bytes(call(request, timeout=timeout_seconds, metadata=self._metadata))

    def ask_readiness(self) -> Readiness:
        return self.protocol.ask_readiness(
            partial(self.send, timeout_seconds=10), self.endpoint.name, self.endpoint.version
        )

    def explain(self, error: grpc.RpcError) -> QuantgateError:
        target = self.endpoint.target
        if error.code() is grpc.StatusCode.UNIMPLEMENTED:
            others = " or ".join(option("protocol", other.name) for other in PROTOCOLS if other is not self.protocol)
            return InputError(f"the server at {target} does not speak {self.protocol.title}; try {others}")
        if _answers_in_plain_http(error):
            return InputError(f"{target} answers in plain HTTP; give the server's gRPC port, such as Triton's 8001")
        if error.code() in _TEMPORARY:
            hangs_up = re.search(r"failed to connect.*(Socket closed|reset by peer)", error.details() or "")
            hint = ". It hangs up at once, as an HTTP port does, or one that needs TLS" if hangs_up else ""
            return QuantgateError(f"cannot reach the server at {target}: {describe_failure(error)}{hint}")
        if error.code() in _DENIED:
            return InputError(f"the server at {target} answered {error.code().name}; check the connection's token")
        return ModelError(f"the server at {target} answered {describe_failure(error)}")

    def wait_until_ready(self, timeout_seconds: float, raise_if_server_died: Callable[[], None]) -> None:
        """Wait for the endpoint's very version. `raise_if_server_died` raises if waiting has become pointless."""
        subject = f'version {self.endpoint.version} of "{self.endpoint.name}"'
        deadline, last_answer = time.monotonic() + timeout_seconds, "no answer"
        while time.monotonic() < deadline:
            raise_if_server_died()
            try:
                readiness = self.ask_readiness()
            except grpc.RpcError as error:
                if status_of(error) not in (*_TEMPORARY, grpc.StatusCode.NOT_FOUND) or _answers_in_plain_http(error):
                    raise self.explain(error) from None
                last_answer = describe_failure(error)
            else:
                if readiness.is_ready:
                    return
                if readiness.failure:
                    raise InputError(f"the server cannot load {subject}: {readiness.failure}")
                last_answer = "it is still loading"
            time.sleep(0.05)
        raise QuantgateError(f"{subject} is not available after {timeout_seconds:g} s ({last_answer})")
