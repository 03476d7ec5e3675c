"""What people see: a short table on stdout, and progress on stderr."""

import json
import shutil
import sys
import textwrap
from collections.abc import Sequence
from typing import Any

from airflow_plugin.core.documents.base import plain
from airflow_plugin.core.execution.reporter import Reporter
from airflow_plugin.core.report.text import Row, printable


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(json.dumps(plain(value), allow_nan=False), flush=True)


def print_rows(rows: Sequence[Row]) -> None:
    """Paths are never broken, so that they can be copied."""
    width = max((len(name) for name, _ in rows), default=0)
    room = max(40, shutil.get_terminal_size().columns - width - 2) if sys.stdout.isatty() else 10_000
    for name, text in rows:
        lines = textwrap.wrap(printable(text), room, break_long_words=False, break_on_hyphens=False) or [""]
        print(f"{name:<{width}}  " + f"\n{'':<{width}}  ".join(lines), flush=True)


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    lines = [headings, *([printable(cell) for cell in row] for row in rows)]
    widths = [max(len(line[column]) for line in lines) for column in range(len(headings))]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


class _Bar(Reporter):
    def __init__(self) -> None:
        super().__init__(lambda text: say(f"note: {text}"))
        self._bar: Any = None

    def progress(self, done: float, total: float | None, unit: str) -> None:
        if self._bar is None:
            from rich import progress
            from rich.console import Console

            columns = (progress.BarColumn(), progress.MofNCompleteColumn(), unit, progress.TimeRemainingColumn())
            self._bar = progress.Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4)
            self._bar.add_task("")
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=done, total=total)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None


def reporter(verbose: bool = False) -> Reporter:
    result = _Bar() if sys.stderr.isatty() else Reporter(lambda text: say(f"note: {text}"))
    if verbose:
        result.output = say
    return result
