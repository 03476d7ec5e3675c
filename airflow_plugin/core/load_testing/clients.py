"""The client processes that load one server together, seen from the stage. `client_process.py` is their end."""

import contextlib
import subprocess
import time
from typing import NamedTuple

import psutil

from airflow_plugin.core.environment.processes import GuardedProcess, describe_exit, module_command
from airflow_plugin.core.load_testing import client_process
from airflow_plugin.core.load_testing.measurement import Timings
from airflow_plugin.core.load_testing.traffic import Traffic
from airflow_plugin.core.wording.errors import QuantgateError


class _ServerUsage(NamedTuple):
    cpu_seconds: float
    memory_bytes: int


class LoadClients:
    def __init__(self, setup: client_process.ClientSetup, cleanup: contextlib.ExitStack) -> None:
        """Start the processes, which end when `cleanup` closes."""
        self._server_pid = setup.endpoint.pid
        self._processes: list[GuardedProcess] = []
        for index in range(setup.process_count):
            process = GuardedProcess(
                module_command(client_process.__name__), stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
            self._processes.append(cleanup.enter_context(process))
            process.send_line(setup.model_copy(update={"process_index": index}).model_dump_json())

    def measure(self, traffic: Traffic) -> Timings:
        """Have all clients connect, and then start at one instant, each with its share of the traffic."""
        processes = self._processes[: traffic.concurrency]  # A sweep may have fewer clients than there are processes.
        _order(processes, traffic, start=None)
        before, machine_before = self._server_usage(), _machine_seconds()
        start = time.monotonic() + 0.02 + 0.002 * len(processes)  # By then the order has reached each of them.
        measured = Timings.of_processes(_order(processes, traffic, start))
        if after := self._server_usage():
            measured.server_cpu_seconds = after.cpu_seconds - before.cpu_seconds if before else None
            measured.server_memory_bytes = after.memory_bytes
        if measured.server_cpu_seconds is not None:
            busy, total = (now - then for now, then in zip(_machine_seconds(), machine_before, strict=True))
            others = busy - measured.cpu_seconds - measured.server_cpu_seconds
            measured.other_cpu_share = max(0, others / total) if total > 0 else None
        return measured

    def _server_usage(self) -> _ServerUsage | None:
        if self._server_pid:
            with contextlib.suppress(psutil.Error):
                server = psutil.Process(self._server_pid)
                family = [server, *server.children(recursive=True)]
                times = [process.cpu_times() for process in family]
                memory_bytes = sum(process.memory_info().rss for process in family)
                return _ServerUsage(sum(spent.user + spent.system for spent in times), memory_bytes)
        return None


def _machine_seconds() -> tuple[float, float]:
    """Return the time that all processors together have been busy, and their time in all."""
    times = psutil.cpu_times()
    busy = times.user + times.nice + times.system + times.steal  # Stolen time is other virtual machines' load.
    return busy, busy + times.idle + times.iowait + times.irq + times.softirq


def _order(processes: list[GuardedProcess], traffic: Traffic, start: float | None) -> list[Timings]:
    for index, process in enumerate(processes):
        order = client_process.ClientOrder(traffic=traffic.share(index, len(processes)), start=start)
        process.send_line(order.model_dump_json())
    return [_read_answer(guarded.process) for guarded in processes]


def _read_answer(process: subprocess.Popen[bytes]) -> Timings:
    assert process.stdout
    line = process.stdout.readline()
    if not line.endswith(b"\n"):
        raise QuantgateError(f"a load client {describe_exit(process.wait())}")
    return Timings.model_validate_json(line)
