"""A load client's process. It reads its setup and then orders from stdin, and answers each order on stdout.

`clients.py` is the stage's end. The client is a process of its own, so that its CPU time can be told from the stage's.
"""

import asyncio
import gc
import sys
from pathlib import Path

import numpy as np
import uvloop

from airflow_plugin.core.documents.base import Value
from airflow_plugin.core.documents.endpoint import Credentials, Endpoint
from airflow_plugin.core.load_testing.answers import AnswerChecker
from airflow_plugin.core.load_testing.channel import MOST_CONNECTIONS, LoadChannel
from airflow_plugin.core.load_testing.measurement import Measurement
from airflow_plugin.core.load_testing.sender import Sender, Workload
from airflow_plugin.core.load_testing.traffic import Traffic
from airflow_plugin.core.serving.protocols.table import protocol_named


class ClientSetup(Value):
    endpoint: Endpoint
    credentials: Credentials
    payloads: Path
    """A folder with NUMBER.request for each request, and NUMBER.npz for its answer if answers are checked."""
    tolerance: float | None = None
    quantized: bool = True
    process_index: int = 0
    process_count: int = 1


class ClientOrder(Value):
    traffic: Traffic
    start: float | None = None
    """When to start, on the monotonic clock. Without it, the client only connects."""


class LoadClient:
    """Keeps its connections from one order to the next, so that a warm-up also warms them."""

    def __init__(self, setup: ClientSetup) -> None:
        self._setup, self._protocol = setup, protocol_named(setup.endpoint.protocol)
        requests = [path.read_bytes() for path in sorted(setup.payloads.glob("*.request"))]
        answers = [dict(np.load(path)) for path in sorted(setup.payloads.glob("*.npz"))]
        checker = AnswerChecker(answers, self._protocol, setup.tolerance, setup.quantized) if answers else None
        self._workload = Workload(requests, checker, setup.process_index, setup.process_count)
        self._channels: list[LoadChannel] = []

    async def carry_out(self, order: ClientOrder) -> Measurement:
        channels = self._channels_for(order.traffic)
        if order.start is not None:
            return await Sender(self._workload, channels, order.traffic, order.start).measure()
        await asyncio.gather(*(channel.connect() for channel in channels))
        return Measurement()

    def _channels_for(self, traffic: Traffic) -> list[LoadChannel]:
        """Return one channel for each synchronous client, and otherwise one for all."""
        count = 1 if traffic.rate or traffic.asynchronous else min(traffic.concurrency or 1, MOST_CONNECTIONS)
        while len(self._channels) < count:
            channel = LoadChannel(self._setup.endpoint.target, self._protocol.predict_method, self._setup.credentials)
            self._channels.append(channel)
        return self._channels[:count]


def main() -> None:
    client = LoadClient(ClientSetup.model_validate_json(sys.stdin.readline()))
    gc.freeze()  # A collection over all that was imported would show as latency.
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as loop:
        for line in sys.stdin:
            measured = loop.run(client.carry_out(ClientOrder.model_validate_json(line)))
            print(measured.model_dump_json(), flush=True)


if __name__ == "__main__":
    main()
