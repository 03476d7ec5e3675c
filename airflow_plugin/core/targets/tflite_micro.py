"""TFLite Micro's own interpreter, built for this machine. It holds Python's lock and can abort, so workers run it."""

from pathlib import Path

from airflow_plugin.core.backends.format import ModelFile
from airflow_plugin.core.backends.runtime import PackedModel, Runtime, RuntimeOptions
from airflow_plugin.core.backends.tflite import micro_operators
from airflow_plugin.core.backends.tflite.format import TFLITE
from airflow_plugin.core.backends.tflite.runtime import LiteRtRuntime
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.libraries import library_versions
from airflow_plugin.core.base.tools import require_modules
from airflow_plugin.core.base.wording import option
from airflow_plugin.core.documents.target import MODES_OF_TFLITE_MICRO, TFLITE_MICRO, TargetFacts
from airflow_plugin.core.targets.link import Link, LocalPipes
from airflow_plugin.core.targets.runtime import TargetRuntime
from airflow_plugin.core.targets.target import Target

_ENGINE = Path(micro_operators.__file__).with_name("micro_engine.py")


class TfliteMicro(Target):
    modes = MODES_OF_TFLITE_MICRO

    def __init__(self) -> None:
        super().__init__()
        require_modules("tflite_micro")
        self.identity = library_versions([TFLITE_MICRO]) or {TFLITE_MICRO: "of an unknown version"}

    def open(self, model: ModelFile, options: RuntimeOptions) -> Runtime:
        on_host, content = _on_host(model, options.signature), model.path.read_bytes()
        operators = on_host.graph.operator_kinds
        micro_operators.refuse_lacking(operators)
        if (mode := on_host.structure().mode) not in (None, *self.modes):
            raise InputError(f"TFLite Micro has no kernels for mode {mode}; quantise the model in mode int8 or int16")
        weights = [kind for layer in on_host.graph.layers() for kind, _ in on_host.graph.weights_of(layer).values()]
        if "uint8" in weights:
            raise InputError("TFLite Micro has no kernels for uint8 weights; quantise the float model in mode int8")
        packed = PackedModel(_ENGINE, content, {**on_host.places(), "has_resources": on_host.graph.has_resources})
        facts = TargetFacts(name=TFLITE_MICRO, identity=self.identity, flash_bytes=len(content), operators=operators)
        return TargetRuntime(on_host, packed, lambda: self._owning(Link(LocalPipes(), "TFLite Micro")), facts)

    def refuse_if_unfit(self, model: ModelFile, signature: str | None) -> None:
        micro_operators.refuse_lacking(_on_host(model, signature).graph.operator_kinds)


def _on_host(model: ModelFile, signature: str | None) -> LiteRtRuntime:
    if model.format is not TFLITE:
        remedy = f"add {option('format', TFLITE.name)}"
        raise InputError(f"TFLite Micro runs only a .tflite, and this is {model.format.description}; {remedy}")
    return LiteRtRuntime(model.path, RuntimeOptions(signature, kernels="builtin"))
