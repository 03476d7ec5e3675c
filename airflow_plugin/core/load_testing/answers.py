"""Checking each of a server's answers against the offline recording, which catches a server that runs another model."""

import numpy as np

from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.serving.protocols.wire_protocol import WireProtocol


class AnswerChecker:
    def __init__(
        self, expected: list[Arrays], protocol: WireProtocol, tolerance: float | None, quantized: bool
    ) -> None:
        """`expected` has the recorded outputs for each request, and `tolerance` is the user's, if any."""
        self._expected, self._protocol, self._tolerance = expected, protocol, tolerance
        # This is far below one quantisation step, which is about all that tells a float model from its INT8 twin.
        self._relative_tolerance = 1e-5 if quantized else 1e-4
        self._last_checked: dict[int, tuple[bytes, str | None]] = {}

    def fault_in(self, request_number: int, reply: bytes) -> str | None:
        """Return what is wrong with the reply. It is parsed only if it differs from the last reply to that request."""
        last_reply, fault = self._last_checked.get(request_number, (None, None))
        if reply != last_reply:
            fault = self._compare(reply, self._expected[request_number])
            self._last_checked[request_number] = reply, fault
        return fault

    def _compare(self, reply: bytes, expected: Arrays) -> str | None:
        try:
            outputs = self._protocol.read_reply(reply)
        except ValueError as error:
            return str(error)
        for name, recorded in expected.items():
            served = outputs.get(name)
            if served is None or served.dtype != recorded.dtype or served.size != recorded.size:
                what = "missing" if served is None else f"{served.dtype} {list(served.shape)}"
                return f'"{name}" is {what}, where the recording has {recorded.dtype} {list(recorded.shape)}'
            allowed = self._allowed_difference(recorded)
            served, recorded = served.reshape(-1).astype(np.float64), recorded.reshape(-1).astype(np.float64)
            if not np.allclose(served, recorded, rtol=0, atol=allowed, equal_nan=True):
                return f'"{name}" differs from the recording by {np.abs(served - recorded).max():.3g}'
        return None

    def _allowed_difference(self, recorded: Array) -> float:
        if self._tolerance is not None:
            return self._tolerance
        if recorded.dtype.kind != "f":
            return 0
        return self._relative_tolerance * float(np.abs(recorded[np.isfinite(recorded)]).max(initial=0))
