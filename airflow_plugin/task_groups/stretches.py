"""The stretches that most pipelines share, each as one call."""

from dataclasses import dataclass
from typing import Any

from airflow.sdk import BaseOperator, TaskGroup, XComArg

from airflow_plugin.airflow_names import AirflowFailException
from airflow_plugin.core.chain import compare_models
from airflow_plugin.core.check_options import SCORING
from airflow_plugin.core.options.spec import Spec
from airflow_plugin.core.stages.evaluate.spec import EvaluateSpec
from airflow_plugin.core.stages.record.spec import RecordSpec
from airflow_plugin.core.stages.serve.spec import ServerOptions, ServeSpec
from airflow_plugin.operators import (
    OPERATORS,
    JoinRecordingsOperator,
    LoadTestOperator,
    RecordOutputsOperator,
    StartServerOperator,
    StopServerOperator,
)
from airflow_plugin.operators.base import Arg
from airflow_plugin.operators.parameters import storable

_FOR_EVERY_TASK = ("python", "queue", "executor", "executor_config", "on_failure_callback", "retries")
"""These say where a task runs and what happens if it fails, so a group gives them to each of its tasks."""


class _ListShards(BaseOperator):
    """A count that is known only at run time, as something to map over."""

    template_fields = ("shards",)

    def __init__(self, *, shards: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shards = storable(shards)

    def execute(self, context: Any) -> list[int]:
        if not str(self.shards).isdecimal() or int(self.shards) < 1:
            raise AirflowFailException(f"shards is {self.shards!r}, but it should be a whole number from 1")
        return list(range(int(self.shards)))


def _group(group_id: str, arguments: dict[str, Any]) -> TaskGroup:
    shared: Any = {name: arguments[name] for name in _FOR_EVERY_TASK if name in arguments}
    return TaskGroup(group_id, default_args=shared)


def record_in_shards(
    *, model: Arg[str], dataset: Arg[str], shards: Arg[int], group_id: str = "record", **arguments: Any
) -> XComArg:
    """Record in mapped tasks, and return the joined recording. Other arguments go to RecordOutputsOperator."""
    with _group(group_id, arguments):
        indexes: list[int] | XComArg
        if isinstance(shards, int):
            indexes = list(range(shards))
        else:
            indexes = _ListShards(task_id="list_shards", shards=shards).output
        arguments |= {"model": model, "dataset": dataset, "shard_count": shards}
        shared = {name: storable(value) for name, value in arguments.items()}
        shard_task = RecordOutputsOperator.partial(task_id="shard", **shared)
        return JoinRecordingsOperator(task_id="join", shards=shard_task.expand(shard_index=indexes).output).output


@dataclass(frozen=True)
class Evaluated:
    evaluation: XComArg
    baseline_evaluation: XComArg
    """Against the last promoted model, or None at run time if there is no other such model."""
    recording: XComArg
    """The candidate's."""


def evaluate_models(
    *,
    reference: Arg[str],
    candidate: Arg[str],
    dataset: Arg[str],
    shards: Arg[int] = None,
    pipeline: Arg[str] = None,
    target: Arg[str] = None,
    group_id: str = "quality",
    **arguments: Any,
) -> Evaluated:
    """Record both models and compare them. Other arguments go to EvaluateQuantizationOperator.

    `ignore` goes to the recordings too, and what describes the task to the comparison with the promoted model.
    """

    def add_task(name: str, spec_class: type[Spec], /, **given: Any) -> XComArg:
        task_id = name.rpartition(".")[2]
        if spec_class is RecordSpec and shards is not None:
            return record_in_shards(shards=shards, group_id=task_id, **given)
        output: XComArg = OPERATORS[spec_class](
            task_id=task_id, **given | (arguments if spec_class is EvaluateSpec else {})
        ).output
        return output

    options = {name: value for name, value in arguments.items() if name in SCORING} | {"pipeline": pipeline}
    options |= {} if target is None else {"target": target}
    with _group(group_id, arguments):
        recording, evaluation, baseline_evaluation = compare_models(
            add_task, options, reference, lambda: candidate, dataset
        )
    return Evaluated(evaluation, baseline_evaluation, recording)


def serve_and_load_test(
    *,
    model: Arg[str],
    dataset: Arg[str] = None,
    after: Evaluated | None = None,
    group_id: str = "serving",
    **arguments: Any,
) -> XComArg:
    """Start a server, load it and stop it, and return the load test, which a gate should judge.

    With `after`, the test waits until the evaluation has freed the machine, and checks every answer against the
    candidate's recording. Other arguments go to StartServerOperator if it has them, or else to LoadTestOperator.
    """
    server_arguments = {name: arguments.pop(name) for name in list(arguments) if name in ServeSpec.model_fields}
    if "baseline_model" in arguments:  # The load test serves that one itself, and must do so alike.
        arguments |= {name: value for name, value in server_arguments.items() if name in ServerOptions.model_fields}
    arguments = {"fail_if_invalid": False, "recording": after.recording if after else None} | arguments
    with _group(group_id, arguments):
        start = StartServerOperator(task_id="start_server", model=model, **server_arguments)
        test = LoadTestOperator(task_id="load_test", endpoint=start.output, dataset=dataset, **arguments)
        test >> StopServerOperator(task_id="stop_server", endpoint=start.output).as_teardown(setups=start)
    if after:
        start.set_upstream([after.evaluation, after.baseline_evaluation])
    return test.output
