"""The way in for operators and commands: `perform` hands a spec to its action, or straight to the runner."""

from collections.abc import Callable
from typing import Any

from airflow_plugin.core.actions import (
    baseline,
    dataset,
    gate,
    log_to_mlflow,
    promote,
    prune,
    repair,
    rollback,
    serve,
    stop,
)
from airflow_plugin.core.delivery.destination import check_destination, format_asked_for_by
from airflow_plugin.core.execution.invocation import Invocation, Result
from airflow_plugin.core.execution.runner import run_stage
from airflow_plugin.core.specs.base import Spec
from airflow_plugin.core.specs.data import DatasetSpec
from airflow_plugin.core.specs.judging import BaselineSpec, GateSpec
from airflow_plugin.core.specs.keeping import MlflowSpec, PromoteSpec, PruneSpec, RollbackSpec
from airflow_plugin.core.specs.models import QuantizingSpec
from airflow_plugin.core.specs.repairing import RepairSpec
from airflow_plugin.core.specs.serving import ServeSpec, StopSpec

Action = Callable[[Any, Invocation], Result]

ACTIONS: dict[type[Spec], Action] = {
    DatasetSpec: dataset.perform,
    RepairSpec: repair.perform,
    BaselineSpec: baseline.perform,
    ServeSpec: serve.perform,
    StopSpec: stop.perform,
    GateSpec: gate.perform,
    PromoteSpec: promote.perform,
    RollbackSpec: rollback.perform,
    MlflowSpec: log_to_mlflow.perform,
    PruneSpec: prune.perform,
}


def perform(spec: Spec, invocation: Invocation) -> Result:
    if invocation.output:
        check_destination(spec, invocation.output)
        if isinstance(spec, QuantizingSpec) and not spec.format:
            spec = spec.model_copy(update={"format": format_asked_for_by([invocation.output])})
    action = ACTIONS.get(type(spec), run_stage)
    return action(spec, invocation)
