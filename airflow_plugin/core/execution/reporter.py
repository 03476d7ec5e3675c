"""Showing a running stage in a log."""

import datetime
import math
import time
from collections.abc import Callable


class Reporter:
    """Writes notes at once, and progress as an occasional line with its rate and the time left."""

    def __init__(
        self,
        write_note: Callable[[str], None] = lambda _: None,
        write_output: Callable[[str], None] = lambda _: None,
        interval_seconds: float = 15,
    ) -> None:
        """`write_output` gets the lines that the stage's libraries print."""
        self._write_note, self._written = write_note, set[str]()
        self.output = write_output
        self._interval_seconds = interval_seconds
        self._done_at_start = self._last_done = math.inf
        self._start_time = self._last_line_time = 0.0

    def note(self, text: str) -> None:
        """Write it once, though several stages of a check may read the same files and find the same."""
        if text not in self._written:
            self._written.add(text)
            self._write_note(text)

    def begin(self, step: str) -> None:
        """Say which of several stages comes next, to someone who is watching. A task's log has no need of it."""

    def progress(self, done: float, total: float | None, unit: str) -> None:
        now = time.monotonic()
        if done < self._last_done:  # The first report, or that of a new pass over the data.
            self._done_at_start = done
            self._start_time = self._last_line_time = now
        self._last_done = done
        if now - self._last_line_time <= self._interval_seconds or done == self._done_at_start:
            return
        self._last_line_time = now
        rate = (done - self._done_at_start) / (now - self._start_time)
        if total:
            left = datetime.timedelta(seconds=round(max(0, total - done) / rate))
            self._write_note(f"{done:,.0f} of {total:,.0f} {unit}, {rate:,.1f} a second, {left} left")
        else:
            self._write_note(f"{done:,.0f} {unit}, {rate:,.1f} a second")

    def close(self) -> None:
        """Forget a stage that has ended, so that the next one's rate is its own."""
        self._last_done = math.inf
