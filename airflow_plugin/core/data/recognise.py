"""Telling what kind of dataset an input holds by its content, and opening it."""

import contextlib
import zipfile
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from airflow_plugin.core.artifacts.listing import SHARD_NAME, list_files
from airflow_plugin.core.data.array_files import ArrayFile, is_idx, open_idx, open_npy, open_npz
from airflow_plugin.core.data.arrays import ArraySource
from airflow_plugin.core.data.compression import first_bytes, looks_compressed
from airflow_plugin.core.data.hints import Hints
from airflow_plugin.core.data.image_folders import ImageFolder
from airflow_plugin.core.data.images import ImageRecords, is_image
from airflow_plugin.core.data.parts import PartsSource
from airflow_plugin.core.data.record_framing import read_record_groups, starts_with_record
from airflow_plugin.core.data.sounds import SET_A_RATE, has_sound_suffix
from airflow_plugin.core.data.source import ChainedSource, Source
from airflow_plugin.core.data.splits import check_one_whole_split, refuse_files_of_several_splits
from airflow_plugin.core.data.table_files import is_table
from airflow_plugin.core.data.tables import open_table
from airflow_plugin.core.data.tensor_records import TensorRecordSource
from airflow_plugin.core.documents.dataset import DatasetIndex, DrawnLabels
from airflow_plugin.core.wording.errors import InputError, quoted

_FileKind = Literal["tfrecord", "npz", "npy", "idx"]


_FILES_CHECKED_FOR_IMAGES = 2000
_IMAGES_THAT_SETTLE_THE_KIND = 20


def recognise(path: Path, hints: Hints) -> Source:
    index_file = path / DatasetIndex.FILE_NAME
    if index_file.is_file() and DatasetIndex.FORMAT.encode() in first_bytes(index_file):
        return PartsSource.in_folder(path, DatasetIndex.read_from(path))
    base, names = list_files(path)
    images = [name for name in names[:_FILES_CHECKED_FOR_IMAGES] if is_image(base, name)]
    kinds = {}
    if len(images) <= _IMAGES_THAT_SETTLE_THE_KIND:  # Otherwise looking into every file would only cost time.
        kinds = {name: kind for name in names if (kind := _file_kind(base / name))}
    if len(images) > len(kinds):
        return ImageFolder(base, names, hints)
    if not kinds and any(map(has_sound_suffix, names)):
        raise InputError(f"{path} holds sound; give the rate that the model was trained on, as in {SET_A_RATE}")
    if hints.metadata or hints.label_map:
        raise InputError(f"metadata and label_map go with a folder of files, and {path} holds arrays or a table")
    if not kinds and (tables := [base / name for name in names if is_table(base / name)]):
        check_one_whole_split(path, tables)
        return open_table(tables, hints)
    if not kinds and path.suffix.lower() in (".yaml", ".yml"):
        raise InputError(
            f"{path} holds no samples; give the folder of images, its labels as labels, and this as classes"
        )
    if not kinds:
        raise InputError(
            f"{path} is not a dataset: it is not a prepared dataset, .npz, .npy, TFRecords, IDX, a table or images; "
            "for files of another kind, set preprocess"
        )
    if len(set(kinds.values())) > 1:
        raise InputError(f"{path} holds files of several kinds ({quoted(kinds, 4)}); name one dataset's files")
    openers = {"tfrecord": _open_records, "npz": _open_npz_files, "npy": _open_npy_files, "idx": _open_idx_files}
    return openers[next(iter(kinds.values()))](path, [base / name for name in kinds], hints)


def _file_kind(path: Path) -> _FileKind | None:
    """Return None for a file that holds no samples, such as a README."""
    head = first_bytes(path)
    if starts_with_record(head):
        return "tfrecord"
    if is_table(path):  # Hugging Face names its shards as TensorFlow does.
        return None
    if head.startswith(b"PK\x03\x04"):
        return "npz"
    if head.startswith(b"\x93NUMPY"):
        return "npy"
    if looks_compressed(head):
        try:
            head = first_bytes(path, compressed=True)
        except InputError:
            if head.startswith(b"\x1f\x8b"):  # Text can look like a zlib header, but not like gzip's.
                raise
        if starts_with_record(head):
            return "tfrecord"
    # From here on the name counts too: a data file with a damaged start must not pass for a stray file.
    if SHARD_NAME.fullmatch(path.name) or ".tfrec" in path.suffix or Path(f"{path}.meta").is_file():
        return None if path.suffix == ".meta" else "tfrecord"
    if is_idx(head):
        return "idx"
    kinds_by_suffix: dict[str, _FileKind] = {".npz": "npz", ".npy": "npy"}
    return kinds_by_suffix.get(path.suffix)


def _open_npy_files(where: Path, paths: list[Path], hints: Hints) -> Source:
    """Each file is one array of the same samples, named after the file."""
    refuse_files_of_several_splits(where, paths)
    arrays = {path.stem if len(paths) > 1 else "input": open_npy(path) for path in paths}
    if len(arrays) < len(paths):
        raise InputError(f"{where} holds .npy files of the same name in several folders; give one folder")
    return _with_labels(where, arrays, hints)


def _open_npz_files(where: Path, paths: list[Path], hints: Hints) -> Source:
    """Each file holds all the arrays of some of the samples."""
    check_one_whole_split(where, paths)
    sources = {str(path): _with_labels(path, open_npz(path), hints) for path in paths}
    for path, source in sources.items():
        with zipfile.ZipFile(path) as archive, contextlib.suppress(ValidationError):  # Any other comment is not ours.
            if not (hints.labels or hints.label_feature):
                DrawnLabels.model_validate_json(archive.comment).restore_in(source.description)
    if len({tuple(source.description.classes or ()) for source in sources.values()}) > 1:
        raise InputError(f"the files in {where} name different classes; give a classes file")
    return _chained(sources)


def _open_idx_files(where: Path, paths: list[Path], hints: Hints) -> Source:
    files = {path: open_idx(path) for path in paths}
    sample_files = [path for path, file in files.items() if len(file.shape) > 1]
    if len(sample_files) != 1:
        names = quoted(path.name for path in sample_files)
        raise InputError(f"{where} must hold one IDX file of samples, but holds {names}")
    arrays = {"image": files.pop(sample_files[0])}
    if files:
        arrays["label"] = next(iter(files.values()))
    return _with_labels(where, arrays, hints)


def _open_records(where: Path, paths: list[Path], hints: Hints) -> Source:
    check_one_whole_split(where, paths)
    if hints.labels:
        raise InputError("TFRecords carry their own labels: set label_feature, not labels")
    paths = [path for path in paths if path.stat().st_size or Path(f"{path}.meta").is_file()]
    first = next(read_record_groups(*paths), None)
    if first is None:
        raise InputError(f"{where} holds no samples")
    if hints.image_feature or "image/encoded" in first.features(0):
        return ImageRecords(paths, hints.image_feature or "image/encoded", hints.label_feature, hints.decoding())
    settings = hints.label_feature, not hints.outputs, bool(hints.label_offset)
    return _chained({str(path): TensorRecordSource(path, *settings) for path in paths})


def _chained(sources_by_file: dict[str, Source]) -> Source:
    return ChainedSource(sources_by_file) if len(sources_by_file) > 1 else next(iter(sources_by_file.values()))


def _with_labels(where: Path, arrays: dict[str, ArrayFile], hints: Hints) -> Source:
    """Take the labels out of the arrays, or from the file that holds them apart."""
    name = hints.label_feature
    if not name and not hints.outputs:
        name = next((usual for usual in ("label", "labels") if usual in arrays), None)
    if name and name not in arrays:
        raise InputError(f'{where} has no array "{name}"; it has {quoted(arrays)}')
    labels = arrays.pop(name) if name else None
    if hints.labels:
        kind = _file_kind(hints.labels)
        if kind not in ("npy", "idx"):
            raise InputError(f"labels for arrays must be a .npy or an IDX file, and {hints.labels} is neither")
        labels = open_npy(hints.labels) if kind == "npy" else open_idx(hints.labels)
    return ArraySource(where, arrays, labels, hints)
