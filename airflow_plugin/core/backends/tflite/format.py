"""The .tflite file, which LiteRT runs on devices. It is what a TensorFlow model ships as."""

from pathlib import Path
from typing import TYPE_CHECKING

from airflow_plugin.core.backends.format import TUNING_MARK, FileClues, ModelFile, ModelFormat, Quantizer, Quantizing

if TYPE_CHECKING:
    from airflow_plugin.core.backends.passes.graph import EditableGraph
    from airflow_plugin.core.backends.runtime import Runtime, RuntimeOptions

C_SOURCE = ".cc"
"""The extension of an output that holds a .tflite as C++."""


class TfliteFormat(ModelFormat):
    name = "tflite"
    suffix = ".tflite"
    published_file = "model.tflite"
    runtime_options = ("kernels", "delegate")
    device_runtimes = ("ai-edge-litert", "tflite-runtime")
    exports_to = ("tflite",)
    quantizes_to = {"tflite": ("int8", "weights")}

    def recognises(self, clues: FileClues) -> bool:
        return clues.head[4:8] == b"TFL3"

    def open(self, path: Path, options: "RuntimeOptions") -> "Runtime":
        from airflow_plugin.core.backends.tflite.runtime import LiteRtRuntime

        return LiteRtRuntime(path, options)

    def quantizer(self, model: ModelFile, request: Quantizing) -> Quantizer:
        from airflow_plugin.core.backends.tflite.quantizer import TfliteQuantizer

        return TfliteQuantizer(model, request)

    def editable(self, path: Path) -> "EditableGraph":
        from airflow_plugin.core.backends.tflite.editable import EditableTflite

        return EditableTflite(path)

    def write_tuning_mark(self, path: Path, mark: str) -> None:
        from airflow_plugin.core.backends.tflite.edits import add_metadata

        add_metadata(path, TUNING_MARK, mark.encode())

    def read_tuning_mark(self, path: Path) -> str:
        from airflow_plugin.core.backends.tflite.edits import read_metadata

        return (read_metadata(path, TUNING_MARK) or b"").decode("latin-1")


TFLITE = TfliteFormat()
