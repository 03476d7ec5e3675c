"""Reading an .onnx file, and the data files that may hold its weights."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.store.onnx_files import data_files_beside, stays_inside

LARGEST_SINGLE_FILE_BYTES = 1_500_000_000
"""Protobuf cannot hold 2 GB, so a model near that size keeps its weights in a data file."""


def read_model(path: Path) -> Any:
    """Parse the file without its data files, after checking that each of them is where it may be."""
    try:
        model = onnx.load_model(path, "protobuf", load_external_data=False)
    except DecodeError:
        model = None
    if model is None or not (model.graph.output and model.opset_import):
        raise InputError(f"{path} begins as an ONNX model does, but it is damaged or cut short")
    present: set[str] | None = None
    for tensor in filter(onnx.external_data_helper.uses_external_data, _stored_tensors(model)):
        entries = {entry.key: entry.value for entry in tensor.external_data}
        name = entries.get("location", "")
        present = set(data_files_beside(path)) if present is None else present
        if os.path.normpath(name) not in present or not stays_inside(name):
            is_missing = stays_inside(name) and not os.path.lexists(path.parent / name)
            fault = "is missing; put it beside the model" if is_missing else "must be a file inside the model's folder"
            raise InputError(f'{path} keeps its weights in "{name}", which {fault}')
        if int(entries.get("offset", 0)) + int(entries.get("length", 0)) > (path.parent / name).stat().st_size:
            raise InputError(f'{path} keeps its weights in "{name}", which is cut short')
    return model


def read_model_with_weights(path: Path) -> Any:
    model = read_model(path)
    for tensor in filter(onnx.external_data_helper.uses_external_data, _stored_tensors(model)):
        _read_data_file(tensor, path.parent)
    return model


def is_too_large_for_one_file(model: Any) -> bool:
    return sum(len(tensor.raw_data) for tensor in model.graph.initializer) > LARGEST_SINGLE_FILE_BYTES


def read_values(stored: Any, folder: Path) -> Any:
    """Return one tensor's values, and leave the model that holds it as it is."""
    tensor = onnx.TensorProto()
    tensor.CopyFrom(stored)
    if onnx.external_data_helper.uses_external_data(tensor):
        _read_data_file(tensor, folder)
    return onnx.numpy_helper.to_array(tensor)


def _read_data_file(tensor: Any, folder: Path) -> None:
    """The library's own reader refuses every link, and a download cache holds nothing else."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    with (folder / entries["location"]).open("rb") as file:
        file.seek(int(entries.get("offset", 0)))
        tensor.raw_data = file.read(int(entries.get("length", -1)))
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def _stored_tensors(message: Any) -> Iterator[Any]:
    """Yield every tensor, wherever it is: among the initialisers, in an attribute, a branch or a function."""
    for field, value in message.ListFields():
        if field.message_type and field.message_type.name not in ("ValueInfoProto", "StringStringEntryProto"):
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from [part] if isinstance(part, onnx.TensorProto) else _stored_tensors(part)
