"""The optional parts of an installation, and which of them brings a library that is missing."""

import importlib.util
import sys

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.libraries import library_versions

SLIM_DISTRIBUTION = "airflow-provider-quantgate-slim"

MODULES_BY_EXTRA = {
    "airflow": ("airflow",),
    "stages": (
        "numpy", "scipy", "matplotlib", "PIL", "cv2", "simplejpeg", "pyarrow", "grpc", "google", "google_crc32c",
        "uvloop", "xxhash", "zlib_ng", "flatbuffers", "soundfile", "soxr", "yaml",
    ),
    "litert": ("ai_edge_litert",),
    "tensorflow": ("tensorflow", "keras", "tf_keras", "h5py"),
    "torch": ("torch", "torchao", "safetensors"),
    "onnx": ("onnx", "onnx_ir", "onnxruntime", "onnxscript"),
    "arm": ("ethosu", "tosa_converter_for_tflite"),
    "mlflow": ("mlflow",),
    "demo": ("sklearn",),
}  # fmt: skip

_PART_OF_THE_FULL_DISTRIBUTION = ("airflow", "stages", "litert", "tensorflow")


def install_command(extra: str) -> str:
    """Return the command that adds the extra to the distribution that is installed here."""
    if library_versions([SLIM_DISTRIBUTION]):
        return f"pip install './slim[{extra}]'"
    return "pip install ." if extra in _PART_OF_THE_FULL_DISTRIBUTION else f"pip install '.[{extra}]'"


def missing_module_error(module: str) -> InputError | None:
    """Word the lack of a module, or return None if no extra would bring it."""
    library = module.partition(".")[0]
    for extra, modules in MODULES_BY_EXTRA.items():
        if library in modules:
            return InputError(
                f'this needs {library}, which {sys.executable} lacks. It comes with the extra "{extra}": '
                f"run `{install_command(extra)}` in Quantgate's folder"
            )
    return None


def require_modules(*modules: str) -> None:
    """Refuse, naming the extra to install, unless all of the modules can be imported."""
    for module in modules:
        if importlib.util.find_spec(module) is None and (error := missing_module_error(module)):
            raise error
