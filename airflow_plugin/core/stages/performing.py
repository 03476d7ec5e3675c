"""The way in for operators and commands: `perform` hands a spec to its action or to the runner."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from airflow_plugin.core.backends.table import format_named, published_suffixes
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.execution.invocation import Invocation, Result
from airflow_plugin.core.execution.runner import run_stage
from airflow_plugin.core.options.models import QUANTIZED_FORMATS, QuantizingSpec
from airflow_plugin.core.options.spec import Spec
from airflow_plugin.core.stages.baseline import action as baseline
from airflow_plugin.core.stages.baseline.spec import BaselineSpec
from airflow_plugin.core.stages.dataset import action as dataset
from airflow_plugin.core.stages.dataset.spec import DatasetSpec
from airflow_plugin.core.stages.gate import action as gate
from airflow_plugin.core.stages.gate.spec import GateSpec
from airflow_plugin.core.stages.log_to_mlflow import action as log_to_mlflow
from airflow_plugin.core.stages.log_to_mlflow.spec import MlflowSpec
from airflow_plugin.core.stages.promote import action as promote
from airflow_plugin.core.stages.promote.spec import PromoteSpec
from airflow_plugin.core.stages.prune import action as prune
from airflow_plugin.core.stages.prune.spec import PruneSpec
from airflow_plugin.core.stages.repair import action as repair
from airflow_plugin.core.stages.repair.spec import RepairSpec
from airflow_plugin.core.stages.rollback import action as rollback
from airflow_plugin.core.stages.rollback.spec import RollbackSpec
from airflow_plugin.core.stages.serve import action as serve
from airflow_plugin.core.stages.serve.spec import ServeSpec
from airflow_plugin.core.stages.stop import action as stop
from airflow_plugin.core.stages.stop.spec import StopSpec
from airflow_plugin.core.stages.table import SPECS

_FOLDER = ""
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


def check_destination(spec: Spec, path: Path) -> None:
    allowed = _allowed_suffixes(spec)
    suffix = path.suffix.lower()
    if path.is_dir() or suffix not in _known_suffixes():  # So "model.v2" names a folder.
        suffix = _FOLDER
    if suffix not in allowed:
        choices = " or ".join(f"end in {option}" if option else "be a folder" for option in allowed)
        raise InputError(f'output is "{path}"; it must {choices}')
    if suffix != _FOLDER:
        refuse_to_overwrite_an_input(path, spec.inputs())


def format_asked_for_by(outputs: Iterable[Path]) -> str | None:
    """Return the format to quantise to, if an output's name tells it."""
    names = [path.suffix.lower().removeprefix(".") for path in outputs]
    return next((name for name in names if name in QUANTIZED_FORMATS), None)


def refuse_to_overwrite_an_input(path: Path, inputs: Mapping[str, str]) -> None:
    for name, input_path in inputs.items():
        if path.exists() and os.path.exists(input_path) and path.samefile(input_path):
            raise InputError(f"output is the same file as {name}; choose another, so that nothing is lost")


def _allowed_suffixes(spec: Spec) -> list[str]:
    if not spec.output_formats():
        return list(spec.OUTPUT_SUFFIXES)
    suffixes = [format_named(name).suffix for name in spec.output_formats()]
    return [*filter(None, suffixes), _FOLDER]


def _known_suffixes() -> set[str]:
    return {suffix for spec in SPECS.values() for suffix in spec.OUTPUT_SUFFIXES} | published_suffixes()


def perform(spec: Spec, invocation: Invocation) -> Result:
    if invocation.output:
        check_destination(spec, invocation.output)
        if isinstance(spec, QuantizingSpec) and not spec.format:
            spec = spec.model_copy(update={"format": format_asked_for_by([invocation.output])})
    action = ACTIONS.get(type(spec), run_stage)
    return action(spec, invocation)
