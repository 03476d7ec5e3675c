"""Quantgate for notebooks and tests. It needs no Airflow.

>>> result = check(model="model.keras", calibration="pool.npz", dataset="evaluation.npz")
>>> assert result.accepted, result.reason
"""

import dataclasses
import html
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from airflow_plugin.core import checking as running
from airflow_plugin.core.base.errors import InputError, QuantgateError, from_os_error
from airflow_plugin.core.base.settings import Settings
from airflow_plugin.core.base.wording import spelt_for_python
from airflow_plugin.core.documents.verdict import MARKDOWN_FILE, REPORT_FILE, VerdictSummary, file_to_send
from airflow_plugin.core.execution.invocation import Invocation
from airflow_plugin.core.execution.reporter import Reporter
from airflow_plugin.core.store.store import Store

__all__ = ["CheckResult", "InputError", "QuantgateError", "check"]

_Path = str | os.PathLike[str]
_log = logging.getLogger("quantgate")


@dataclasses.dataclass(frozen=True)
class CheckResult:
    """A verdict. As the last value of a notebook's cell, it shows its report."""

    verdict: Literal["pass", "fail", "inconclusive"]
    accepted: bool
    """Whether the model may ship: it passed, or the verdict is inconclusive and `allow_inconclusive` was given."""
    reason: str
    warnings: tuple[str, ...]
    """The codes of whatever casts doubt on the verdict."""
    metric: str | None
    reference_value: float | None
    candidate_value: float | None
    drop: float | None
    """The main metric's name, both models' values, and how much worse the candidate is. They need labels."""
    model: str
    uri: str
    """The URIs of the judged model and of the verdict, which `quantgate promote` takes."""
    summary: dict[str, Any] = dataclasses.field(repr=False)
    html: str = dataclasses.field(repr=False)
    markdown: str = dataclasses.field(repr=False)

    def __bool__(self) -> bool:
        """So that `assert check(...)` cannot pass a model that failed."""
        return self.accepted

    def _repr_html_(self) -> str:
        # A frame keeps the report's styles out of the notebook.
        size = "width: 100%; height: 48em; border: 0"
        return f'<iframe title="Quantgate report" sandbox style="{size}" srcdoc="{html.escape(self.html)}"></iframe>'


def check(
    *,
    model: _Path,
    dataset: _Path | None = None,
    calibration: _Path | None = None,
    candidate: _Path | None = None,
    repair: bool = False,
    output: _Path | Sequence[_Path] = (),
    store: _Path | None = None,
    python: _Path | None = None,
    reuse: bool | None = None,
    **options: Any,
) -> CheckResult:
    """Do what `quantgate check` does, with its options under their names in Python, such as `max_accuracy_drop`.

    A model that fails is a result like any other. Bad input raises InputError, and any other failure QuantgateError.
    """
    options |= {
        "model": model,
        "dataset": dataset,
        "calibration": calibration,
        "candidate": candidate,
        "repair": repair,
    }
    outputs = [Path(path) for path in ([output] if isinstance(output, str | os.PathLike) else output)]
    chosen = {name: os.fspath(value) for name, value in {"store": store, "python": python}.items() if value}
    try:
        opened = Store(dataclasses.replace(Settings.load(), **chosen))  # type: ignore[arg-type]
        reporter = Reporter(lambda note: _log.info(spelt_for_python(note)))
        invocation = Invocation(opened, reporter, reuse=reuse, is_in_python=True)
        return _result_of(running.check(options, invocation, outputs), opened.settings)
    except QuantgateError as error:
        error.args = (spelt_for_python(str(error)),)
        raise
    except OSError as error:
        raise from_os_error(error) from error


def _result_of(finished: running.FinishedCheck, settings: Settings) -> CheckResult:
    summary, artifact = VerdictSummary.model_validate(finished.verdict.summary), finished.verdict.artifact
    assert artifact
    names = file_to_send(REPORT_FILE, settings.show_samples == "everywhere"), MARKDOWN_FILE  # Notebooks get passed on.
    report, markdown = (((artifact.location / name).read() or b"").decode() for name in names)
    return CheckResult(
        verdict=summary.verdict,
        accepted=summary.accepted,
        reason=summary.reason,
        warnings=tuple(warning.code for warning in summary.warnings),
        **summary.figures.any_tasks_metric(),
        drop=summary.figures.drop,
        model=finished.model,
        uri=artifact.uri,
        summary=finished.verdict.summary,
        html=report,
        markdown=markdown,
    )
