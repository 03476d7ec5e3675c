"""Writing a result out of the store, in the format that the path's extension names."""

import contextlib
import json
import os
import shutil
import uuid
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from airflow_plugin.core.artifacts.inputs import LocalInput
from airflow_plugin.core.data.blocks import Array, Block
from airflow_plugin.core.data.opening import open_dataset
from airflow_plugin.core.data.parts import write_member
from airflow_plugin.core.data.source import Source
from airflow_plugin.core.data.tensor_records import write_tensor_records
from airflow_plugin.core.recording.reading import open_recording
from airflow_plugin.core.runtimes.model_files import find_model
from airflow_plugin.core.runtimes.quantization import dequantize
from airflow_plugin.core.specs.base import Spec
from airflow_plugin.core.wording.errors import InputError


@contextlib.contextmanager
def _whole(path: Path) -> Iterator[Path]:
    """A name to write under, which becomes `path` only when the writing is done."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        os.replace(partial, path)
    finally:
        shutil.rmtree(partial) if partial.is_dir() else partial.unlink(missing_ok=True)


def deliver(spec: Spec, result: LocalInput, path: Path) -> None:
    assert result.manifest
    kind, suffix = result.manifest.kind, path.suffix.lower()
    if kind == "dataset":
        _write_samples(open_dataset(result), path, lambda block: block)
    elif kind == "recording":
        _write_outputs(open_recording(result).source, path, getattr(spec, "dequantize", False))
    elif kind == "model":
        _write_model(result, path)
    else:
        name = {".html": "report.html", ".tosa": "model.tosa"}.get(suffix, f"{kind}.json")
        with _whole(path) as partial:
            shutil.copyfile(result.path / name, partial)


def _write_model(result: LocalInput, path: Path) -> None:
    model = find_model(result)
    if path.suffix.lower() in (".tflite", ".pt2") and not path.is_dir():
        if path.suffix.lower() != f".{model.format}":
            raise InputError(f'output is "{path}", but the model is a .{model.format}; it is at {result.origin.uri}')
        with _whole(path) as partial:
            shutil.copyfile(model.path, partial)
    elif path.exists() and (path.is_file() or any(path.iterdir())):
        raise InputError(f'output "{path}" exists already, and is kept; the model is at {result.origin.uri}')
    else:
        with _whole(path) as partial:
            model.copy_to(partial)


def _write_outputs(source: Source, path: Path, as_float: bool) -> None:
    def convert(block: Block) -> Block:
        arrays = {}
        for tensor in source.description.tensors:
            name = (tensor.tensor_name if path.suffix.lower() == ".tfrec" else None) or tensor.name
            arrays[name] = dequantize(block.arrays[tensor.name], tensor.scale if as_float else None, tensor.zero_point)
        return replace(block, arrays=arrays, labels=None)

    _write_samples(source, path, convert)


def _write_samples(source: Source, path: Path, convert: Callable[[Block], Block]) -> None:
    if path.suffix.lower() == ".tfrec":
        meta = Path(f"{path}.meta")
        with _whole(meta) as partial_meta, _whole(path) as partial, partial.open("wb") as file:
            partial_meta.write_text(json.dumps(write_tensor_records(file, map(convert, source.read()))))
        return
    if varying := [tensor for tensor in source.description.tensors if tensor.shape is None or -1 in tensor.shape]:
        raise InputError(f"an .npz needs samples of one shape, but {varying[0]} varies; write a .tfrec")

    def columns() -> Iterator[dict[str, Array]]:
        for block in map(convert, source.read()):
            yield block.arrays if block.labels is None else {**block.arrays, "label": block.labels}

    with _whole(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name in next(columns()):  # A zip file takes its members one after another.
            write_member(archive, name, source.total(), (block[name] for block in columns()))
