"""Encoded images, in folders or TFRecords. They are decoded in parallel, and only when they are read."""

import abc
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.base.host import map_in_order
from airflow_plugin.core.data.blocks import Array, Arrays, Block, check_record_size, join_blocks
from airflow_plugin.core.data.compression import first_bytes
from airflow_plugin.core.data.images import recipes
from airflow_plugin.core.data.images.placement import Placement, plan_placement
from airflow_plugin.core.data.record_framing import read_record_groups
from airflow_plugin.core.data.source import Rows, Source
from airflow_plugin.core.documents.dataset import Description, Preprocessing
from airflow_plugin.core.documents.recording import ImageFacts
from airflow_plugin.core.documents.tensor import Tensor

IMAGE_ARRAY = "image"
_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".heic", ".avif")
_FIRST_BYTES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF87a", b"GIF89a", b"II*\0", b"MM\0*")
_MAX_SKIP_NOTES = 10


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def is_image(base: Path, name: str) -> bool:
    """Tell an image by its content or its name, so that a broken one is not taken for a stray file."""
    return has_image_suffix(name) or starts_as_image(first_bytes(base / name, 12))


def starts_as_image(content: bytes) -> bool:
    return content.startswith(_FIRST_BYTES) or content[8:12] == b"WEBP"


@dataclass(frozen=True)
class Decoding:
    """How to turn encoded images into arrays."""

    settings: Preprocessing
    workers: int
    skip_bad: bool
    note: Callable[[str], None]


@dataclass(frozen=True)
class EncodedImage:
    id: int | str
    label: int | None
    where: str
    """The file's path, or a record's place for error messages."""
    content: bytes | None = None
    """None for a file, which is read by the thread that decodes it."""
    columns: Arrays = field(default_factory=dict)
    target: Callable[[Placement], Array] | None = None

    def load(self) -> bytes:
        if self.content is not None:
            return self.content
        with open(self.where, "rb", buffering=0) as file:
            check_record_size(self.where, os.fstat(file.fileno()).st_size)
            return file.readall()

    def as_block(self, fingerprint: int, arrays: Arrays, targets: Array | None = None) -> Block:
        """Return a block of this one sample. Its fingerprint is that of the encoded bytes."""
        labels = None if self.label is None else np.array([self.label])
        return Block(arrays, np.array([self.id]), labels, np.array([fingerprint], np.uint64), targets, self.columns)


class DecodedImage(NamedTuple):
    sample: Block
    facts: ImageFacts
    where: str


@dataclass(frozen=True)
class KnownImages:
    facts: dict[int, ImageFacts] = field(default_factory=dict)
    """By fingerprint."""
    fingerprints: dict[str, int] = field(default_factory=dict)
    """By path, for the files that need not even be read."""


@dataclass(frozen=True)
class _Skipped:
    reason: str


class ImageSource(Source):
    """Decodes the images that a subclass lists."""

    def __init__(self, decoding: Decoding, labelled: bool, has_ids: bool, classes: list[str] | None) -> None:
        self._decoding = decoding
        self.skipped: list[str] = []
        settings = decoding.settings
        self._dtype = settings.dtype or "float32"
        frame, channels = settings.frame or (-1, -1), settings.channels or 3
        shape = (channels, *frame) if settings.layout == "NCHW" else (*frame, channels)
        self.description = Description(
            tensors=[Tensor(name=IMAGE_ARRAY, dtype=self._dtype, shape=tuple(settings.shape or shape))],
            labelled=labelled,
            has_ids=has_ids or decoding.skip_bad,  # After a skip, a sample's number is no longer its row.
            classes=classes,
            preprocessing=settings,
        )

    @abc.abstractmethod
    def _images(self) -> Iterator[EncodedImage]: ...

    def total(self) -> int:
        if self.count is None:
            self.count = sum(1 for _ in self._images())
        return self.count

    def catalog(self) -> Iterator[Block]:
        images = self._images()
        while blocks := [image.as_block(xxh3_64_intdigest(image.load()), {}) for image in islice(images, 4096)]:
            yield join_blocks(blocks)

    def read(self, rows: Rows = None) -> Iterator[Block]:
        return (image.sample for image in self.decode_unless_known(rows, KnownImages()))

    def decode_unless_known(self, rows: Rows, known: KnownImages) -> Iterator[DecodedImage]:
        """Yield the images one by one. Those that are `known` get their labels, but no pixels."""
        chosen_rows = rows if rows is None or isinstance(rows, range) else set(rows.tolist())
        images = (image for row, image in enumerate(self._images()) if chosen_rows is None or row in chosen_rows)
        group_size = 8 if self._decoding.settings.image_size else 1  # A photo that is not resized can be large.
        groups = iter(lambda: list(islice(images, group_size)), [])

        def decode_group(group: list[EncodedImage]) -> list[DecodedImage | _Skipped]:
            return [self._decode(image, known) for image in group]

        for result in itertools.chain.from_iterable(map_in_order(decode_group, groups, self._decoding.workers)):
            if isinstance(result, _Skipped):
                self._count_skipped(result.reason)
                continue
            for note in result.facts.notes:
                self._decoding.note(note)
            yield result

    def _count_skipped(self, reason: str) -> None:
        if reason not in self.skipped:  # A source can be read more than once.
            self.skipped.append(reason)
            if len(self.skipped) <= _MAX_SKIP_NOTES:
                self._decoding.note(f"skipped {reason}")

    def _decode(self, image: EncodedImage, known: KnownImages) -> DecodedImage | _Skipped:
        if image.where in known.fingerprints:
            content, fingerprint = b"", known.fingerprints[image.where]
        else:
            content = image.load()
            fingerprint = xxh3_64_intdigest(content)
        try:
            arrays, facts = ({}, known.facts[fingerprint]) if fingerprint in known.facts else self._pixels_of(content)
            target = None
            if image.target:
                target = image.target(plan_placement(facts.original_size, self._decoding.settings))[np.newaxis]
        except recipes.BadImageError as error:
            if self._decoding.skip_bad:
                return _Skipped(f"{image.where}: {error}")
            raise InputError(f"cannot use {image.where}: {error}; mend it, or set skip_bad_images") from None
        return DecodedImage(image.as_block(fingerprint, arrays, target), facts, image.where)

    def _pixels_of(self, content: bytes) -> tuple[Arrays, ImageFacts]:
        settings = self._decoding.settings
        notes: list[str] = []
        whole = recipes.decode(content, settings, notes.append)
        cropped = recipes.fit_to_frame(whole, settings)
        if whole.shape == cropped.shape and settings.resize not in (None, size := min(whole.shape[:2])):
            notes.append(
                f"images that are {whole.shape[0]} × {whole.shape[1]} already are enlarged and cropped; "
                f"set resize to {size} to keep them"
            )
        batch = recipes.reshape(recipes.normalise(cropped[np.newaxis], settings, self._dtype), settings)
        facts = ImageFacts(original_size=whole.shape[:2], stored_shape=batch.shape[1:], notes=tuple(notes))
        return {IMAGE_ARRAY: batch}, facts


class ImageRecords(ImageSource):
    """TFRecords with one encoded image in each, as ImageNet is usually stored."""

    def __init__(self, paths: list[Path], image_feature: str, label_feature: str | None, decoding: Decoding) -> None:
        self._paths, self._image_feature, self._label_feature = paths, image_feature, label_feature
        self.count = None
        first_record = next(read_record_groups(*paths)).features(0)
        if not label_feature and "image/class/label" in first_record:
            self._label_feature = "image/class/label"
        super().__init__(decoding, labelled=self._label_feature is not None, has_ids=False, classes=None)

    def _images(self) -> Iterator[EncodedImage]:
        numbers = itertools.count()
        for group in read_record_groups(*self._paths):
            for row in range(len(group)):
                features, where = group.features(row), group.where(row)
                content = _single_value(features, self._image_feature, "bytes_list", "image_feature", where)
                label = None
                if self._label_feature:
                    label = _single_value(features, self._label_feature, "int64_list", "label_feature", where)
                yield EncodedImage(next(numbers), label, where, content)


def _single_value(features: Any, name: str, list_field: str, argument: str, where: str) -> Any:
    values = getattr(features[name], list_field).value if name in features else []
    if len(values) != 1:
        raise InputError(
            f'{where} has no single value in "{name}"; set {argument} to one of {quoted(sorted(features), 20)}'
        )
    return values[0]
