"""Airflow's connections: the type of a standing model server, and reading that of a device."""

from pathlib import Path
from typing import Any

from airflow.sdk import BaseHook

from airflow_plugin.airflow_names import AirflowNotFoundException
from airflow_plugin.core.base.errors import InputError, QuantgateError
from airflow_plugin.core.base.tools import require_modules
from airflow_plugin.core.documents.endpoint import DEFAULT_PROTOCOL, Credentials, Endpoint, SshLogin

__all__ = ["TensorFlowServingHook"]

_USUAL_PORTS = {DEFAULT_PROTOCOL: 8500, "oip": 8001}


def find_connection(conn_id: str) -> Any:
    try:
        return BaseHook.get_connection(conn_id)
    except AirflowNotFoundException:  # Airflow raises the same if its secrets backend is away, so a retry may help.
        raise QuantgateError(f'there is no connection "{conn_id}", or it could not be looked up') from None


class TensorFlowServingHook(BaseHook):
    """Host and port of the gRPC service, a bearer token as the password, and four extras.

    They are `protocol`, `tls`, `ca_certificate` (PEM text or a file) and `repository`, which the server watches.
    """

    conn_name_attr = "conn_id"
    default_conn_name = "tensorflow_serving_default"
    conn_type = "tensorflow_serving"
    hook_name = "TensorFlow Serving"

    def __init__(self, conn_id: str = default_conn_name) -> None:
        super().__init__()
        self.conn_id = conn_id

    def _credentials(self) -> Credentials:
        connection = find_connection(self.conn_id)
        extra = connection.extra_dejson
        if not connection.host:
            raise InputError(f'the connection "{self.conn_id}" has no host')
        authority = self._read_certificate(extra.get("ca_certificate"))
        host = connection.host
        if host.count(":") > 1 and "[" not in host:  # An IPv6 address needs brackets before a port.
            host = f"[{host}]"
        protocol = extra.get("protocol") or DEFAULT_PROTOCOL
        if protocol not in _USUAL_PORTS:
            raise InputError(
                f'the connection "{self.conn_id}" has the protocol "{protocol}"; use {" or ".join(_USUAL_PORTS)}'
            )
        return Credentials(
            protocol=protocol,
            target=host if host.startswith("unix:") else f"{host}:{connection.port or _USUAL_PORTS[protocol]}",
            tls=str(extra.get("tls")).lower() in ("true", "1", "yes") or authority is not None,
            ca_certificate=authority,
            token=connection.password or None,
            repository=extra.get("repository") or None,
        )

    def _read_certificate(self, text_or_path: str | None) -> str | None:
        if not text_or_path or "-----BEGIN" in text_or_path:
            return text_or_path or None
        try:
            return Path(text_or_path).read_text()
        except OSError as error:
            raise InputError(f'cannot read the ca_certificate of "{self.conn_id}": {error.strerror}') from None

    def test_connection(self) -> tuple[bool, str]:
        """Any answer from the model service proves the address, the certificate and the token."""
        try:
            require_modules("grpc", "numpy")
            credentials = self._credentials()
        except QuantgateError as error:
            return False, str(error)
        import grpc

        from airflow_plugin.core.serving.client import Client, status_of

        no_such_model = Endpoint(
            target=str(credentials.target), name="quantgate-connection-test", protocol=credentials.protocol
        )
        with Client(no_such_model, credentials) as client:
            try:
                client.ask_readiness()
            except grpc.RpcError as error:
                if status_of(error) != grpc.StatusCode.NOT_FOUND:
                    return False, str(client.explain(error))
        return True, f"The server at {credentials.target} answers in {client.protocol.title}"


def ssh_login(conn_id: str) -> SshLogin:
    """Read a connection with the fields of Airflow's SSH provider. Its `no_host_key_check` is never followed."""
    connection = find_connection(conn_id)
    extra = connection.extra_dejson
    if not connection.host:
        raise InputError(f'the connection "{conn_id}" has no host')
    host_key = extra.get("host_key")
    fields = {
        "host": connection.host,
        "port": connection.port,
        "user": connection.login,
        "password": connection.password,
        "passphrase": extra.get("private_key_passphrase") or connection.password,
        # The provider takes a key that does not name its type for one of RSA.
        "host_key": f"ssh-rsa {host_key}" if host_key and " " not in host_key.strip() else host_key,
        **{name: extra.get(name) for name in ("private_key", "key_file", "python")},
    }
    try:
        return SshLogin.model_validate({name: value for name, value in fields.items() if value})
    except ValueError:  # Its message would repeat the values.
        raise InputError(f'the extras of the connection "{conn_id}" must be text') from None
