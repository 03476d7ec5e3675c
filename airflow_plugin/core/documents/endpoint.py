"""How to reach a served model."""

from typing import Literal

from pydantic import Field

from airflow_plugin.core.base.values import Json, Value
from airflow_plugin.core.documents.base import Summary
from airflow_plugin.core.documents.tensor import Tensor

DEFAULT_PROTOCOL = "tensorflow_serving"


class Endpoint(Summary):
    """One version of a served model, as `serve` returns it. It holds no secret, so it can travel in XCom."""

    target: str
    name: str
    version: int | None = None
    server: Literal["embedded", "tensorflow_serving", "standing"] = "standing"
    """A standing server is one that Quantgate did not start."""
    protocol: str = DEFAULT_PROTOCOL
    conn_id: str | None = None
    host: str | None = None
    """Set for a server that only its own machine can reach."""
    folder: str | None = None
    """The folder with the lease and the log of a server that Quantgate started."""
    pid: int | None = None
    staged: bool = False
    """Whether this version was put into a standing server's repository for this run."""
    model_digest: str | None = None
    simulated_int8: bool = False
    max_batch_size: int | None = None
    fixed_batch: int | None = None
    """Set where the server takes no other number of rows."""
    inputs: list[Tensor] = []
    outputs: list[Tensor] = []
    """What the model's file says of its tensors. The protocol has no place for scales and zero points."""

    def to_json(self) -> Json:
        return self.model_dump(mode="json", exclude_none=True)


class Credentials(Value):
    """The content of a server's Airflow connection. It travels to a stage over a pipe, and is never stored."""

    target: str | None = None
    protocol: str = DEFAULT_PROTOCOL
    tls: bool = False
    ca_certificate: str | None = None
    token: str | None = Field(default=None, repr=False)
    repository: str | None = None
    """The folder that a standing server watches for new versions."""
