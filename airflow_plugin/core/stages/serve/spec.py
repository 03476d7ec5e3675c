"""The arguments of `serve`."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from airflow_plugin.core.options.models import KernelSpec
from airflow_plugin.core.options.spec import NAME_PATTERN, OptionalInput, Role


class ServerOptions(KernelSpec):
    """How to start a server, which both `serve` and `load-test` can do."""

    LIBRARIES = ("numpy", "grpcio", "ai-edge-litert", "tensorflow", "torch")

    signature: str | None = Field(
        None, description="Among several signatures, the one that the embedded server serves as serving_default."
    )
    server: Literal["auto", "embedded", "tensorflow_serving"] = Field(
        "auto", description="auto takes tensorflow_model_server if it is found, otherwise the embedded server."
    )
    server_binary: Annotated[str | None, Role.AUTHOR] = Field(
        None, description="Path of tensorflow_model_server, or of a folder that holds it."
    )
    server_workers: int | None = Field(
        None, ge=1, le=256, description="Copies of the model that run at once. Default: the usable cores."
    )
    protocol: Literal["tensorflow_serving", "oip"] | None = Field(
        None,
        description="oip is the Open Inference Protocol of Triton, KServe and MLServer. "
        "Default: the connection's, or tensorflow_serving.",
    )
    max_batch_size: PositiveInt | None = Field(
        None, description="Batch requests on the server, up to this many rows. Default: a fixed model batch."
    )
    batch_timeout_ms: float = Field(1.0, ge=0, description="How long a batch waits to fill.")
    max_queue: PositiveInt = Field(256, description="Requests that may wait; more are refused.")
    startup_timeout_seconds: PositiveFloat = Field(180.0, description="How long the server may take to answer.")

    def is_reusable(self) -> bool:
        return False


class ServeSpec(ServerOptions):
    """Start a server for a model, and wait until it answers."""

    COMMAND = "serve"

    model: OptionalInput = Field(None, description="A .tflite, .onnx, SavedModel or .pt2.")
    repository: Annotated[str | None, Role.AUTHOR] = Field(
        None, description="Or a folder of NAME/VERSION folders, which the embedded server watches."
    )
    loaded_versions: PositiveInt = Field(4, description="How many of each name's highest versions it keeps loaded.")
    name: str = Field("model", pattern=NAME_PATTERN, description="Name under which the model is served.")
    port: int | None = Field(None, ge=0, le=65535, description="TCP port; 0 picks one. Default: a private socket.")
    bind: Annotated[str | None, Role.AUTHOR] = Field(
        None, description="Address to listen on with a port. Default: 127.0.0.1."
    )
    lease_seconds: PositiveFloat = Field(900.0, description="The server exits once unused for this long.")
    conn_id: Annotated[str | None, Role.AUTHOR] = Field(
        None, description="Stage the model on this connection's standing server instead."
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.model is None) == (self.repository is None):
            raise ValueError("give either model or repository")
        if self.repository and (self.conn_id or self.server == "tensorflow_serving"):
            raise ValueError("repository is for the embedded server")
        if self.signature and self.conn_id:
            raise ValueError("signature is for the embedded server; for a standing one, export that signature alone")
        if self.bind and self.port is None:
            raise ValueError("bind needs port")
        return self
