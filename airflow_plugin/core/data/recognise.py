"""Telling what an input holds by its content, and opening it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from airflow_plugin.core.artifacts.listing import SHARD_NAME, list_files
from airflow_plugin.core.data.array_files import ArrayFile, is_idx, open_idx, open_npy, open_npz
from airflow_plugin.core.data.arrays import ArraySource
from airflow_plugin.core.data.compression import first_bytes, looks_compressed
from airflow_plugin.core.data.images import Decoding, ImageFolder, ImageRecords, is_image
from airflow_plugin.core.data.parts import DATASET_INDEX, DatasetIndex, StoredSource
from airflow_plugin.core.data.record_framing import read_runs, starts_with_record
from airflow_plugin.core.data.source import Chain, Source
from airflow_plugin.core.data.tensor_records import TensorRecordSource
from airflow_plugin.core.wording.errors import InputError, quoted

_KNOWN = "a prepared dataset, .npz, .npy, TFRecords, IDX or images"


@dataclass(frozen=True)
class Hints:
    """What the content does not tell."""

    decoding: Callable[[], Decoding]
    """Asked for only if the source holds encoded images."""
    classes: list[str] | None = None
    labels: Path | None = None
    image_feature: str | None = None
    label_feature: str | None = None
    outputs: bool = False
    """The file holds a model's outputs, so an array named "label" is one of them."""


def _kind(path: Path) -> str | None:
    head = first_bytes(path)
    if starts_with_record(head):
        return "tfrecord"
    if head.startswith((b"PK\x03\x04", b"\x93NUMPY")):
        return "npz" if head.startswith(b"PK") else "npy"
    if looks_compressed(head):
        try:
            head = first_bytes(path, compressed=True)
        except InputError:
            if head.startswith(b"\x1f\x8b"):  # Text can look like a zlib header, but not like gzip's.
                raise
        if starts_with_record(head):
            return "tfrecord"
    # A data file with a damaged start must not pass for a stray file, and be left out.
    if SHARD_NAME.fullmatch(path.name) or ".tfrec" in path.suffix or Path(f"{path}.meta").is_file():
        return None if path.suffix == ".meta" else "tfrecord"
    return "idx" if is_idx(head) else {".npz": "npz", ".npy": "npy"}.get(path.suffix)


def recognise(path: Path, hints: Hints) -> Source:
    if (path / DATASET_INDEX).is_file() and b"quantgate.dataset" in first_bytes(path / DATASET_INDEX):
        return StoredSource.of(path, DatasetIndex.parse((path / DATASET_INDEX).read_bytes(), path / DATASET_INDEX))
    base, names = list_files(path)
    pictures = [name for name in names[:2000] if is_image(base, name)]
    kinds = {} if len(pictures) > 20 else {name: kind for name in names if (kind := _kind(base / name))}
    if len(pictures) > len(kinds):
        return ImageFolder(base, names, hints.labels, hints.classes, hints.decoding())
    if not kinds:
        raise InputError(f"{path} is not a dataset: it is not {_KNOWN}")
    if len(set(kinds.values())) > 1:
        raise InputError(f"{path} holds files of several kinds ({quoted(kinds, 4)}); name one dataset's files")
    paths, kind = [base / name for name in kinds], next(iter(kinds.values()))
    if kind == "tfrecord":
        return _open_records(path, paths, hints)
    if kind == "idx":
        return _open_idx(path, paths, hints)
    if kind == "npy":
        arrays = {file.stem if len(paths) > 1 else "input": open_npy(file) for file in paths}
        if len(arrays) < len(paths):
            raise InputError(f"{path} holds .npy files of the same name in several folders; give one folder")
        return _with_labels(path, arrays, hints)
    _check_one_split(path, paths)
    parts: dict[str, Source] = {str(file): _with_labels(file, open_npz(file), hints) for file in paths}
    if len({tuple(part.description.classes or ()) for part in parts.values()}) > 1:
        raise InputError(f"the files in {path} name different classes; give a classes file")
    return Chain(parts) if len(parts) > 1 else parts[str(paths[0])]


def _with_labels(where: Path, arrays: dict[str, ArrayFile], hints: Hints) -> Source:
    name = hints.label_feature or next(
        (name for name in ("label", "labels") if name in arrays and not hints.outputs), None
    )
    if name and name not in arrays:
        raise InputError(f'{where} has no array "{name}"; it has {quoted(arrays)}')
    labels = arrays.pop(name) if name else None
    if hints.labels:
        opener = {"npy": open_npy, "idx": open_idx}.get(_kind(hints.labels) or "")
        if opener is None:
            raise InputError(f"labels for arrays must be a .npy or an IDX file, and {hints.labels} is neither")
        labels = opener(hints.labels)
    return ArraySource(where, arrays, labels, hints.classes)


def _open_idx(where: Path, paths: list[Path], hints: Hints) -> Source:
    files = {path: open_idx(path) for path in paths}
    samples = [path for path, file in files.items() if len(file.shape) > 1]
    if len(samples) != 1:
        raise InputError(f"{where} must hold one IDX file of samples, but holds {quoted(p.name for p in samples)}")
    arrays = {"image": files.pop(samples[0])}
    if files:
        arrays["label"] = next(iter(files.values()))
    return _with_labels(where, arrays, hints)


def _open_records(where: Path, paths: list[Path], hints: Hints) -> Source:
    _check_one_split(where, paths)
    if hints.labels:
        raise InputError("TFRecords carry their own labels: set label_feature, not labels")
    filled = [path for path in paths if path.stat().st_size or Path(f"{path}.meta").is_file()]
    first = next((run for path in filled for run in read_runs(path)), None)
    if first is None:
        raise InputError(f"{where} holds no samples")
    if hints.image_feature or "image/encoded" in first.features(0):
        return ImageRecords(filled, hints.image_feature or "image/encoded", hints.label_feature, hints.decoding())
    parts: dict[str, Source] = {
        str(path): TensorRecordSource(path, hints.label_feature, labelled=not hints.outputs) for path in filled
    }
    return Chain(parts) if len(parts) > 1 else parts[str(filled[0])]


def _check_one_split(where: Path, paths: list[Path]) -> None:
    """Training data mixed in, or a shard left out, would give a wrong accuracy that looks right."""
    shards = [match for path in paths if (match := SHARD_NAME.fullmatch(path.name))]
    stems = {match["stem"] for match in shards}
    splits = {word for word in ("train", "val", "test") for path in paths if path.name.lower().startswith(word)}
    if len(stems) > 1 or len(splits) > 1:
        found = sorted(stems if len(stems) > 1 else splits)
        raise InputError(f"{where} holds the splits {quoted(found)}; give one, as a prefix or a glob")
    chosen = where.is_file() or any(mark in str(where) for mark in "*?[")
    if shards and not chosen and len(shards) != int(shards[0]["total"]):
        raise InputError(
            f"{where} has {len(shards)} of {int(shards[0]['total'])} shards; to use only those, name them by a glob"
        )
