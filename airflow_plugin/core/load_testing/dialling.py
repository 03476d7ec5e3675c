"""Opening a socket to a gRPC target."""

import os
import re
import socket
import ssl
from functools import cached_property

from airflow_plugin.core.documents.base import Value
from airflow_plugin.core.execution.job import Credentials
from airflow_plugin.core.wording.errors import InputError

_HOST = re.compile(
    r"(?:dns:(?:///)?|ipv[46]:)?(?P<authority>(?:\[(?P<v6>[^]]+)\]|(?P<host>[\w.-]+))(?::(?P<port>\d+))?)"
)


class Address(Value):
    authority: str
    place: str | tuple[str, int]
    """A socket's path, or a host and port."""
    credentials: Credentials

    @classmethod
    def parse(cls, target: str, credentials: Credentials) -> "Address":
        if target.startswith("unix:"):
            path = target.removeprefix("unix:").removeprefix("//")
            return cls(authority="localhost", place=path, credentials=credentials)
        if not (match := _HOST.fullmatch(target)):
            raise InputError(f'target is "{target}", but it should be HOST:PORT or unix:PATH')
        place = match["v6"] or match["host"], int(match["port"] or 443)
        return cls(authority=match["authority"], place=place, credentials=credentials)

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        own = self.credentials.ca_certificate
        roots = None if own else os.environ.get("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH")
        context = ssl.create_default_context(cafile=roots, cadata=own)
        context.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN  # No stricter than the gRPC library's own check.
        context.set_alpn_protocols(["h2"])
        return context

    def dial(self, timeout_seconds: float) -> socket.socket:
        """A blocking socket. Raises OSError."""
        if isinstance(self.place, str):
            opened, host = socket.socket(socket.AF_UNIX), self.authority
        else:
            opened, host = socket.create_connection(self.place, timeout_seconds), self.place[0]
        try:
            opened.settimeout(timeout_seconds)
            if isinstance(self.place, str):
                opened.connect(self.place)
            else:
                opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return self._tls.wrap_socket(opened, server_hostname=host) if self.credentials.tls else opened
        except OSError:
            opened.close()
            raise
