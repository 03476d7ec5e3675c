"""Keras's two files, .keras and the older .h5. Both become a SavedModel before anything else is done with them."""

import abc
import json
import zipfile
from pathlib import Path

from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.formats.model_format import FileClues, ModelFile, ModelFormat
from airflow_plugin.core.formats.saved_model import SAVED_MODEL
from airflow_plugin.core.specs.models import ExportSpec
from airflow_plugin.core.wording.errors import InputError, first_line


class _KerasFormat(ModelFormat):
    exports_to = SAVED_MODEL.exports_to

    @abc.abstractmethod
    def _keras_version(self, path: Path) -> str:
        """Return the version of the Keras that wrote the file. Keras 3 cannot load much of what Keras 2 wrote."""

    def runnable(self, model: ModelFile, job: Job) -> ModelFile:
        from airflow_plugin.core.converters.tensorflow import keras_to_saved_model

        try:
            major_version = int(self._keras_version(model.path).split(".")[0])
        except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
            raise InputError(f"cannot load the Keras model: {first_line(error)}") from None
        keras_to_saved_model(model.path, self.suffix, major_version, job.scratch / "saved")
        return ModelFile(SAVED_MODEL, job.scratch / "saved")

    def export(self, model: ModelFile, target: ModelFormat, spec: ExportSpec, job: Job) -> ModelFile:
        return SAVED_MODEL.export(self.runnable(model, job), target, spec, job)


class KerasArchiveFormat(_KerasFormat):
    name = "keras"
    suffix = ".keras"

    def recognises(self, clues: FileClues) -> bool:
        return "config.json" in clues.zip_members

    def _keras_version(self, path: Path) -> str:
        with zipfile.ZipFile(path) as archive:
            return str(json.loads(archive.read("metadata.json"))["keras_version"])


class Hdf5Format(_KerasFormat):
    name = "h5"
    suffix = ".h5"
    runs_code_when_loaded = True

    def recognises(self, clues: FileClues) -> bool:
        return clues.head.startswith(b"\x89HDF")

    def _keras_version(self, path: Path) -> str:
        import h5py

        with h5py.File(path) as file:
            version = file.attrs.get("keras_version", "2")
        return version.decode() if isinstance(version, bytes) else str(version)


KERAS_ARCHIVE = KerasArchiveFormat()
HDF5 = Hdf5Format()
