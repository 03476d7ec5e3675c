"""The optional parts of an installation: extras, and tools that need a virtual environment of their own."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from airflow_plugin.core.base import llama_cpp_build
from airflow_plugin.core.base.errors import InputError, QuantgateError
from airflow_plugin.core.base.libraries import library_versions
from airflow_plugin.core.base.processes import describe_exit, last_lines
from airflow_plugin.core.base.temporary import locked

LLAMA_CPP = "llama.cpp"
TOOL_PINS = {
    "tosa": ("tosa-tools==2026.11.0",),
    "litert-torch": ("torch==2.13.0", "litert-torch==0.10.0"),
    "timm": ("torch==2.14.1", "torchvision==0.29.1", "timm==1.0.32", "transformers==5.27.1", "onnx==1.24.0"),
    LLAMA_CPP: (*llama_cpp_build.PINS, llama_cpp_build.ARCHIVE),
    "executorch": ("torch==2.13.0", "executorch[ethos-u]==1.5.1"),
}
_RECEIPT = "installed.txt"
"""Written into a tool's folder once its installation has succeeded. It holds the pins."""
SLIM_DISTRIBUTION = "airflow-provider-quantgate-slim"
MODULES_BY_EXTRA = {
    "airflow": ("airflow",),
    "stages": (
        "numpy", "scipy", "matplotlib", "PIL", "cv2", "simplejpeg", "pyarrow", "grpc", "google", "google_crc32c",
        "uvloop", "xxhash", "zlib_ng", "flatbuffers", "soundfile", "soxr", "yaml", "rapidfuzz",
    ),
    "litert": ("ai_edge_litert",),
    "tensorflow": ("tensorflow", "keras", "tf_keras", "h5py"),
    "torch": ("torch", "torchao", "safetensors"),
    "onnx": ("onnx", "onnx_ir", "onnxruntime", "onnxscript"),
    "hub": ("huggingface_hub", "tokenizers", "transformers", "sentence_transformers", "sentencepiece"),
    "arm": ("ethosu", "tosa_converter_for_tflite"),
    "micro": ("tflite_micro",),
    "ssh": ("asyncssh",),
    "mlflow": ("mlflow",),
    "demo": ("sklearn",),
}  # fmt: skip
_PART_OF_THE_FULL_DISTRIBUTION = ("airflow", "stages", "litert", "tensorflow")


def tool_versions(tools: Path, names: Iterable[str]) -> dict[str, str]:
    """Return the pins that each of the named tools was installed from, for those that are installed."""
    receipts = {name: tools / name / _RECEIPT for name in names}
    return {name: receipt.read_text() for name, receipt in receipts.items() if receipt.is_file()}


def tool_program(tools: Path, name: str, program: str) -> Path:
    """Return the path of a program in a tool's environment, or refuse if the tool is not installed."""
    if name not in tool_versions(tools, [name]):
        raise InputError(f'the tool "{name}" is not in {tools}; set it up with `quantgate install-tool {name}`')
    return tools / name / "bin" / program


def install_tool(tools: Path, name: str) -> Path:
    """Create the tool's environment in the folder `tools`, unless it is there at the pinned versions."""
    folder, pins = tools / name, " ".join(TOOL_PINS[name])
    with locked(tools / f"{name}.lock"):
        if tool_versions(tools, [name]).get(name) != pins:
            if folder.is_dir() and any(folder.iterdir()) and not (folder / "pyvenv.cfg").exists():
                raise InputError(f"{folder} holds other files than this tool's; move it, or change the setting tools")
            shutil.rmtree(folder, ignore_errors=True)
            for command in _installing_commands(name, folder):
                if status := subprocess.call(list(map(str, command)), stdout=sys.stderr):
                    raise QuantgateError(f"installing {pins} {describe_exit(status)}")
            (folder / _RECEIPT).write_text(pins)
    return folder


def _installing_commands(name: str, folder: Path) -> Iterator[Sequence[object]]:
    if name == LLAMA_CPP and not shutil.which(os.environ.get("CXX", "c++")):
        raise InputError("llama.cpp is built for this processor, which takes a C++ compiler; install g++ or clang")
    yield [sys.executable, "-m", "venv", folder]
    wheels = [pin for pin in TOOL_PINS[name] if pin != llama_cpp_build.ARCHIVE]
    yield [folder / "bin" / "python", "-m", "pip", "install", "--quiet", *wheels]
    if name == LLAMA_CPP:
        yield from llama_cpp_build.build_commands(folder)


def run_program(purpose: str, command: Sequence[object], scratch: Path) -> str:
    """Run a program to its end, and return what it printed. `purpose` completes "could not …" in errors."""
    log = scratch / "program.log"
    with log.open("wb") as output:
        try:
            status = subprocess.call(
                list(map(str, command)), stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd=scratch
            )
        except OSError as error:
            raise InputError(f"cannot run {command[0]} to {purpose}: {error.strerror}") from None
    if status:
        failure = InputError if status > 0 else QuantgateError  # A signal, as for lack of memory, is worth a retry.
        if refusal := re.search(r"^refused: (.*)", last_lines(log, 1).strip()):  # One of our own scripts says why.
            raise InputError(f"could not {purpose}: {refusal[1]}")
        raise failure(
            f"could not {purpose}: {Path(str(command[0])).name} {describe_exit(status)}. "
            f"Its last output:\n{last_lines(log)}"
        )
    return log.read_text(errors="replace")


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
