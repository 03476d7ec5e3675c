"""TensorFlow's SavedModel folder, and Keras's two files, which become one before anything else is done."""

import abc
import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from airflow_plugin.core.backends.format import FileClues, ModelFile, ModelFormat, Quantizer, Quantizing
from airflow_plugin.core.base.errors import InputError, first_line, quoted
from airflow_plugin.core.base.values import Json
from airflow_plugin.core.job import Job
from airflow_plugin.core.store.listing import list_files

if TYPE_CHECKING:
    from airflow_plugin.core.backends.runtime import Runtime, RuntimeOptions

_LAYERS_THAT_RUN_CODE = ("Lambda", "__lambda__", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer")
_PURE_FUNCTION = re.compile(r"(__operators__|math|nn|linalg|image)\.\w+|concat|reshape|cast|squeeze|expand_dims|stack")
_OWN_MODULE = re.compile(r"(builtins|(tf_)?keras)(\.(?!.*\butils\b)[\w.]+)?")


class SavedModelFormat(ModelFormat):
    name = "saved_model"
    suffix = ""
    title = "SavedModel"
    published_file = "saved_model.pb"
    exports_to = ("saved_model", "tflite")
    quantizes_to = {"tflite": ("int8", "int16", "dynamic", "weights", "float16")}

    def recognises(self, clues: FileClues) -> bool:
        return (clues.path / self.published_file).is_file()

    def files(self, path: Path) -> dict[str, Path]:
        """Leave out warm-up requests, and TensorFlow's fingerprint file, which differs on every save."""
        _, names = list_files(path)
        model_files = [
            name for name in names if name == self.published_file or name.startswith(("variables/", "assets/"))
        ]
        return {name: path / name for name in model_files}

    def open(self, path: Path, options: "RuntimeOptions") -> "Runtime":
        from airflow_plugin.core.backends.tensorflow.runtime import SavedModelRuntime

        return SavedModelRuntime(path, options)

    def export(
        self, model: ModelFile, target: ModelFormat, signature: str | None, batch_size: int | None, job: Job
    ) -> ModelFile:
        from airflow_plugin.core.backends.tensorflow.converter import fix_batch_size, saved_model_to_tflite

        if batch_size:
            fix_batch_size(model.path, batch_size, signature, job.scratch / "fixed")
            model, signature = ModelFile(self, job.scratch / "fixed"), None
        if target is self:
            return model
        return ModelFile.written(target, saved_model_to_tflite(model.path, signature), job.scratch)

    def quantizer(self, model: ModelFile, request: Quantizing) -> Quantizer:
        from airflow_plugin.core.backends.tensorflow.converter import SavedModelQuantizer

        return SavedModelQuantizer(model, request)

    def code_within(self, path: Path) -> str | None:
        from airflow_plugin.core.backends.tensorflow.effects import operators_with_effects

        operators = sorted(operators_with_effects(path))
        return f"a model with the operators {quoted(operators)} can reach files" if operators else None


SAVED_MODEL = SavedModelFormat()


def _code_in(config: object) -> Iterator[str]:
    """Yield each part of a model's description that names code outside Keras's layers, or a file."""
    if isinstance(config, dict):
        kind, settings, module = config.get("class_name"), config.get("config"), config.get("module")
        function = settings.get("function") if isinstance(settings, dict) else None
        if kind in _LAYERS_THAT_RUN_CODE:
            yield f"a {kind} layer"
        elif isinstance(function, str) and not _PURE_FUNCTION.fullmatch(function):
            yield f"a call of {function}"
        elif isinstance(module, str) and not _OWN_MODULE.fullmatch(module):
            yield f"an object from {module}"
        elif isinstance(config.get("vocabulary"), str):
            yield "a vocabulary file"
        config = list(config.values())
    if isinstance(config, list):
        for part in config:
            yield from _code_in(part)


class _KerasFormat(ModelFormat):
    exports_to = SAVED_MODEL.exports_to
    quantizes_to = SAVED_MODEL.quantizes_to

    @abc.abstractmethod
    def _keras_version(self, path: Path) -> str:
        """Return the version of the Keras that wrote the file. Keras 3 cannot load much of what Keras 2 wrote."""

    @abc.abstractmethod
    def _config(self, path: Path) -> Json:
        """Return the description of the model's layers."""

    def runnable(
        self, model: ModelFile, job: Job, target: ModelFormat | None = None, loop_batch_size: int | None = None
    ) -> ModelFile:
        from airflow_plugin.core.backends.tensorflow.keras_models import (
            KerasRuntime,
            load_keras_model,
            save_for_inference,
        )

        try:
            major_version = int(self._keras_version(model.path).split(".")[0])
        except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
            raise InputError(f"cannot load the Keras model: {first_line(error)}") from None
        with_own_suffix = job.scratch / f"source{self.suffix}"
        with_own_suffix.symlink_to(model.path)
        loaded = load_keras_model(with_own_suffix, major_version, lambda: self._config(model.path))
        save_for_inference(loaded, major_version, job.scratch / "saved", loop_batch_size, job.note)
        return ModelFile(SAVED_MODEL, job.scratch / "saved", original=KerasRuntime(loaded))


class KerasArchiveFormat(_KerasFormat):
    name = "keras"
    suffix = ".keras"

    def recognises(self, clues: FileClues) -> bool:
        return "config.json" in clues.zip_members

    def code_within(self, path: Path) -> str | None:
        try:
            code = next(_code_in(self._config(path)), None)
        except (ValueError, zipfile.BadZipFile) as error:
            raise InputError(f"cannot load the Keras model: {first_line(error)}") from None
        return f"a Keras model with {code} runs code or reads files when it is loaded" if code else None

    def _keras_version(self, path: Path) -> str:
        with zipfile.ZipFile(path) as archive:
            return str(json.loads(archive.read("metadata.json"))["keras_version"])

    def _config(self, path: Path) -> Json:
        with zipfile.ZipFile(path) as archive:
            return dict(json.loads(archive.read("config.json")))


class Hdf5Format(_KerasFormat):
    name = "h5"
    suffix = ".h5"

    def code_within(self, path: Path) -> str | None:
        return "loading a .h5 runs code"

    def recognises(self, clues: FileClues) -> bool:
        return clues.head.startswith(b"\x89HDF")

    def _keras_version(self, path: Path) -> str:
        import h5py

        with h5py.File(path) as file:
            version = file.attrs.get("keras_version", "2")
        return version.decode() if isinstance(version, bytes) else str(version)

    def _config(self, path: Path) -> Json:
        import h5py

        with h5py.File(path) as file:
            return dict(json.loads(file.attrs["model_config"]))


KERAS_ARCHIVE = KerasArchiveFormat()
HDF5 = Hdf5Format()
