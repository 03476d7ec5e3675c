"""The way in for operators and commands: `perform` hands a spec to its action or to the runner."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from airflow_plugin.core.backends.format import FileClues
from airflow_plugin.core.backends.gguf.format import GGUF
from airflow_plugin.core.backends.hub.format import HUB
from airflow_plugin.core.backends.table import format_named, published_suffixes
from airflow_plugin.core.backends.tflite.format import C_SOURCE, TFLITE
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.documents.model import ModelFacts
from airflow_plugin.core.execution.invocation import Invocation, Result
from airflow_plugin.core.execution.runner import run_stage
from airflow_plugin.core.options.models import QUANTIZED_FORMATS, QuantizingSpec
from airflow_plugin.core.options.spec import Spec
from airflow_plugin.core.stages.evaluate.spec import EvaluateSpec
from airflow_plugin.core.stages.export.spec import ExportSpec
from airflow_plugin.core.stages.importance.spec import ImportanceSpec
from airflow_plugin.core.stages.table import SPECS
from airflow_plugin.core.store.artifact import ARTIFACT_PATH
from airflow_plugin.core.store.hub_models import names_a_repository, source_of
from airflow_plugin.core.store.inputs import stored_model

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
    names = [path.suffix.lower().replace(C_SOURCE, TFLITE.suffix).removeprefix(".") for path in outputs]
    return next((name for name in names if name in QUANTIZED_FORMATS), None)


def refuse_to_overwrite_an_input(path: Path, inputs: Mapping[str, str]) -> None:
    for name, input_path in inputs.items():
        if path.exists() and os.path.exists(input_path) and path.samefile(input_path):
            raise InputError(f"output is the same file as {name}; choose another, so that nothing is lost")


def _allowed_suffixes(spec: Spec) -> list[str]:
    if not spec.output_formats():
        return list(spec.OUTPUT_SUFFIXES)
    suffixes = [format_named(name).suffix for name in spec.output_formats()]
    return [*filter(None, suffixes), *[C_SOURCE] * (TFLITE.suffix in suffixes), _FOLDER]


def _known_suffixes() -> set[str]:
    return {suffix for spec in SPECS.values() for suffix in spec.OUTPUT_SUFFIXES} | published_suffixes() | {C_SOURCE}


def perform(spec: Spec, invocation: Invocation) -> Result:
    if invocation.output:
        check_destination(spec, invocation.output)
        if isinstance(spec, QuantizingSpec) and not spec.format:
            spec = spec.model_copy(update={"format": format_asked_for_by([invocation.output])})
    argument = "reference" if isinstance(spec, EvaluateSpec) else "model"
    export = _export_if_from_the_hub(spec, argument, invocation)
    spec = spec.model_copy(update={argument: export.uri}) if export else spec
    if isinstance(spec, QuantizingSpec):
        spec = _with_importance(_with_the_mode_that_suits(spec, invocation), invocation)
    action = f"{__package__}.{spec.stage()}.action"
    result: Result = (import_module(action).perform if find_spec(action) else run_stage)(spec, invocation)
    origin = (export or result).inputs.get("model")
    if source := source_of(origin.uri if origin else None):
        return replace(result, summary=result.summary | {"source": source.to_json()})
    return result


def _export_if_from_the_hub(spec: Spec, argument: str, invocation: Invocation) -> Result | None:
    """Only `export` loads such a model, so that every other stage shares its one result."""
    model = None if isinstance(spec, ExportSpec) else spec.inputs().get(argument)
    if model and (names_a_repository(model) or HUB.recognises(FileClues(Path(model).expanduser()))):
        headed_for = getattr(spec, "format", None) or format_asked_for_by([Path(spec.inputs().get("candidate", ""))])
        untrusted = ["model"] * (argument in invocation.untrusted)
        export = ExportSpec.build({"model": model, "format": "native", "headed_for": headed_for})
        return perform(export, replace(invocation, output=None, untrusted=untrusted))
    return None


def _with_the_mode_that_suits(spec: QuantizingSpec, invocation: Invocation) -> QuantizingSpec:
    is_chosen = "mode" in spec.model_fields_set or spec.keep_float or getattr(spec, "recipe", None)
    if is_chosen or not (model := stored_model(spec.model, invocation.store)):
        return spec
    facts = model.read_document(ModelFacts)
    mode = facts.card.mode if facts.card and not facts.structure.quantized else None
    return spec.model_copy(update={"mode": mode}) if mode else spec


def _with_importance(spec: QuantizingSpec, invocation: Invocation) -> QuantizingSpec:
    """Measuring it takes far longer than quantising, so it is stored by itself."""
    model = stored_model(spec.model, invocation.store) if spec.calibration else None
    is_gguf = model.manifest.summary["format"] == GGUF.name if model else spec.model.lower().endswith(GGUF.suffix)
    if not (spec.calibration and is_gguf) or ARTIFACT_PATH.search(spec.calibration):
        return spec
    importance = run_stage(
        ImportanceSpec(model=spec.model, calibration=spec.calibration), replace(invocation, output=None)
    )
    return spec.model_copy(update={"calibration": importance.uri})
