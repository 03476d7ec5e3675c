"""The .tosa file, a model compiled for an NPU. It can be checked and estimated, but not run."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from airflow_plugin.core.backends.format import FileClues, ModelFile, ModelFormat
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.documents.compilation import Compilation
from airflow_plugin.core.documents.model import ModelFacts
from airflow_plugin.core.job import Job

if TYPE_CHECKING:
    from airflow_plugin.core.backends.runtime import Runtime, RuntimeOptions


class TosaFormat(ModelFormat):
    name = "tosa"
    suffix = ".tosa"

    def recognises(self, clues: FileClues) -> bool:
        return clues.head[4:8] == b"TOSA"

    def open(self, path: Path, options: "RuntimeOptions") -> "Runtime":
        raise InputError("a .tosa file cannot be run here; give the model that it was compiled from")

    def compile_to_tosa(self, model: ModelFile, destination: Path, job: Job) -> None:
        shutil.copyfile(model.path, destination)

    def is_compilation_of(self, compilation: Compilation, evaluated: ModelFacts) -> bool | None:
        return None  # The file does not say what it was compiled from.


TOSA = TosaFormat()
