"""Taking the chain's steps at once, for the command and for Python."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from airflow_plugin.core.backends.table import published_suffixes
from airflow_plugin.core.backends.tflite.format import C_SOURCE, TFLITE
from airflow_plugin.core.base.errors import InputError, naming_arguments_as
from airflow_plugin.core.chain import OPTIONS, run_chain, why_unmeasured
from airflow_plugin.core.documents.model import LANGUAGE_MODEL
from airflow_plugin.core.documents.target import TFLITE_MICRO
from airflow_plugin.core.execution.invocation import AirflowRun, Invocation, Result
from airflow_plugin.core.execution.launcher import OneProcessLauncher
from airflow_plugin.core.execution.runner import write_out
from airflow_plugin.core.history.nights import History
from airflow_plugin.core.options.scoring import NightSpec
from airflow_plugin.core.options.spec import Role, Spec, parse_argument
from airflow_plugin.core.stages.baseline.spec import BaselineSpec
from airflow_plugin.core.stages.dataset.action import TextIsNotPreparedError
from airflow_plugin.core.stages.gate.limits_file import read_limits
from airflow_plugin.core.stages.gate.spec import GateSpec
from airflow_plugin.core.stages.load_test.spec import LoadTestSpec
from airflow_plugin.core.stages.performing import format_asked_for_by, perform, refuse_to_overwrite_an_input

_OPTIONS_BY_ARGUMENT = {
    "prepare_dataset": {"source": "dataset"},
    "prepare_tuning": {"source": "dataset"},
    "prepare_unlabelled": {"source": "unlabelled"},
    "sample_calibration": {"dataset": "calibration", "count": "calibration_count"},
}
"""For each step: the arguments that the user knows under another name."""


@dataclass(frozen=True)
class FinishedCheck:
    verdict: Result
    model: str
    """The URI of the model that was judged."""
    failure_message: str | None


def check(values: Mapping[str, Any], invocation: Invocation, outputs: Sequence[Path]) -> FinishedCheck:
    """Run the whole chain. `outputs` are the files to write the verdict to, and the model too if it is accepted."""
    options = _given_options(values)
    if (
        C_SOURCE in [path.suffix.lower() for path in outputs]
        and options.setdefault("target", TFLITE_MICRO) != TFLITE_MICRO
    ):
        raise InputError(
            f"output is a {C_SOURCE} for TFLite Micro, so the model must be judged there; leave target out"
        )
    if "candidate" not in options and (asked_for := format_asked_for_by(outputs)):
        options.setdefault("format", asked_for)
    if "candidate" not in options and options.get("target") == TFLITE_MICRO:
        options.setdefault("format", TFLITE.name)
    _refuse_mistakes(options, invocation, outputs)
    if "pipeline" in options:
        date = AirflowRun().night(NightSpec.build({"date": options.get("date")}).date)
        History(invocation.store, options["pipeline"]).begin_again(str(date), None, lambda night: True)
    with OneProcessLauncher(invocation.store.settings.python) as launcher:
        invocation = replace(invocation, launcher=launcher)
        steps = _StepsRunAtOnce(invocation, launcher, options)
        try:
            ends = run_chain(steps, options)
        except TextIsNotPreparedError:  # Only the export has shown the model's kind, and that is reused.
            options["task"] = LANGUAGE_MODEL
            ends = run_chain(steps, options)
        spec, verdict = steps.done[-1]
        for path in outputs:
            if not _is_for_the_model(path):
                write_out("verdict", ends.verdict, path, invocation)
            elif verdict.summary["accepted"]:
                write_out("model", ends.model, path, invocation)
            else:
                invocation.reporter.note(f"{path} is not written, since the model did not pass")
    return FinishedCheck(verdict, ends.model, spec.failure_message(verdict.summary))


@dataclass
class _StepsRunAtOnce:
    invocation: Invocation
    launcher: OneProcessLauncher
    options: Mapping[str, Any]
    done: list[tuple[Spec, Result]] = field(default_factory=list)

    def __call__(self, name: str, spec_class: type[Spec], /, **arguments: Any) -> str | None:
        if spec_class is BaselineSpec and "pipeline" not in self.options:  # There is no history to compare with.
            return None
        if spec_class is LoadTestSpec:  # The threads and memory that earlier stages left would be measured too.
            self.launcher.end_process()
        self.invocation.reporter.begin(name.rpartition(".")[2].replace("_", " "))
        with naming_arguments_as(_option_names(name, self.options)):
            spec = spec_class.build(arguments)
            earlier = [result.as_use(spec.COMMAND) for spec, result in self.done]
            result = perform(spec, replace(self.invocation, earlier_stages=earlier))
        self.done.append((spec, result))
        return result.uri


def _option_names(step: str, options: Mapping[str, Any]) -> Mapping[str, str]:
    return (
        {"model": "candidate"} if step == "quantize" and "candidate" in options else _OPTIONS_BY_ARGUMENT.get(step, {})
    )


def _given_options(values: Mapping[str, Any]) -> dict[str, Any]:
    for name in values:
        if name not in OPTIONS:
            similar = get_close_matches(name, OPTIONS, 1)
            raise InputError(f'"{name}" is no option of check' + (f'; did you mean "{similar[0]}"?' if similar else ""))
    parsed = {name: parse_argument(name, value, OPTIONS[name].annotation) for name, value in values.items()}
    given = {name: value for name, value in parsed.items() if value is not None}
    if not given.get("repair"):
        given.pop("repair", None)
    return given


def _refuse_mistakes(options: Mapping[str, Any], invocation: Invocation, outputs: Sequence[Path]) -> None:
    """Check every stage's arguments before the first runs, so that a misspelt limit does not cost a conversion."""

    def only_validate(name: str, spec_class: type[Spec], /, **arguments: Any) -> str:
        with naming_arguments_as(_option_names(name, options)):
            spec_class.build(arguments)
        return name

    run_chain(only_validate, options)
    limits = read_limits(options.get("limits"), invocation.store)
    if unmeasured := why_unmeasured(limits, options):
        raise InputError(f"limits has {', which '.join(unmeasured)}")
    inputs = {name: value for name, value in options.items() if Role.INPUT in OPTIONS[name].metadata}
    allowed = [*GateSpec.OUTPUT_SUFFIXES, *sorted(published_suffixes()), C_SOURCE]
    if "to_label" in options and Path(options["to_label"]).with_suffix(".html").absolute() in map(
        Path.absolute, outputs
    ):
        raise InputError("output is the page that goes with to_label; give one of them another name")
    for path in outputs:
        if path.suffix.lower() not in allowed or path.is_dir():
            raise InputError(f'output is "{path}"; it must be a file that ends in {" or ".join(allowed)}')
        refuse_to_overwrite_an_input(path, inputs)


def _is_for_the_model(path: Path) -> bool:
    return path.suffix.lower() in (*published_suffixes(), C_SOURCE)
