"""Taking the chain's steps at once, for the command and for Python."""

import contextlib
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from airflow_plugin.core.backends.table import published_suffixes
from airflow_plugin.core.backends.tflite.format import C_SOURCE, TFLITE
from airflow_plugin.core.base.errors import InputError, naming_arguments_as
from airflow_plugin.core.base.host import usable_cores
from airflow_plugin.core.chain import run_chain, why_unmeasured
from airflow_plugin.core.check_options import OPTIONS, option_names, refuse_unknown_options
from airflow_plugin.core.documents.model import LANGUAGE_MODEL
from airflow_plugin.core.documents.target import TFLITE_MICRO
from airflow_plugin.core.execution.invocation import AirflowRun, Invocation, Result
from airflow_plugin.core.execution.launcher import Launcher, OneProcessLauncher
from airflow_plugin.core.execution.runner import write_out
from airflow_plugin.core.history.nights import History
from airflow_plugin.core.options.scoring import NightSpec
from airflow_plugin.core.options.spec import Role, Spec, parse_argument
from airflow_plugin.core.stages.baseline.spec import BaselineSpec
from airflow_plugin.core.stages.dataset.action import TextIsNotPreparedError
from airflow_plugin.core.stages.export.spec import ExportSpec
from airflow_plugin.core.stages.gate.limits_file import read_limits
from airflow_plugin.core.stages.gate.spec import GateSpec
from airflow_plugin.core.stages.load_test.spec import LoadTestSpec
from airflow_plugin.core.stages.performing import format_asked_for_by, perform, refuse_to_overwrite_an_input
from airflow_plugin.core.stages.quantize.spec import QuantizeSpec
from airflow_plugin.core.stages.sample.spec import SampleSpec
from airflow_plugin.core.store.inputs import refuse_if_absent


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
    for name in ("dataset", "unlabelled", "calibration", "labels"):  # Data that is missing ends the night's pass too.
        if name in options:
            refuse_if_absent(name, options[name], invocation.store)
    with _StepsRunAtOnce(invocation, options) as steps:
        invocation = steps.invocation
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


class _StepsRunAtOnce(contextlib.ExitStack):
    """The stages take turns in one process. Only the reference is recorded in another, while the model is quantised."""

    def __init__(self, invocation: Invocation, options: Mapping[str, Any]) -> None:
        super().__init__()
        self._launcher = self.enter_context(OneProcessLauncher(invocation.store.settings.python))
        self.invocation, self._options = replace(invocation, launcher=self._launcher), options
        self.done: list[tuple[Spec, Result]] = []
        self._recording: Future[tuple[Spec, Result]] | None = None

    def __call__(self, name: str, spec_class: type[Spec], /, **arguments: Any) -> Any:
        if spec_class is BaselineSpec and "pipeline" not in self._options:  # There is no history to compare with.
            return None
        if spec_class is LoadTestSpec:  # The threads and memory that earlier stages left would be measured too.
            self._launcher.end_process()
        if name == "quality.record_reference" and self._leaves_a_core_idle():
            self._recording = self._start_aside(spec_class.build(arguments))
            return self._recording
        if self._recording and spec_class is not QuantizeSpec:
            self.invocation.reporter.begin("record reference")
            self.done.append(self._recording.result())
            self._recording = None
        self.invocation.reporter.begin(name.rpartition(".")[2].replace("_", " "))
        arguments = {key: item.result()[1].uri if isinstance(item, Future) else item for key, item in arguments.items()}
        with naming_arguments_as(option_names(name, self._options)):
            spec = spec_class.build(arguments)
            earlier = [result.as_use(spec.COMMAND) for spec, result in self.done]
            result = perform(spec, replace(self.invocation, earlier_stages=earlier))
        self.done.append((spec, result))
        return result.uri

    def _leaves_a_core_idle(self) -> bool:
        """A quantiser does, if it has work to do. A repair times its trials, and so needs the machine to itself."""
        is_new = any(not result.reused for spec, result in self.done if isinstance(spec, ExportSpec | SampleSpec))
        return is_new and self._options.keys().isdisjoint(["candidate", "repair"]) and usable_cores().number > 1

    def _start_aside(self, spec: Spec) -> Future[tuple[Spec, Result]]:
        launcher = Launcher(self.invocation.store.settings.python)
        invocation = replace(self.invocation, launcher=launcher, reporter=self.invocation.reporter.for_another_stage())
        future = self.enter_context(ThreadPoolExecutor(1)).submit(lambda: (spec, perform(spec, invocation)))

        @self.callback
        def end_it() -> None:  # Its process may not have started yet.
            while not wait([future], timeout=0.05).done:
                launcher.kill()

        return future


def _given_options(values: Mapping[str, Any]) -> dict[str, Any]:
    refuse_unknown_options(values)
    parsed = {name: parse_argument(name, value, OPTIONS[name].annotation) for name, value in values.items()}
    given = {name: value for name, value in parsed.items() if value is not None}
    if not given.get("repair"):
        given.pop("repair", None)
    return given


def _refuse_mistakes(options: Mapping[str, Any], invocation: Invocation, outputs: Sequence[Path]) -> None:
    """Check every stage's arguments before the first runs, so that a misspelt limit does not cost a conversion."""

    def only_validate(name: str, spec_class: type[Spec], /, **arguments: Any) -> str:
        with naming_arguments_as(option_names(name, options)):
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
