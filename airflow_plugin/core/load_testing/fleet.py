"""The client processes that load one server."""

import contextlib
import subprocess
import time

import psutil

from airflow_plugin.core.documents.base import Value
from airflow_plugin.core.environment.processes import GuardedProcess, describe_exit, module_command
from airflow_plugin.core.load_testing import sender
from airflow_plugin.core.load_testing.window import Measurement, Traffic
from airflow_plugin.core.wording.errors import QuantgateError


class Fleet(contextlib.ExitStack):
    def __init__(self, server_pid: int | None) -> None:
        super().__init__()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._server_pid = server_pid
        self.server_cpu_seconds: float | None = None
        """In the last window. None for a server that is not ours."""
        self.server_memory_bytes: int | None = None

    def start(self, setup: sender.Setup) -> None:
        for index in range(setup.count):
            guarded = GuardedProcess(module_command(sender.__name__), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            self._processes.append(self.enter_context(guarded).process)
            self._tell(self._processes[-1], setup.model_copy(update={"index": index}))

    def measure(self, traffic: Traffic) -> Measurement:
        """All clients connect, and then start at one instant, each with its share of the traffic."""
        count = min(len(self._processes), traffic.concurrency or len(self._processes))
        shares = [traffic.share(index, count) for index in range(count)]

        def order(start: float | None) -> list[Measurement]:
            for process, own in zip(self._processes, shares, strict=False):
                self._tell(process, sender.Order(traffic=own, start=start))
            return [self._hear(process) for process in self._processes[:count]]

        order(None)
        before = self._server_usage()
        result = Measurement.combined(order(time.monotonic() + 0.02 + 0.002 * count), at_once=True)
        after = self._server_usage()
        self.server_cpu_seconds = after[0] - before[0] if before and after else None
        self.server_memory_bytes = after[1] if after else None
        return result

    def _server_usage(self) -> tuple[float, int] | None:
        if self._server_pid:
            with contextlib.suppress(psutil.Error):
                server = psutil.Process(self._server_pid)
                family = [server, *server.children(recursive=True)]
                return sum(sum(p.cpu_times()[:2]) for p in family), sum(p.memory_info().rss for p in family)
        return None

    @staticmethod
    def _tell(process: subprocess.Popen[bytes], order: Value) -> None:
        assert process.stdin
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(order.model_dump_json().encode() + b"\n")
            process.stdin.flush()

    @staticmethod
    def _hear(process: subprocess.Popen[bytes]) -> Measurement:
        assert process.stdout
        if not (line := process.stdout.readline()).endswith(b"\n"):
            raise QuantgateError(f"a load client {describe_exit(process.wait())}")
        return Measurement.model_validate_json(line)
