"""One unary gRPC call, and how HTTP/2 carries its headers, message and status."""

import functools
import math
import zlib
from dataclasses import dataclass, field
from urllib.parse import unquote

import grpc
import hpack

from airflow_plugin.core.load_testing.dialling import Address
from airflow_plugin.core.serving.client import call_metadata

Code = grpc.StatusCode
_CODES = {str(code.value[0]): code for code in Code}
# gRPC's rules for a proxy that answers in plain HTTP, and for a stream that is reset.
_HTTP_CODES = {"400": Code.INTERNAL, "401": Code.UNAUTHENTICATED, "403": Code.PERMISSION_DENIED}
_HTTP_CODES |= {"404": Code.UNIMPLEMENTED} | dict.fromkeys(("429", "502", "503", "504"), Code.UNAVAILABLE)
_RESET_CODES = {7: Code.UNAVAILABLE, 8: Code.CANCELLED, 11: Code.RESOURCE_EXHAUSTED, 12: Code.PERMISSION_DENIED}


def framed(message: bytes) -> bytes:
    return b"\0" + len(message).to_bytes(4) + message


def request_headers(address: Address, method: str, timeout_seconds: float) -> bytes:
    """A header block that leaves no state in the server's decoder, so every call can send the same bytes."""
    headers = [
        (":method", "POST"),
        (":scheme", "https" if address.credentials.tls else "http"),
        (":path", method),
        (":authority", address.authority),
        ("content-type", "application/grpc"),
        ("te", "trailers"),
        ("grpc-accept-encoding", "identity,deflate,gzip"),
        ("grpc-timeout", f"{min(math.ceil(timeout_seconds * 1000), 99_999_999)}m"),
        *(call_metadata(address.credentials) or ()),
    ]
    encoder = hpack.Encoder()
    encoder.header_table_size = 0
    return encoder.encode([hpack.NeverIndexedHeaderTuple(*header) for header in headers], huffman=False)


@functools.lru_cache(256)
def _read_headers(block: bytes) -> dict[str, str]:
    """The connection allows the server no header table, so equal bytes mean equal headers."""
    headers = hpack.Decoder(1 << 20).decode(block, raw=True)
    return {bytes(name).decode(errors="replace"): bytes(value).decode(errors="replace") for name, value in headers}


@dataclass(slots=True, eq=False)
class Call:
    number: int
    request: bytes
    """With gRPC's prefix, from `framed`."""
    headers: bytes
    since: float
    deadline: float
    lane: int = 0
    stream: int = 0
    sent: int = 0
    window: int = 0
    """How many more bytes the server will take."""
    received: list[bytes] = field(default_factory=list)
    reply_headers: dict[str, str] = field(default_factory=dict)
    ended: float = 0.0
    code: Code = Code.UNKNOWN
    detail: str = ""
    answer: bytes = b""

    def add_headers(self, block: bytes) -> None:
        self.reply_headers |= _read_headers(block)

    def outcome(self) -> tuple[Code, str]:
        """The status of a reply that has ended. A success also sets `answer`."""
        headers, body = self.reply_headers, b"".join(self.received)
        if "grpc-status" not in headers:
            status = headers.get(":status", "")
            return _HTTP_CODES.get(status, Code.UNKNOWN), f"the reply has HTTP status {status}, and no gRPC status"
        if (code := _CODES.get(headers["grpc-status"], Code.UNKNOWN)) is not Code.OK:
            return code, unquote(headers.get("grpc-message", ""))
        if int.from_bytes(body[1:5]) != len(body) - 5:
            return Code.INTERNAL, "the reply is not one whole message"
        try:
            self.answer = zlib.decompress(body[5:], wbits=47) if body[0] else body[5:]  # Gzip or deflate.
        except zlib.error:
            return Code.INTERNAL, "the reply cannot be decompressed"
        return Code.OK, ""


def reset_outcome(error: int) -> tuple[Code, str]:
    return _RESET_CODES.get(error, Code.INTERNAL), f"the server reset the stream with HTTP/2 error {error}"
