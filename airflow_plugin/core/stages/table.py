"""Every stage that has a command of the usual form, in the order of the pipeline."""

import importlib

from airflow_plugin.core.options.spec import Spec
from airflow_plugin.core.stages.dataset.spec import DatasetSpec, FittedDatasetSpec
from airflow_plugin.core.stages.importance.spec import ImportanceSpec

_COMMANDS = [
    "dataset", "sample", "export", "preflight", "quantize", "repair", "record", "join", "evaluate", "baseline", "speed",
    "serve", "load-test", "compile", "gate", "compare", "promote", "rollback", "log-to-mlflow", "prune",
]  # fmt: skip


def _spec_of(command: str) -> type[Spec]:
    module = importlib.import_module(f"{__package__}.{command.replace('-', '_')}.spec")
    found: type[Spec] = next(each for each in vars(module).values() if getattr(each, "COMMAND", None) == command)
    return found


SPECS = {command: _spec_of(command) for command in _COMMANDS}


def stored_spec_class(command: str) -> type[Spec]:
    """Return the class of the arguments in a manifest, which are those that the stage itself was given."""
    own: dict[str, type[Spec]] = {DatasetSpec.COMMAND: FittedDatasetSpec, ImportanceSpec.COMMAND: ImportanceSpec}
    return own.get(command) or SPECS[command]
