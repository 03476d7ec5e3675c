"""Many calls in flight from one thread, over connections that are opened as they are needed."""

import queue
import select
import selectors
import socket
import threading
import time
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field
from itertools import islice

from airflow_plugin.core.load_testing.calls import Call, Code
from airflow_plugin.core.load_testing.dialling import Address
from airflow_plugin.core.load_testing.http2 import Connection
from airflow_plugin.core.wording.errors import first_line

MOST_CONNECTIONS = 256
_CONNECT_SECONDS = 5.0
_RECONNECT_SECONDS = 0.1


@dataclass(eq=False)
class _Lane:
    """Calls that share one connection, or several if the server limits the streams of each."""

    connections: list[Connection] = field(default_factory=list)
    waiting: OrderedDict[Call, None] = field(default_factory=OrderedDict)
    dialling: bool = False
    next_dial: float = 0.0


class Caller:
    """Every call that is sent comes back from `wait` once."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._selector = selectors.DefaultSelector()
        self._lanes: defaultdict[int, _Lane] = defaultdict(_Lane)
        self._open: OrderedDict[Call, Connection | None] = OrderedDict()
        """In the order of their deadlines."""
        self._finished: list[Call] = []
        self._dialled: queue.SimpleQueue[tuple[_Lane, Connection | OSError]] = queue.SimpleQueue()
        self._bell, self._button = socket.socketpair()
        self._selector.register(self._bell, selectors.EVENT_READ)
        self.unreachable_since: float | None = None

    def connect(self, lanes: int) -> None:
        """Have the first lanes connected if the server allows it, so that a measurement starts without that wait."""
        while self._poll(0):  # The server may have closed an idle connection.
            pass
        for lane in (self._lanes[number] for number in range(lanes)):
            if not any(connection.accepting for connection in lane.connections):
                self._dial(lane)
        while any(lane.dialling for lane in self._lanes.values()):
            self._poll(_CONNECT_SECONDS)

    def send(self, call: Call) -> None:
        self._open[call] = None
        self._queue(call)
        self._dispatch(self._lanes[call.lane])

    def wait(self, until: float | None = None) -> list[Call]:
        """The calls that ended. It may return early with none, and does by `until`."""
        now = time.monotonic()
        limits = [*([until] if until else []), *(call.deadline for call in islice(self._open, 1))]
        timeout = 0.0 if self._finished else min(60.0, max(0.0, min(limits, default=now) - now))
        if until and timeout:  # The selector rounds up to whole milliseconds, which an open loop would count.
            select.select([self._selector], [], [], timeout)
            timeout = 0.0
        self._poll(timeout)
        while self._open and (call := next(iter(self._open))).deadline <= time.monotonic():
            lane, connection = self._lanes[call.lane], self._open[call]
            lane.waiting.pop(call, None)
            self._finish(call, Code.DEADLINE_EXCEEDED, "")
            if connection:
                connection.drop(call)
                self._serve(lane, connection)
                self._dispatch(lane)
        finished, self._finished = self._finished, []
        return finished

    def _poll(self, timeout: float) -> bool:
        ready = self._selector.select(timeout)
        lanes: dict[_Lane, None] = {}
        for key, events in ready:
            if key.data:
                lane, connection = key.data
                self._serve(lane, connection, read=bool(events & selectors.EVENT_READ))
                lanes[lane] = None
            else:
                self._bell.recv(1)
                lanes[self._take_dialled()] = None
        for lane in lanes:  # Last, since sending can close a connection that is still among those ready.
            self._dispatch(lane)
        return bool(ready)

    def _queue(self, call: Call) -> None:
        self._open[call] = self._lanes[call.lane].waiting[call] = None

    def _dispatch(self, lane: _Lane) -> None:
        while lane.waiting and (connection := next((c for c in lane.connections if c.has_room), None)):
            call = lane.waiting.popitem(last=False)[0]
            self._open[call] = connection
            connection.add(call)
            self._serve(lane, connection)
        if lane.waiting and len(lane.connections) < MOST_CONNECTIONS:
            self._dial(lane)

    def _dial(self, lane: _Lane) -> None:
        """In a thread, so that a slow handshake does not keep other answers waiting."""

        def dial() -> None:
            time.sleep(max(0, lane.next_dial - time.monotonic()))
            opened = None
            try:
                opened = self._address.dial(_CONNECT_SECONDS)
                self._dialled.put((lane, Connection(opened, self._finish, self._queue)))
            except OSError as error:
                if opened:
                    opened.close()
                self._dialled.put((lane, error))
            self._button.send(b".")

        if not lane.dialling:
            lane.dialling = True
            threading.Thread(target=dial, daemon=True).start()

    def _take_dialled(self) -> _Lane:
        lane, outcome = self._dialled.get()
        lane.dialling = False
        if isinstance(outcome, Connection):
            self.unreachable_since = None
            lane.connections.append(outcome)
            self._selector.register(outcome.socket, selectors.EVENT_READ, (lane, outcome))
            self._serve(lane, outcome)
            return lane
        lane.next_dial = time.monotonic() + _RECONNECT_SECONDS
        if not any(connection.accepting for connection in lane.connections):
            self.unreachable_since = self.unreachable_since or time.monotonic()
            while lane.waiting:
                self._finish(lane.waiting.popitem()[0], Code.UNAVAILABLE, f"cannot connect: {first_line(outcome)}")
        return lane

    def _serve(self, lane: _Lane, connection: Connection, read: bool = False) -> None:
        try:
            if read:
                connection.read()
            connection.write()
        except OSError as error:
            connection.abandon(f"the connection was lost: {first_line(error)}")
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if connection.output else 0)
        if connection.spent:
            lane.connections.remove(connection)
            self._selector.unregister(connection.socket)
            connection.socket.close()
        elif events != self._selector.get_key(connection.socket).events:
            self._selector.modify(connection.socket, events, (lane, connection))

    def _finish(self, call: Call, code: Code, detail: str) -> None:
        del self._open[call]
        call.ended = time.monotonic()
        if call.ended >= call.deadline:  # The server keeps the deadline too, and words it in several ways.
            code, detail = Code.DEADLINE_EXCEEDED, "Deadline Exceeded"
        if code is Code.OK:
            self.unreachable_since = None
        call.code, call.detail = code, detail
        self._finished.append(call)
