"""Every model format. A file is taken for the first one that recognises it."""

from airflow_plugin.core.backends.format import ModelFormat
from airflow_plugin.core.backends.onnx.format import ONNX
from airflow_plugin.core.backends.tensorflow.format import HDF5, KERAS_ARCHIVE, SAVED_MODEL
from airflow_plugin.core.backends.tflite.format import TFLITE
from airflow_plugin.core.backends.torch.format import PT2
from airflow_plugin.core.backends.tosa import TOSA
from airflow_plugin.core.base.errors import InputError, quoted

FORMATS: list[ModelFormat] = [KERAS_ARCHIVE, HDF5, SAVED_MODEL, TFLITE, PT2, TOSA, ONNX]


def format_named(name: str) -> ModelFormat:
    for model_format in FORMATS:
        if model_format.name == name:
            return model_format
    raise InputError(f'there is no model format "{name}"; this release has {quoted(FORMATS)}')


def published_files() -> list[str]:
    """Return the names of the files that make a version folder loadable."""
    return [model_format.published_file for model_format in FORMATS if model_format.published_file]


def published_suffixes() -> set[str]:
    """Return the extensions of the models that a stage can write as one file."""
    return {model_format.suffix for model_format in FORMATS if model_format.published_file and model_format.suffix}
