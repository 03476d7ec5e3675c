"""The .tosa file, a model compiled for an NPU. It can be checked and estimated, but not run."""

from pathlib import Path
from typing import TYPE_CHECKING

from airflow_plugin.core.backends.format import FileClues, ModelFormat
from airflow_plugin.core.base.errors import InputError

if TYPE_CHECKING:
    from airflow_plugin.core.backends.runtime import Runtime, RuntimeOptions


class TosaFormat(ModelFormat):
    name = "tosa"
    suffix = ".tosa"

    def recognises(self, clues: FileClues) -> bool:
        return clues.head[4:8] == b"TOSA"

    def open(self, path: Path, options: "RuntimeOptions") -> "Runtime":
        raise InputError("a .tosa file cannot be run here; give the model that it was compiled from")


TOSA = TosaFormat()
