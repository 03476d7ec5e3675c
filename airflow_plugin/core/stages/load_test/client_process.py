"""A load client's process. It reads its setup and then orders from stdin, and answers each order on stdout.

`experiments.py` is the stage's end. The client is a process, so that its CPU time can be told from the stage's.
"""

import gc
import sys
from pathlib import Path

import numpy as np

from airflow_plugin.core.base.values import Value
from airflow_plugin.core.documents.endpoint import Credentials, Endpoint
from airflow_plugin.core.serving.protocols.table import protocol_named
from airflow_plugin.core.stages.load_test.senders import (
    AsynchronousChannel,
    EventLoopClients,
)
from airflow_plugin.core.stages.load_test.timings import Timings
from airflow_plugin.core.stages.load_test.traffic import Traffic
from airflow_plugin.core.stages.load_test.window import AnswerChecker, Window, Workload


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
    def __init__(self, setup: ClientSetup) -> None:
        protocol = protocol_named(setup.endpoint.protocol)
        requests = [path.read_bytes() for path in sorted(setup.payloads.glob("*.request"))]
        answers = [dict(np.load(path)) for path in sorted(setup.payloads.glob("*.npz"))]
        checker = AnswerChecker(answers, protocol, setup.tolerance, setup.quantized) if answers else None
        self._workload = Workload(requests, checker, setup.process_index, setup.process_count)
        destination = setup.endpoint.target, protocol.predict_method, setup.credentials
        self._sender = EventLoopClients(lambda: AsynchronousChannel(*destination))

    def carry_out(self, order: ClientOrder) -> Timings:
        if order.start is None:
            self._sender.connect(order.traffic)
            return Timings()
        window = Window(self._workload, order.traffic, order.start)
        self._sender.send(window)
        return window.result()


def main() -> None:
    client = LoadClient(ClientSetup.model_validate_json(sys.stdin.readline()))
    gc.freeze()  # A collection over all that was imported would show as latency.
    for line in sys.stdin:
        measured = client.carry_out(ClientOrder.model_validate_json(line))
        print(measured.model_dump_json(), flush=True)


if __name__ == "__main__":
    main()
