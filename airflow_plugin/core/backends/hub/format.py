"""A folder in the layout of the Hugging Face Hub. It becomes an .onnx or a .tflite before anything else is done."""

import re
from pathlib import Path

from airflow_plugin.core.backends.format import FileClues, ModelFile, ModelFormat
from airflow_plugin.core.backends.onnx.format import ONNX
from airflow_plugin.core.backends.tflite.format import TFLITE
from airflow_plugin.core.job import Job
from airflow_plugin.core.store.hub_models import WEIGHTS
from airflow_plugin.core.store.listing import list_files

_CAUSAL = re.compile(rb'"architectures"\s*:\s*\[\s*"\w+(ForCausalLM|LMHeadModel)"')


class HubFormat(ModelFormat):
    name = "hub"
    suffix = ""
    title = "Hugging Face folder"
    exports_to = (ONNX.name, TFLITE.name)
    quantizes_to = ONNX.quantizes_to | TFLITE.quantizes_to

    def recognises(self, clues: FileClues) -> bool:
        has_weights = any(any(clues.path.glob(patterns[0])) for patterns in WEIGHTS)
        return has_weights and (clues.path / "config.json").is_file()

    def files(self, path: Path) -> dict[str, Path]:
        return {name: path / name for name in list_files(path)[1]}

    def export_target(self, asked_for: str, headed_for: str | None = None) -> str:
        """Neither of its two formats converts to the other."""
        return super().export_target(TFLITE.name if (asked_for, headed_for) == ("native", TFLITE.name) else asked_for)

    def runnable(
        self, model: ModelFile, job: Job, target: ModelFormat | None = None, loop_batch_size: int | None = None
    ) -> ModelFile:
        from airflow_plugin.core.backends.hub.exporting import export_from_folder

        return export_from_folder(model.path, TFLITE if target is TFLITE else ONNX, job)

    def is_causal(self, path: Path) -> bool:
        """Tell whether the folder holds a language model that predicts the next token."""
        return _CAUSAL.search((path / "config.json").read_bytes()) is not None


HUB = HubFormat()
