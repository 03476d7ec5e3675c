"""The way in for operators and commands: `perform` hands a spec to its action or to the runner."""

import os
from collections.abc import Iterable, Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from airflow_plugin.core.backends.table import format_named, published_suffixes
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.execution.invocation import Invocation, Result
from airflow_plugin.core.execution.runner import run_stage
from airflow_plugin.core.options.models import QUANTIZED_FORMATS, QuantizingSpec
from airflow_plugin.core.options.spec import Spec
from airflow_plugin.core.stages.table import SPECS

_FOLDER = ""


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
    action = f"{__package__}.{spec.stage()}.action"
    result: Result = (import_module(action).perform if find_spec(action) else run_stage)(spec, invocation)
    return result
