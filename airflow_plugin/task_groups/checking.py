"""The chain from a model and data to a verdict, as a DAG's tasks."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from inspect import signature
from typing import TYPE_CHECKING, Any, cast

from airflow.sdk import BaseOperator, TaskGroup, XComArg

from airflow_plugin import operators
from airflow_plugin.airflow_names import AirflowSkipException
from airflow_plugin.core.backends.tensorflow.format import SAVED_MODEL
from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.chain import run_chain
from airflow_plugin.core.check_options import OPTIONS, option_names, refuse_unknown_options
from airflow_plugin.core.options.spec import Spec
from airflow_plugin.core.stages.baseline.spec import BaselineSpec
from airflow_plugin.core.stages.evaluate.spec import EvaluateSpec
from airflow_plugin.core.stages.export.spec import ExportSpec
from airflow_plugin.core.stages.load_test.spec import LOAD_TEST_POOL, LoadTestSpec
from airflow_plugin.core.stages.preflight.spec import PreflightSpec
from airflow_plugin.core.stages.quantize.spec import QuantizeSpec
from airflow_plugin.core.stages.record.spec import RecordSpec
from airflow_plugin.core.stages.repair.spec import RepairSpec, RepairSwitch
from airflow_plugin.core.stages.speed.spec import SpeedSpec
from airflow_plugin.notifications import notify_verdict
from airflow_plugin.operators.base import Arg, StageOperator
from airflow_plugin.operators.parameters import storable
from airflow_plugin.task_groups.stretches import Evaluated, record_in_shards, serve_and_load_test

if TYPE_CHECKING:
    from airflow_plugin.core.execution.invocation import Invocation, Result

_ARGUMENTS_OF_ANY_TASK = {
    name for kind in (BaseOperator, StageOperator) for name in signature(kind.__init__).parameters
} | {"default_args"}


@dataclass(frozen=True)
class Checked:
    model: XComArg
    verdict: XComArg
    """The judged model and the gate's result, as PromoteModelOperator takes them."""


def check_model(
    *,
    model: Arg[str],
    dataset: Arg[str] = None,
    calibration: Arg[str] = None,
    candidate: Arg[str] = None,
    repair: Arg[bool] = None,
    shards: Arg[int] = None,
    server_tasks: bool = False,
    notifier: Callable[[Any], None] | None = None,
    task_arguments: Mapping[str, Mapping[str, Any]] | None = None,
    group_id: str | None = "check",
    **options: Any,
) -> Checked:
    """Add the tasks that do what `quantgate check` does. It takes that command's options, such as `max_accuracy_drop`.

    Any other argument, such as `python`, `queue` or `retries`, goes to every task.

    :param shards: Record each model in this many mapped tasks.
    :param server_tasks: Start and stop the load test's server in tasks of their own, as a standing server needs.
    :param notifier: An Airflow notifier that is told of every verdict, and of a task that fails before there is one.
    :param task_arguments: Further arguments for single tasks, as in `{"quantize": {"queue": "large"}}`.
    :param group_id: The group that the tasks' ids begin with, or None for no group.
    """
    options |= {"model": model, "dataset": dataset, "calibration": calibration, "candidate": candidate}
    options["repair"] = None if repair is False else repair
    given = {name: value for name, value in options.items() if name in OPTIONS and value is not None}
    for_every_task = {name: value for name, value in options.items() if name not in OPTIONS}
    refuse_unknown_options(for_every_task.keys() - _ARGUMENTS_OF_ANY_TASK)
    steps = _StepsAsTasks(given, repair, shards, server_tasks, for_every_task, dict(task_arguments or {}))
    with TaskGroup(group_id) if group_id else contextlib.nullcontext():
        ends = run_chain(steps, given)
    if notifier:
        _add_callback(ends.verdict.operator, "on_success_callback", notify_verdict(notifier))
        for task in steps.tasks():
            _add_callback(task, "on_failure_callback", notify_verdict(notifier))
    if unknown := set(steps.task_arguments) - set(steps.names):
        raise InputError(f"task_arguments names {quoted(sorted(unknown))}, but the tasks are {quoted(steps.names, 20)}")
    return Checked(ends.model, ends.verdict)


def _add_callback(task: Any, name: str, callback: Callable[[Any], None]) -> None:
    """The team's own callbacks stay, whether they came from an argument or from default_args."""
    own = getattr(task, name) or []
    setattr(task, name, [*(own if isinstance(own, list | tuple) else [own]), callback])


class _PrepareSplitOperator(operators.PrepareDatasetOperator):
    """One side of a repair's split. Only the run may know if there is a repair, and without one nothing is split."""

    custom_operator_name = operators.PrepareDatasetOperator.__name__
    template_fields = (*operators.PrepareDatasetOperator.template_fields, "repair")

    def __init__(self, *, repair: Arg[bool], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.repair = storable(repair)

    def _spec_from(self, given: Mapping[str, Any]) -> Spec:
        if RepairSwitch.build({"enabled": self.repair}).enabled:
            return super()._spec_from(given)
        if given["split"] == "tuning":
            raise AirflowSkipException("repair is off")
        return super()._spec_from({**given, "split": None, "tuning_share": None, "group_by": None, "seed": None})


class _ExportAndConvertOperator(operators.ExportModelOperator):
    """While TensorFlow is loaded, it also makes the next task's result, which that task then finds in the store."""

    custom_operator_name = operators.ExportModelOperator.__name__

    def _run(self, spec: Spec, invocation: "Invocation") -> "Result":
        from airflow_plugin.core.execution.launcher import OneProcessLauncher

        with OneProcessLauncher(invocation.store.settings.python) as launcher:
            invocation = replace(invocation, launcher=launcher)
            result = super()._run(spec, invocation)
            if isinstance(spec, ExportSpec) and not result.reused and result.summary["format"] == SAVED_MODEL.name:
                shared = spec.model_dump(include={"dataset", "signature", "ignore"})
                in_float = {"model": result.uri, "format": spec.headed_for or "auto", **shared}
                with contextlib.suppress(InputError):  # That task meets the same fault, and reports it.
                    super()._run(ExportSpec.build(in_float), invocation)
            return result


@dataclass
class _StepsAsTasks:
    options: Mapping[str, Any]
    repair: Arg[bool]
    shards: Arg[int]
    server_tasks: bool
    for_every_task: dict[str, Any]
    task_arguments: dict[str, Mapping[str, Any]]
    names: list[str] = field(default_factory=list)
    _groups: dict[str, TaskGroup] = field(default_factory=dict)
    _evaluations: list[XComArg] = field(default_factory=list)
    _first_task: Any = None
    _preflight: XComArg | None = None
    _speed: XComArg | None = None

    def tasks(self) -> list[Any]:
        """Return all that were added, with those of the shards and the server. A DAG lists them in that order."""
        tasks: list[Any] = self._first_task.dag.tasks
        return tasks[tasks.index(self._first_task) :]

    def __call__(self, name: str, spec_class: type[Spec], /, **arguments: Any) -> XComArg:
        group, _, task_id = name.rpartition(".")
        self.names.append(task_id)
        arguments = {name: value for name, value in arguments.items() if value is not None} | self.for_every_task
        arguments |= self.task_arguments.get(task_id, {})
        count_before = len(self.tasks()) if self._first_task else 0
        if group and group not in self._groups:
            self._groups[group] = TaskGroup(group)
        with self._groups.get(group) or contextlib.nullcontext():
            output = self._add_task(task_id, spec_class, arguments)
        self._first_task = self._first_task or cast(Any, output).operator
        if spec_class in (EvaluateSpec, BaselineSpec):
            self._evaluations.append(output)
        self._put_in_order(spec_class, output, added=self.tasks()[count_before:])
        return output

    def _put_in_order(self, spec_class: type[Spec], output: XComArg, added: list[Any]) -> None:
        """The long stages wait for the preflight, and whatever measures time has the machine to itself."""
        if spec_class in (QuantizeSpec, RepairSpec, RecordSpec) and self._preflight:
            added[0].set_upstream(self._preflight)
        elif spec_class in (SpeedSpec, LoadTestSpec):
            added[0].set_upstream([self._speed] if self._speed else self._evaluations)
        if spec_class is PreflightSpec:
            self._preflight = output
        elif spec_class is SpeedSpec:
            self._speed = output

    def _add_task(self, task_id: str, spec_class: type[Spec], arguments: dict[str, Any]) -> XComArg:
        operator = operators.OPERATORS[spec_class]
        if spec_class is RecordSpec and self.shards is not None:
            return record_in_shards(shards=self.shards, group_id=task_id, **arguments)
        if spec_class is LoadTestSpec:
            return self._add_load_test(task_id, {"pool": LOAD_TEST_POOL} | arguments)
        if spec_class is RepairSpec:
            arguments |= {"enabled": self.repair, "trigger_rule": "none_failed"}  # The tuning data may be skipped.
        elif task_id == "export":
            operator = _ExportAndConvertOperator
        elif "split" in arguments:
            operator, arguments["repair"] = _PrepareSplitOperator, self.repair
        task = operator(task_id=task_id, **arguments)
        task.names_in_messages = option_names(task_id, self.options)
        output: XComArg = task.output
        return output

    def _add_load_test(self, task_id: str, arguments: dict[str, Any]) -> XComArg:
        if self.server_tasks:
            del arguments["baseline_model"]  # A standing server's latency says nothing beside a local one's.
            evaluation, baseline_evaluation = self._evaluations
            evaluated = Evaluated(evaluation, baseline_evaluation, arguments.pop("recording"))
            return serve_and_load_test(after=evaluated, **arguments)
        return operators.LoadTestOperator(task_id=task_id, **arguments).output
