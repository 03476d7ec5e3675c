"""How to reach a served model, or a device."""

import re
from typing import Literal
from urllib.parse import unquote, urlsplit

from pydantic import Field

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.values import Json, Value
from airflow_plugin.core.documents.base import Summary
from airflow_plugin.core.documents.tensor import Tensor

DEFAULT_PROTOCOL = "tensorflow_serving"
SSH_URL = "ssh://[USER@]HOST[:PORT][/PYTHON]"
_HOST = re.compile(r"[\w:][\w.:%-]*")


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


class SshLogin(Value):
    host: str
    port: int | None = None
    user: str | None = None
    python: str = "python3"
    password: str | None = Field(default=None, repr=False)
    private_key: str | None = Field(default=None, repr=False)
    passphrase: str | None = Field(default=None, repr=False)
    key_file: str | None = None
    host_key: str | None = None

    @classmethod
    def from_url(cls, url: str) -> "SshLogin":
        """The errors do not repeat the URL, which may hold a password."""
        if not url.startswith("ssh://"):
            raise InputError(f"target must be tflite-micro or {SSH_URL}, or in a DAG the id of an SSH connection")
        try:
            parts = urlsplit(url)
            host, port = parts.hostname, parts.port
        except ValueError:
            host = None
        if not host or parts.password is not None or parts.query or parts.fragment or not _HOST.fullmatch(host):
            raise InputError(f"target must be written as {SSH_URL}, with no password; use a key, or a connection")
        user, python = unquote(parts.username or ""), unquote(parts.path).removeprefix("/~/")
        return cls(host=host, port=port, user=user or None, **{"python": python} if python.strip("/") else {})


class Credentials(Value):
    """The content of a server's or a device's Airflow connection. It reaches a stage by a pipe, and is not stored."""

    target: str | None = None
    protocol: str = DEFAULT_PROTOCOL
    tls: bool = False
    ca_certificate: str | None = None
    token: str | None = Field(default=None, repr=False)
    repository: str | None = None
    """The folder that a standing server watches for new versions."""
    ssh: SshLogin | None = None
