"""Showing a running stage in a log."""

import contextlib
import contextvars
import datetime
import math
import threading
import time
from collections.abc import Callable, Iterator


class Reporter:
    """Writes notes at once, and a line every few seconds: the stage's progress, or else that it is still at work."""

    def __init__(
        self,
        write_note: Callable[[str], None] = lambda _: None,
        write_output: Callable[[str], None] = lambda _: None,
        interval_seconds: float = 5,
    ) -> None:
        """`write_output` gets the lines that the stage's libraries print."""
        self._write_note, self._written = write_note, set[str]()
        self.output = write_output
        self._interval_seconds = interval_seconds
        self._done_at_start = self._last_done = math.inf
        self._start_time, self._new_progress = 0.0, ""

    def note(self, text: str) -> None:
        """Write it once, though several stages of a check may read the same files and find the same."""
        if text not in self._written:
            self._written.add(text)
            self._write_note(text)

    def for_another_stage(self) -> "Reporter":
        """Return one for a stage that runs beside this one's. It passes notes on, and shows its progress seldom."""
        return Reporter(self.note, self.output, interval_seconds=30)

    def begin(self, step: str) -> None:
        """Say which of several stages comes next, to someone who is watching. A task's log has no need of it."""

    def progress(self, done: float, total: float | None, unit: str) -> None:
        now = time.monotonic()
        if done < self._last_done:  # The first report, or that of a new pass over the data.
            self._done_at_start, self._start_time = done, now
        self._last_done = done
        if done > self._done_at_start and now > self._start_time:
            rate = (done - self._done_at_start) / (now - self._start_time)
            self._new_progress = f"{done:,.0f}{f' of {total:,.0f}' if total else ''} {unit}, {rate:,.1f} a second"
            if total:
                self._new_progress += f", {datetime.timedelta(seconds=round(max(0, total - done) / rate))} left"

    def tick(self, stage: str, seconds: float) -> None:
        line, self._new_progress = self._new_progress, ""
        self._write_note(f"{stage}: {line or f'still at work after {seconds:,.0f} s'}")

    @contextlib.contextmanager
    def at_work(self, stage: str) -> Iterator[None]:
        """Tick from another thread, since a converter or a download tells nothing. A long stage ticks more seldom."""
        has_ended, start = threading.Event(), time.monotonic()

        def keep_ticking() -> None:
            while not has_ended.wait(self._interval_seconds * min(6, 1 + (time.monotonic() - start) / 60)):
                self.tick(stage, time.monotonic() - start)

        thread = threading.Thread(target=contextvars.copy_context().run, args=[keep_ticking], daemon=True)
        thread.start()
        try:
            yield
        finally:
            has_ended.set()
            thread.join()
            self.close()

    def close(self) -> None:
        """Forget a stage that has ended, so that the next one's rate is its own."""
        self._last_done, self._new_progress = math.inf, ""
