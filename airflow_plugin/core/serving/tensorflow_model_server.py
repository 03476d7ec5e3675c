"""The real `tensorflow_model_server`: finding it, what it can load, and its command line."""

import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from airflow_plugin.core.backends.format import ModelFile, ModelFormat
from airflow_plugin.core.backends.tensorflow.format import SAVED_MODEL
from airflow_plugin.core.backends.tflite.format import TFLITE
from airflow_plugin.core.base.errors import InputError

if TYPE_CHECKING:  # It imports NumPy, which `quantgate doctor` does without.
    from airflow_plugin.core.serving.embedded.workers import Capacity

SOCKET_FILE = "grpc.sock"
"""Where either server listens within its folder, unless it is given a port."""
_PROGRAM = "tensorflow_model_server"


def find_binary(argument: str | None, setting: str | None) -> Path | None:
    """Look where the argument, the setting or TF_SERVING_PATH says, then on PATH, then in Graphcore's Poplar SDK."""
    named_places = {
        "server_binary": argument,
        "the setting server_binary": setting,
        "TF_SERVING_PATH": os.environ.get("TF_SERVING_PATH"),
    }
    for origin, place in named_places.items():
        if place:
            if binary := _executable_at(Path(place).expanduser().absolute()):
                return binary
            raise InputError(f'{origin} is "{place}", but no executable {_PROGRAM} is there')
    if on_path := shutil.which(_PROGRAM):
        return Path(on_path)
    sdk = os.environ.get("POPLAR_SDK_PATH")
    return _executable_at(Path(sdk)) if sdk else None


def _executable_at(place: Path) -> Path | None:
    """Return the file itself, or in a folder the newest build, such as an SDK's tensorflow_model_server-r2.6."""
    options = [place]
    for pattern in (_PROGRAM, f"{_PROGRAM}-r2*", f"*/{_PROGRAM}", f"*/{_PROGRAM}-r2*"):
        options += sorted(place.glob(pattern), reverse=True)
    return next((path for path in options if path.is_file() and os.access(path, os.X_OK)), None)


def can_load(model_format: ModelFormat, signature: str | None = None) -> bool:
    return model_format is SAVED_MODEL or (model_format is TFLITE and signature in (None, "serving_default"))


def copy_for_serving(model: ModelFile, version_folder: Path) -> None:
    """Store a signature in a .tflite whose outputs the server would lose: with none, it cuts names at the colon."""
    if (copy := model.copy_to(version_folder)).format is not TFLITE:
        return
    from airflow_plugin.core.backends.tflite.edits import add_legacy_signature
    from airflow_plugin.core.backends.tflite.signatures import collide_when_cut, default_signature

    try:
        runtime = copy.open()
    except InputError:  # It needs a delegate, or the choice of a signature, and so is not for that server.
        return
    names = [[str(tensor.tensor_name) for tensor in side] for side in (runtime.inputs, runtime.outputs)]
    if any(map(collide_when_cut, names)) and not runtime.served_signatures():
        signature = default_signature(runtime.inputs, runtime.outputs)
        add_legacy_signature(copy.path, "serving_default", signature.SerializeToString(deterministic=True))


def model_server_command(
    binary: Path,
    folder: Path,
    name: str,
    model_format: ModelFormat,
    port: int | None,
    capacity: "Capacity",
    fixed_batch: int,
) -> list[str]:
    """Return the command that serves folder/models/NAME, and write its batching file if it needs one."""
    flags: dict[str, object] = {
        "model_name": name,
        "model_base_path": folder / "models" / name,
        "port": port or 0,  # 0 turns TCP off.
        "grpc_socket_path": folder / SOCKET_FILE,
        "grpc_channel_arguments": "grpc.so_reuseport=0",
        "file_system_poll_wait_seconds": 0,
        "max_num_load_retries": 0,  # By default a broken model is retried for five minutes.
        **({"prefer_tflite_model": "true", "num_tflite_pools": capacity.workers} if model_format is TFLITE else {}),
    }
    if capacity.max_batch_size:
        (folder / "batching.txt").write_text(_batching_parameters(capacity, pad=fixed_batch > 1))
        flags |= {"enable_batching": "true", "batching_parameters_file": folder / "batching.txt"}
    return [str(binary), *(f"--{flag}={value}" for flag, value in flags.items())]


def _batching_parameters(capacity: "Capacity", pad: bool) -> str:
    values = {
        "max_batch_size": capacity.max_batch_size,
        "batch_timeout_micros": round(capacity.batch_timeout_ms * 1000),
        "max_enqueued_batches": capacity.max_queue,
        "num_batch_threads": capacity.workers,
    }
    text = "".join(f"{name} {{ value: {value} }}\n" for name, value in values.items())
    return f"{text}allowed_batch_sizes: {capacity.max_batch_size}\n" if pad else text
