"""Writing a result out of the store, in the format that the path's extension names. It runs in the stage's process."""

import contextlib
import json
import os
import shutil
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from airflow_plugin.core.backends.facts import model_facts
from airflow_plugin.core.backends.feeding import dequantize
from airflow_plugin.core.backends.table import find_model, published_suffixes
from airflow_plugin.core.backends.tflite.format import C_SOURCE
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.temporary import locked
from airflow_plugin.core.base.values import digest_json
from airflow_plugin.core.data.blocks import Arrays, Block
from airflow_plugin.core.data.images.placement import BOXES_IN_PIXELS, MASK
from airflow_plugin.core.data.opening import open_dataset
from airflow_plugin.core.data.parts import write_npz_member
from airflow_plugin.core.data.source import Source
from airflow_plugin.core.data.sources.arrays import WINDOW_ARRAY
from airflow_plugin.core.data.sources.tensor_records import write_tensor_records
from airflow_plugin.core.documents.compilation import TOSA_FILE
from airflow_plugin.core.documents.dataset import DrawnLabels
from airflow_plugin.core.documents.evaluation import Evaluation
from airflow_plugin.core.documents.verdict import JUNIT_FILE, MARKDOWN_FILE, REPORT_FILE, file_to_send
from airflow_plugin.core.job import Delivery
from airflow_plugin.core.serving.tensorflow_model_server import copy_for_serving
from airflow_plugin.core.stages.record.reading import open_recording
from airflow_plugin.core.store.inputs import LocalInput
from airflow_plugin.core.store.locations import Location

_FILES_BY_SUFFIX = {".html": REPORT_FILE, ".md": MARKDOWN_FILE, ".xml": JUNIT_FILE, ".tosa": TOSA_FILE}


def deliver(delivery: Delivery) -> None:
    result, kind, path = delivery.result, delivery.kind, delivery.path
    if kind == "dataset":
        _write_samples(open_dataset(result), path, lambda block: block)
    elif kind == "recording":
        _write_outputs(open_recording(result).source, path, as_float=delivery.dequantize)
    elif delivery.only_facts:
        model_facts(find_model(result), result).write_into(path)
    elif kind == "model":
        _write_model(result, path)
    elif kind == "evaluation" and not delivery.with_samples:
        with _whole_or_nothing(path) as unfinished:
            unfinished.write_bytes(Evaluation.read_from(result.path).without_samples().to_bytes())
    else:
        file_name = _FILES_BY_SUFFIX.get(path.suffix.lower(), f"{kind}.json")
        file_name = file_to_send(file_name, delivery.with_samples) if kind == "verdict" else file_name
        with _whole_or_nothing(path) as unfinished:
            shutil.copyfile(result.path / file_name, unfinished)


@contextlib.contextmanager
def _whole_or_nothing(path: Path) -> Iterator[Path]:
    """Yield a name to write under, which becomes `path` only when the writing is done.

    It is the same for every try, so that the next one removes what a killed one left.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{digest_json(path.name)[:32]}.partial")
    lock = unfinished.with_suffix(".lock")
    with locked(lock):
        try:
            Location(str(unfinished)).remove()
            yield unfinished
            os.replace(unfinished, path)
        finally:
            Location(str(unfinished)).remove()
            lock.unlink(missing_ok=True)


def _write_model(result: LocalInput, path: Path) -> None:
    """Write the model's one file, a firmware's two, or a version folder as a server reads it."""
    model, suffix = find_model(result), path.suffix.lower()
    if suffix == C_SOURCE and not path.is_dir():
        from airflow_plugin.core.targets.c_source import c_files  # It needs LiteRT, which is an extra.

        with contextlib.ExitStack() as both:
            for file, text in c_files(model, path).items():
                both.enter_context(_whole_or_nothing(file)).write_text(text)
    elif suffix in published_suffixes() and not path.is_dir():
        if suffix != model.format.suffix:
            raise InputError(f'output is "{path}", but the model is a .{model.format}; it is at {result.origin.uri}')
        if len(model.files()) > 1:
            raise InputError(
                f'output is "{path}", but the model has data files; name a folder, or see {result.origin.uri}'
            )
        with _whole_or_nothing(path) as unfinished:
            shutil.copyfile(model.path, unfinished)
    elif path.exists() and (path.is_file() or any(path.iterdir())):
        raise InputError(f'output "{path}" exists already, and is kept; the model is at {result.origin.uri}')
    else:
        with _whole_or_nothing(path) as unfinished:
            copy_for_serving(model, unfinished)


def _write_outputs(recorded: Source, path: Path, as_float: bool) -> None:
    # Arm MLIA, which reads .tfrec files, knows outputs by their names in the graph.
    use_graph_names = path.suffix.lower() == ".tfrec"

    def convert(block: Block) -> Block:
        arrays = {}
        for tensor in recorded.description.tensors:
            name = tensor.tensor_name if use_graph_names and tensor.tensor_name else tensor.name
            values = block.arrays[tensor.name]
            arrays[name] = dequantize(values, tensor.scale, tensor.zero_point) if as_float else values
        return replace(block, arrays=arrays, labels=None)

    _write_samples(recorded, path, convert)


def _write_samples(source: Source, path: Path, convert: Callable[[Block], Block]) -> None:
    described, drawn = source.description, None
    if described.has_text_labels:
        raise InputError("output cannot hold labels that are texts; leave it out, and use the dataset's URI")
    if described.target and described.target.name in (BOXES_IN_PIXELS, MASK):
        drawn = DrawnLabels(name=described.target.name, classes=described.classes, class_ids=described.class_ids)
    if path.suffix.lower() == ".tfrec":
        with (
            _whole_or_nothing(Path(f"{path}.meta")) as unfinished_meta,
            _whole_or_nothing(path) as unfinished,
            unfinished.open("wb") as file,
        ):
            meta = write_tensor_records(file, map(convert, source.read()))
            unfinished_meta.write_text(json.dumps(meta | ({"labels": drawn.to_json()} if drawn else {})))
        return
    for tensor in filter(None, [*source.description.tensors, source.description.target]):
        if tensor.shape is None or -1 in tensor.shape:
            raise InputError(f"an .npz needs samples of one shape, but {tensor} varies; write a .tfrec")

    def read_columns() -> Iterator[Arrays]:
        return (convert(block).arrays_and_labels() for block in source.read())

    with _whole_or_nothing(path) as unfinished, zipfile.ZipFile(unfinished, "w") as archive:
        for name in next(read_columns()):  # A zip file takes its members one after another, so each needs a pass.
            write_npz_member(archive, name, source.total(), (arrays[name] for arrays in read_columns()))
        if drawn:  # NumPy passes over a comment, and drops it when the arrays are saved again. It holds 64 KiB.
            notes = (drawn.model_dump_json(exclude=left_out).encode() for left_out in (None, {"classes"}))
            archive.comment = next((text for text in notes if len(text) < 2**16), b"")
        columns = dict(source.whole_catalog().columns) if source.description.columns else {}
        if source.description.window_column:
            columns[WINDOW_ARRAY] = columns[source.description.window_column]
        for name, texts in columns.items():
            is_taken = f"{name}.npy" in archive.namelist()  # A function may name an array after a table's column.
            write_npz_member(archive, f"{name}_column" if is_taken else name, len(texts), [texts])
