"""What people see: a short table on stdout, and progress on stderr.

Rich is imported where it is used, so that `--help` and `--json` start without it.
"""

import json
import shutil
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from airflow_plugin.core.base.values import strict_json
from airflow_plugin.core.documents.verdict import REPORT_FILE
from airflow_plugin.core.execution.invocation import Result
from airflow_plugin.core.execution.reporter import Reporter
from airflow_plugin.core.report.text import Row, printable, summary_rows

if TYPE_CHECKING:
    from rich.progress import Progress
    from rich.table import Table

_UNLIMITED_WIDTH = 10_000


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(json.dumps(strict_json(value), allow_nan=False), flush=True)


def print_result(command: str, result: Result, as_json: bool, model: str | None = None) -> None:
    """`model` is the URI of the model that a verdict is about, where the user does not know it yet."""
    if as_json:
        print_json(result.to_json() | ({"model": model} if model else {}))
        return
    rows = summary_rows(command, result.summary)
    if result.reused:  # Otherwise the notes were shown while the stage ran.
        rows += [("note", note) for note in result.summary.get("notes", [])]
    if model:
        rows.append(("model", model))
    if result.artifact:
        if REPORT_FILE in result.artifact.manifest.files:
            rows.append(("report", f"{result.uri}/{REPORT_FILE}"))
        rows.append(("reused" if result.reused else "uri", result.artifact.uri))
    print_rows(rows)


def print_rows(rows: Sequence[Row]) -> None:
    """Print labels with their texts. A terminal gets them wrapped, but no path is broken, so that it can be copied."""
    from rich.constrain import Constrain
    from rich.table import Table

    label_width = max((len(label) for label, _ in rows), default=0)
    room = max(40, shutil.get_terminal_size().columns - label_width - 2) if sys.stdout.isatty() else _UNLIMITED_WIDTH
    table = Table.grid(padding=(0, 2))
    for label, text in rows:
        text = printable(text)
        longest_word = max(map(len, text.split()), default=0)
        table.add_row(label, Constrain(text, max(room, longest_word)))
    _print(table)


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    from rich.table import Table

    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(printable, row))
    _print(table)


def _print(table: "Table") -> None:
    from rich.console import Console

    # Cells hold users' text, so nothing in them is read as markup.
    console = Console(width=_UNLIMITED_WIDTH, markup=False, emoji=False, highlight=False)
    for line in console.render_lines(table, pad=False):
        print("".join(segment.text for segment in line).rstrip(), flush=True)


def _say_note(text: str) -> None:
    say(f"note: {text}")


class _ProgressBar(Reporter):
    def __init__(self) -> None:
        super().__init__(_say_note, interval_seconds=0.5)
        self._bar: Progress | None = None
        self._state: tuple[float, float | None, str] | None = None

    def begin(self, step: str) -> None:
        say(f"{step} …")

    def progress(self, done: float, total: float | None, unit: str) -> None:
        self._state = done, total, unit

    def tick(self, stage: str, seconds: float) -> None:
        """The bar pulses while the stage tells no total."""
        if self._bar is None:
            from rich import progress
            from rich.console import Console

            columns = (progress.BarColumn(), "{task.description}", progress.TimeElapsedColumn())
            self._bar = progress.Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4)
            self._bar.add_task("", total=None)
            self._bar.start()
        if self._state:
            done, total, unit = self._state
            words = f"{done:,.0f}{f' of {total:,.0f}' if total else ''} {unit}"
            # A bar that is full stops its clock, and the stage may go on.
            self._bar.update(self._bar.task_ids[0], completed=done * 0.999, total=total, description=words)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = self._state = None


def new_reporter(verbose: bool = False) -> Reporter:
    """Return a progress bar for a terminal, and plain lines for anything else."""
    reporter = _ProgressBar() if sys.stderr.isatty() else Reporter(_say_note)
    if verbose:
        reporter.output = say
    return reporter
