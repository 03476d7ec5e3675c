"""Encoded images, in folders or TFRecords, decoded in parallel and only when they are read."""

import abc
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from airflow_plugin.core.data import recipes
from airflow_plugin.core.data.blocks import Block, join
from airflow_plugin.core.data.compression import first_bytes
from airflow_plugin.core.data.label_files import read_classes, read_label_table
from airflow_plugin.core.data.labels import name_labels, normal
from airflow_plugin.core.data.limits import check_record_size
from airflow_plugin.core.data.record_framing import read_runs
from airflow_plugin.core.data.source import Description, Preprocessing, Rows, Source
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.environment.threads import map_in_order
from airflow_plugin.core.wording.errors import InputError, quoted

_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".heic", ".avif")
_MAGIC = (b"\xff\xd8\xff", b"\x89PNG", b"GIF87a", b"GIF89a", b"II*\0", b"MM\0*")
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


def is_image(base: Path, name: str) -> bool:
    """By content, or by a name that promises one, so that a broken image is not taken for a stray file."""
    if name.lower().endswith(_SUFFIXES):
        return True
    head = first_bytes(base / name, 12)
    return head.startswith(_MAGIC) or head[8:] == b"WEBP"


@dataclass(frozen=True)
class Decoding:
    settings: Preprocessing
    workers: int
    skip_bad: bool
    note: Callable[[str], None]


@dataclass(frozen=True)
class _Item:
    id: int | str
    label: int | None
    where: str
    data: bytes | None = None
    """None for a file, which is read by the thread that decodes it."""

    def load(self) -> bytes:
        if self.data is not None:
            return self.data
        with open(self.where, "rb", buffering=0) as file:
            check_record_size(self.where, os.fstat(file.fileno()).st_size)
            return file.readall()

    def block(self, data: bytes) -> Block:
        labels = None if self.label is None else np.array([self.label])
        return Block({}, np.array([self.id]), labels, np.array([xxh3_64_intdigest(data)], np.uint64))


class ImageSource(Source):
    def __init__(self, decoding: Decoding, labelled: bool, has_ids: bool, classes: list[str] | None) -> None:
        self._decoding = decoding
        self.skipped: list[str] = []
        settings = decoding.settings
        self._dtype = settings.dtype or "float32"
        side, channels = settings.image_size or -1, settings.channels or 3
        shape = (channels, side, side) if settings.layout == "NCHW" else (side, side, channels)
        self.description = Description(
            tensors=[Tensor(name="image", dtype=self._dtype, shape=tuple(settings.shape or shape))],
            labelled=labelled,
            has_ids=has_ids or decoding.skip_bad,
            classes=classes,
            preprocessing=settings,
        )

    @abc.abstractmethod
    def _items(self) -> Iterator[_Item]: ...

    def total(self) -> int:
        if self.count is None:
            self.count = sum(1 for _ in self._items())
        return self.count

    def catalog(self) -> Iterator[Block]:
        items = self._items()
        while blocks := [item.block(item.load()) for item in islice(items, 4096)]:
            yield join(blocks)

    def read(self, rows: Rows = None) -> Iterator[Block]:
        wanted = rows if rows is None or isinstance(rows, range) else set(rows.tolist())
        items = (item for row, item in enumerate(self._items()) if wanted is None or row in wanted)
        # Without a resize one decoded photo can be large, so fewer wait.
        groups = iter(lambda: list(islice(items, 8 if self._decoding.settings.image_size else 1)), [])
        for results in map_in_order(lambda group: list(map(self._decode, group)), groups, self._decoding.workers):
            for result in results:
                if isinstance(result, Block):
                    yield result
                elif result not in self.skipped:
                    self.skipped.append(result)
                    if len(self.skipped) <= 10:
                        self._decoding.note(f"skipped {result}")

    def _decode(self, item: _Item) -> Block | str:
        data, settings = item.load(), self._decoding.settings
        try:
            whole = recipes.decode(data, settings)
            pixels = recipes.crop(whole, settings)
        except recipes.BadImageError as error:
            if self._decoding.skip_bad:
                return f"{item.where}: {error}"
            raise InputError(f"cannot decode {item.where}: {error}; mend it, or set skip_bad_images") from None
        if whole.shape == pixels.shape and settings.resize != settings.image_size:
            size = settings.image_size
            self._decoding.note(
                f"images that are {size} × {size} already are enlarged and cropped; set resize to {size} to keep them"
            )
        batch = recipes.normalise(pixels[np.newaxis], settings, self._dtype)
        block = item.block(data)
        block.arrays["image"] = recipes.reshape(batch, settings)
        return block


class ImageFolder(ImageSource):
    def __init__(
        self, base: Path, names: list[str], table: Path | None, classes: list[str] | None, decoding: Decoding
    ) -> None:
        self._base = base
        self._names = sorted((name for name in names if is_image(base, name)), key=normal)
        self.count = len(self._names)
        beside = [name for name in names if "/" not in name and not name.lower().endswith(_SUFFIXES)]
        if classes is None and "classes.txt" in beside:
            classes = read_classes(base / "classes.txt")
            decoding.note("took the class list from classes.txt in the folder")
        folders = None if table else self._class_folders()
        tables = [name for name in beside if name.lower().endswith((".csv", ".tsv"))]
        if not table and not folders and tables:
            if len(tables) > 1:
                raise InputError(f"{base} has the tables {quoted(tables)}; set labels to the one to use")
            table = base / tables[0]
            decoding.note(f"took the labels from {tables[0]} in the folder")
        self._labels = None
        if texts := read_label_table(table, self._names) if table else folders:
            self._labels, classes = name_labels(table or base, texts, classes)
        super().__init__(decoding, self._labels is not None, True, classes)

    def _class_folders(self) -> list[str] | None:
        """Each image's first folder below those that all share. None for a flat folder."""
        depth = 0
        while True:
            steps = [name.split("/")[depth:-1][:1] for name in self._names]
            folders = [step[0] for step in steps if step]
            if not folders:
                return None
            if len(folders) < len(steps):
                raise InputError(
                    f'{self._base} has class folders, but "{self._names[steps.index([])]}" is in none of them; '
                    "move it, or give a table of labels"
                )
            distinct = set(folders)
            deeper = all(name.count("/") > depth + 1 for name in self._names)
            if len(distinct) > 1 and {name.lower() for name in distinct} <= _SPLITS:
                raise InputError(f"{self._base} holds the splits {quoted(sorted(distinct))}; give one of them")
            if len(distinct) > 1:
                return folders
            if not deeper and all(name.count("/") == depth + 1 for name in self._names):
                return None if folders[0].lower() in {"images", "img", "data", *_SPLITS} else folders
            depth += 1

    def _items(self) -> Iterator[_Item]:
        for row, name in enumerate(self._names):
            yield _Item(normal(name), None if self._labels is None else int(self._labels[row]), f"{self._base}/{name}")


class ImageRecords(ImageSource):
    def __init__(self, paths: list[Path], image: str, label: str | None, decoding: Decoding) -> None:
        self._paths, self._image = paths, image
        self.count = None
        first = next(run for path in paths for run in read_runs(path)).features(0)
        self._label = label or ("image/class/label" if "image/class/label" in first else None)
        super().__init__(decoding, self._label is not None, False, None)

    def _items(self) -> Iterator[_Item]:
        records = ((run, row) for path in self._paths for run in read_runs(path) for row in range(len(run.payloads)))
        for number, (run, row) in enumerate(records):
            features, values = run.features(row), []
            wanted = [("image_feature", self._image, "bytes_list"), ("label_feature", self._label, "int64_list")]
            for argument, name, kind in wanted:
                found = getattr(features[name], kind).value if name and name in features else []
                if name and len(found) != 1:
                    raise InputError(
                        f'{run.where(row)} has no single value in "{name}"; '
                        f"set {argument} to one of {quoted(sorted(features), 20)}"
                    )
                values.append(found[0] if name else None)
            yield _Item(number, values[1], run.where(row), values[0])
