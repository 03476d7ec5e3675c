"""A client's HTTP/2 connection (RFC 9113), for unary calls whose bytes are built ahead.

The gRPC library copies each request and hands each call between threads, which costs several times what sending
it does. A load client's cost limits its rate and adds to every latency, so this sends from the caller's buffer.
"""

import socket
import ssl
import struct
from collections import deque
from collections.abc import Callable
from itertools import islice

import hpack

from airflow_plugin.core.load_testing.calls import Call, Code, reset_outcome

_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _GO_AWAY, _WINDOW, _CONTINUATION = 0, 1, 3, 4, 6, 7, 8, 9
_END_STREAM, _ACK, _END_HEADERS, _PADDED, _PRIORITY = 1, 1, 4, 8, 32
_TABLE_SIZE, _ENABLE_PUSH, _MAX_STREAMS, _INITIAL_WINDOW, _MAX_FRAME = 1, 2, 3, 4, 5
_LARGEST, _FIRST_WINDOW, _CANCEL = 2**31 - 1, 65_535, 8
_OUR_SETTINGS = {_TABLE_SIZE: 0, _ENABLE_PUSH: 0, _INITIAL_WINDOW: _LARGEST, _MAX_FRAME: 1 << 20}
_FRAME = struct.Struct(">IBI")
_READ_BYTES = 1 << 16
_NOT_READY = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


def _head(kind: int, flags: int, stream: int, size: int) -> bytes:
    return _FRAME.pack(size << 8 | kind, flags, stream)


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return _head(kind, flags, stream, len(payload)) + payload


class Connection:
    """Its methods raise OSError when the connection is lost. Each call ends in exactly one of the two callbacks."""

    def __init__(
        self, opened: socket.socket, finish: Callable[[Call, Code, str], None], resend: Callable[[Call], None]
    ) -> None:
        """Greet the server on a blocking socket, and wait for its settings."""
        self.socket, self._finish, self._resend = opened, finish, resend
        self.accepting = True
        self._settings: dict[int, int] = {}
        self._window, self._next_stream, self._unacknowledged = _FIRST_WINDOW, 1, 0
        self._streams: dict[int, Call] = {}
        self._sending: dict[Call, None] = {}
        self._input = bytearray()
        self._block, self._block_ends_stream = b"", False
        self.output: deque[bytes | memoryview] = deque()
        settings = b"".join(struct.pack(">HI", *item) for item in _OUR_SETTINGS.items())
        widening = _frame(_WINDOW, 0, 0, (_LARGEST - _FIRST_WINDOW).to_bytes(4))
        opened.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + _frame(_SETTINGS, 0, 0, settings) + widening)
        while not self._settings:
            self.read()
        opened.setblocking(False)

    @property
    def has_room(self) -> bool:
        return self.accepting and len(self._streams) < self._settings[_MAX_STREAMS]

    @property
    def spent(self) -> bool:
        return not (self.accepting or self._streams)

    def add(self, call: Call) -> None:
        call.stream, call.sent, call.window = self._next_stream, 0, self._settings[_INITIAL_WINDOW]
        self._next_stream += 2
        self.accepting = self._next_stream <= _LARGEST
        self._streams[call.stream], self._sending[call] = call, None
        step = self._settings[_MAX_FRAME]
        for start in range(0, len(call.headers), step):
            kind, flags = _CONTINUATION if start else _HEADERS, _END_HEADERS * (start + step >= len(call.headers))
            self.output.append(_frame(kind, flags, call.stream, call.headers[start : start + step]))

    def drop(self, call: Call, tell: bool = True) -> None:
        del self._streams[call.stream]
        self._sending.pop(call, None)
        if tell:
            self.output.append(_frame(_RESET, 0, call.stream, _CANCEL.to_bytes(4)))

    def abandon(self, reason: str) -> None:
        self.accepting = False
        for call in list(self._streams.values()):
            self.drop(call, tell=False)
            self._finish(call, Code.UNAVAILABLE, reason)

    def write(self) -> None:
        """Send all that the server's limits and the socket allow."""
        self._queue_data()
        output, secure = self.output, isinstance(self.socket, ssl.SSLSocket)
        while output:
            try:
                size = self.socket.send(output[0]) if secure else self.socket.sendmsg(islice(output, 512))
            except _NOT_READY:
                return
            while output and size >= len(output[0]):
                size -= len(output.popleft())
            if size:
                output[0] = memoryview(output[0])[size:]

    def _queue_data(self) -> None:
        finished = []
        for call in self._sending:
            if self._window <= 0:
                break
            total = len(call.request)
            while (size := min(total - call.sent, call.window, self._window, self._settings[_MAX_FRAME])) > 0:
                part = memoryview(call.request)[call.sent : call.sent + size]
                call.sent, call.window, self._window = call.sent + size, call.window - size, self._window - size
                self.output += _head(_DATA, _END_STREAM * (call.sent == total), call.stream, size), part
            if call.sent == total:
                finished.append(call)
        for call in finished:
            del self._sending[call]

    def read(self) -> None:
        """Take in what has arrived. One read holds a whole TLS record, so none stays hidden from the selector."""
        try:
            data = self.socket.recv(_READ_BYTES)
        except _NOT_READY:
            return
        if not data:
            raise ConnectionError("the server closed the connection")
        self._input += data
        buffer, start = self._input, 0
        while len(buffer) - start >= _FRAME.size:
            word, flags, stream = _FRAME.unpack_from(buffer, start)
            if word >> 8 > _OUR_SETTINGS[_MAX_FRAME]:
                raise ConnectionError("the server does not speak HTTP/2")
            if (end := start + _FRAME.size + (word >> 8)) > len(buffer):
                break
            try:
                self._take(word & 255, flags, stream & _LARGEST, bytes(buffer[start + _FRAME.size : end]))
            except (hpack.HPACKError, struct.error, IndexError) as error:
                raise ConnectionError(f"the server sent a malformed frame: {error}") from None
            start = end
        del buffer[:start]

    def _take(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        call = self._streams.get(stream)
        if kind in (_DATA, _HEADERS, _CONTINUATION):
            self._take_reply(call, kind, flags, payload)
        elif kind == _WINDOW and call:
            call.window += int.from_bytes(payload) & _LARGEST
        elif kind == _WINDOW and not stream:
            self._window += int.from_bytes(payload) & _LARGEST
        elif kind == _RESET and call:
            self.drop(call, tell=False)
            self._finish(call, *reset_outcome(int.from_bytes(payload)))
        elif kind == _SETTINGS and not flags & _ACK:
            self._take_settings(dict(struct.iter_unpack(">HI", payload)))
        elif kind == _PING and not flags & _ACK:
            self.output.append(_frame(_PING, _ACK, 0, payload))
        elif kind == _GO_AWAY:
            self._retire(int.from_bytes(payload[:4]) & _LARGEST)

    def _take_reply(self, call: Call | None, kind: int, flags: int, payload: bytes) -> None:
        if kind == _DATA:
            self._unacknowledged += len(payload)
            if self._unacknowledged > _LARGEST // 4:
                self.output.append(_frame(_WINDOW, 0, 0, self._unacknowledged.to_bytes(4)))
                self._unacknowledged = 0
        if call is None:  # It was dropped, and the reply was on its way.
            return
        if kind != _CONTINUATION and flags & _PADDED:
            payload = payload[1 : len(payload) - payload[0]]
        ends = bool(flags & _END_STREAM)
        if kind == _DATA:
            call.received.append(payload)
        else:
            if kind == _HEADERS:
                self._block, self._block_ends_stream = payload[5 if flags & _PRIORITY else 0 :], ends
            else:
                self._block += payload
            if not flags & _END_HEADERS:
                return
            call.add_headers(self._block)
            ends = self._block_ends_stream
        if ends:
            self.drop(call, tell=call in self._sending)  # A server can answer without waiting for the rest.
            self._finish(call, *call.outcome())

    def _take_settings(self, changed: dict[int, int]) -> None:
        before = self._settings or {_MAX_STREAMS: _LARGEST, _INITIAL_WINDOW: _FIRST_WINDOW, _MAX_FRAME: 16_384}
        self._settings = before | changed
        for call in self._sending:
            call.window += self._settings[_INITIAL_WINDOW] - before[_INITIAL_WINDOW]
        self.output.append(_frame(_SETTINGS, _ACK, 0, b""))

    def _retire(self, last_stream: int) -> None:
        """The server has not looked at the calls after `last_stream`, so they are safe to send elsewhere."""
        self.accepting = False
        for call in [call for stream, call in self._streams.items() if stream > last_stream]:
            self.drop(call, tell=False)
            self._resend(call)
