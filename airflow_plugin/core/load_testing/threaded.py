"""A few synchronous clients, each on a thread. This costs the least CPU, and so adds the least to each latency."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc

from airflow_plugin.core.load_testing.channels import CONNECT_TIMEOUT_SECONDS, BlockingChannel
from airflow_plugin.core.load_testing.traffic import Traffic
from airflow_plugin.core.load_testing.window import RECONNECT_SECONDS, Window

MAX_THREADED_CLIENTS = 16
"""Hundreds of threads would take so long to start, and to get their turns, that the load would be lower than asked."""


class ThreadedClients:
    """Each thread sends a request once its last has ended. Connections are kept, so a warm-up warms them too."""

    def __init__(self, new_channel: Callable[[], BlockingChannel]) -> None:
        self._new_channel = new_channel
        self._channels: list[BlockingChannel] = []

    def connect(self, traffic: Traffic) -> None:
        """Connect ahead, so that a window does not start with that wait. Requests report a failure."""
        self._on_each_client(traffic, lambda channel: channel.connects_within(CONNECT_TIMEOUT_SECONDS))

    def send(self, window: Window) -> None:
        self._on_each_client(window.traffic, partial(_send_one_after_another, window))

    def _on_each_client(self, traffic: Traffic, work: Callable[[BlockingChannel], object]) -> None:
        count = traffic.concurrency or 1
        while len(self._channels) < count:
            self._channels.append(self._new_channel())
        with ThreadPoolExecutor(count) as threads:
            list(threads.map(work, self._channels[:count]))


def _send_one_after_another(window: Window, channel: BlockingChannel) -> None:
    time.sleep(max(0, window.start - time.monotonic()))
    requests, timeout_seconds = window.workload.requests, window.traffic.timeout_seconds
    while (request_index := window.take_request(now := time.monotonic())) is not None:
        try:
            reply = channel.send(requests[request_index], timeout_seconds)
        except grpc.RpcError as error:
            window.count_failure(error)
            # A server with a full queue answers UNAVAILABLE too, so the connection must tell which it is.
            is_doubtful = error.code() is grpc.StatusCode.UNAVAILABLE
            is_connected = channel.connects_within(RECONNECT_SECONDS) if is_doubtful else True
            window.note_connection(is_connected)
        else:
            window.count_success(request_index, reply, now)
