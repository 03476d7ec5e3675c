"""A load client's gRPC channels, which send prebuilt bytes and add as little as they can to what they measure."""

import json
import time
from typing import Any

import grpc

from airflow_plugin.core.documents.endpoint import Credentials
from airflow_plugin.core.serving.client import CHANNEL_OPTIONS, call_metadata, open_channel, tls_credentials

MAX_CONNECTIONS = 256
CONNECT_TIMEOUT_SECONDS = 5
_MAX_TIMEOUT_SECONDS = 1e8
"""Three years. A deadline centuries away overflows gRPC's clock, and counts as passed."""
_OPTIONS = [
    *CHANNEL_OPTIONS,
    # Despite its name, this is how long one try to connect may take.
    ("grpc.min_reconnect_backoff_ms", 1000 * CONNECT_TIMEOUT_SECONDS),
    # Requests beyond a server's limit on streams go on further connections. Queued, they would lower the load.
    ("grpc.service_config", json.dumps({"connectionScaling": {"maxConnectionsPerSubchannel": MAX_CONNECTIONS}})),
    ("grpc.max_connections_per_subchannel_cap", MAX_CONNECTIONS),
    # A retry policy from DNS would hide failures. With none, gRPC sends again only what the server never read.
    ("grpc.service_config_disable_resolution", 1),
]
_REFUSED_STREAM = "RST_STREAM with error code 7"
"""How gRPC words HTTP/2's REFUSED_STREAM, by which a server says that it has not read the request."""
_STILL_CONNECTING = (grpc.ChannelConnectivity.IDLE, grpc.ChannelConnectivity.CONNECTING)


def _was_never_read(error: grpc.RpcError) -> bool:
    """gRPC itself sends a refused request again only once, and a server near its limit can refuse it twice."""
    return _REFUSED_STREAM in (error.details() or "")


class BlockingChannel:
    """For one client on a thread. A blocking call costs less CPU than one through an event loop."""

    def __init__(self, target: str, method: str, credentials: Credentials) -> None:
        self._channel = open_channel(target, credentials, _OPTIONS)
        # Generated stubs pass this flag too. It spares each call the lookup of its method.
        self._call: Any = self._channel.unary_unary(method, _registered_method=True)  # type: ignore[call-arg]
        self._metadata = call_metadata(credentials)

    def connects_within(self, seconds: float) -> bool:
        ready = grpc.channel_ready_future(self._channel)
        try:
            ready.result(seconds)
        except grpc.FutureTimeoutError:
            ready.cancel()
            return False
        return True

    def send(self, request: bytes, timeout_seconds: float) -> bytes:
        """Return the reply, or raise grpc.RpcError. A request that the server has read is never sent again."""
        timeout_seconds = min(timeout_seconds, _MAX_TIMEOUT_SECONDS)
        deadline = time.monotonic() + timeout_seconds
        while True:
            try:
                reply: bytes = self._call(request, timeout=timeout_seconds, metadata=self._metadata)
                return reply
            except grpc.RpcError as error:
                if not _was_never_read(error):
                    raise
            timeout_seconds = deadline - time.monotonic()


class AsynchronousChannel:
    """For many requests in flight at once. It belongs to the event loop in which it is made."""

    def __init__(self, target: str, method: str, credentials: Credentials) -> None:
        if credentials.tls:
            self._channel = grpc.aio.secure_channel(target, tls_credentials(credentials), _OPTIONS)
        else:
            self._channel = grpc.aio.insecure_channel(target, _OPTIONS)
        self._call: Any = self._channel.unary_unary(method)
        self._metadata = call_metadata(credentials)

    @property
    def is_connected(self) -> bool:
        return self._channel.get_state() is grpc.ChannelConnectivity.READY

    async def connect(self) -> None:
        """Make one try to connect, so that a measurement does not start with that wait. Requests report a failure."""
        while (state := self._channel.get_state(try_to_connect=True)) in _STILL_CONNECTING:
            await self._channel.wait_for_state_change(state)

    async def send(self, request: bytes, timeout_seconds: float) -> bytes:
        """Return the reply, or raise grpc.RpcError. A request that the server has read is never sent again."""
        timeout_seconds = min(timeout_seconds, _MAX_TIMEOUT_SECONDS)
        deadline = time.monotonic() + timeout_seconds
        while True:
            try:
                reply: bytes = await self._call(request, timeout=timeout_seconds, metadata=self._metadata)
                return reply
            except grpc.RpcError as error:
                if not _was_never_read(error):
                    raise
            timeout_seconds = deadline - time.monotonic()
