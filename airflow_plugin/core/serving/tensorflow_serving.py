"""Finding the real `tensorflow_model_server`, and writing its flags."""

import os
import shutil
from pathlib import Path

from airflow_plugin.core.serving.servable import Capacity
from airflow_plugin.core.wording.errors import InputError

_NAME = "tensorflow_model_server"


def _search(place: Path) -> Path | None:
    """The file itself, or in a folder the newest build, such as an SDK's tensorflow_model_server-r2.6."""
    patterns = (f"{depth}{_NAME}{suffix}" for depth in ("", "*/") for suffix in ("", "-r2*"))
    files = [place] if place.is_file() else (path for p in patterns for path in sorted(place.glob(p), reverse=True))
    return next((path for path in files if path.is_file() and os.access(path, os.X_OK)), None)


def find_binary(argument: str | None, setting: str | None) -> Path | None:
    named = {
        "server_binary": argument,
        "the setting server_binary": setting,
        "TF_SERVING_PATH": os.environ.get("TF_SERVING_PATH"),
    }
    for origin, place in named.items():
        if place:
            if found := _search(Path(place).expanduser().absolute()):
                return found
            raise InputError(f'{origin} is "{place}", but no executable {_NAME} is there')
    if on_path := shutil.which(_NAME):
        return Path(on_path)
    return _search(Path(sdk)) if (sdk := os.environ.get("POPLAR_SDK_PATH")) else None


def server_command(
    binary: Path, folder: Path, name: str, model_format: str, port: int | None, capacity: Capacity, fixed_batch: int
) -> list[str]:
    flags: dict[str, object] = {
        "model_name": name,
        "model_base_path": folder / "models" / name,
        "port": port or 0,
        "grpc_socket_path": folder / "grpc.sock",
        "grpc_channel_arguments": "grpc.so_reuseport=0",
        "file_system_poll_wait_seconds": 0,
        "max_num_load_retries": 0,  # By default a broken model is retried for five minutes.
    }
    if model_format == "tflite":
        flags |= {"prefer_tflite_model": "true", "num_tflite_pools": capacity.workers}
    if rows := capacity.max_batch_size:
        values = {
            "max_batch_size": rows,
            "batch_timeout_micros": round(capacity.batch_timeout_ms * 1000),
            "max_enqueued_batches": capacity.max_queue,
            "num_batch_threads": capacity.workers,
        }
        lines = [f"{field} {{ value: {value} }}" for field, value in values.items()]
        lines += [f"allowed_batch_sizes: {rows}"] if fixed_batch > 1 else []
        (folder / "batching.txt").write_text("\n".join([*lines, ""]))
        flags |= {"enable_batching": "true", "batching_parameters_file": folder / "batching.txt"}
    return [str(binary), *(f"--{flag}={value}" for flag, value in flags.items())]
