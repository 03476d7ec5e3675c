"""The interface of a wire protocol, as a client needs it."""

import abc
from collections.abc import Callable
from dataclasses import dataclass

from airflow_plugin.core.data.blocks import Arrays
from airflow_plugin.core.documents.tensor import Tensor

SendCall = Callable[[str, bytes], bytes]
"""Sends one request to a gRPC method, such as "/package.Service/Method", and returns the reply or raises RpcError."""


@dataclass(frozen=True)
class ServedModel:
    """What a server says of one version of a model."""

    name: str
    version: int | None
    """None where the server does not number its versions."""
    inputs: list[Tensor]
    outputs: list[Tensor]
    """Their shapes have the batch axis, and their names are those that requests and replies use. They may be empty."""
    signature: str = ""


@dataclass(frozen=True)
class Readiness:
    is_ready: bool
    failure: str | None = None
    """Why the version will never be ready. Without it, one that is not ready is still loading."""


class WireProtocol(abc.ABC):
    name: str
    title = "this protocol"
    """Its name within a sentence."""
    predict_method: str
    """The gRPC method that takes the bytes of `build_request`."""

    @abc.abstractmethod
    def ask_readiness(self, send: SendCall, name: str, version: int | None) -> Readiness: ...

    @abc.abstractmethod
    def describe_model(self, send: SendCall, name: str, version: int | None) -> ServedModel:
        """Ask the server about this version, or with None about its latest."""

    @abc.abstractmethod
    def build_request(self, model: ServedModel, inputs: Arrays) -> bytes: ...

    @abc.abstractmethod
    def read_reply(self, content: bytes) -> Arrays:
        """Return the outputs by name. Raises ValueError for bytes that are no such reply."""
