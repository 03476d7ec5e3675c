"""Storing images as a dataset, and decoding only those that an earlier result lacks.

The parts are small, and where one ends depends only on its last image. A new image therefore changes one part and
leaves the others as they were, so that they can be hard links to an earlier result's. The files are the same with an
earlier result or without one, and neither dataset needs the other afterwards.
"""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, starmap
from pathlib import Path
from typing import NamedTuple

import numpy as np
from blake3 import blake3

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.host import map_in_order
from airflow_plugin.core.data.blocks import Array, Block, join_blocks
from airflow_plugin.core.data.images.encoded import IMAGE_ARRAY, DecodedImage, ImageSource, KnownImages
from airflow_plugin.core.data.parts import CATALOG_FILE, PartsSource, StoredRows, merge_shapes, write_part
from airflow_plugin.core.data.prepared import PreparedSource
from airflow_plugin.core.data.saving import Survey, finish_dataset, range_of
from airflow_plugin.core.data.source import Rows
from airflow_plugin.core.documents.dataset import DatasetIndex, DatasetSummary, Description, ValueRange
from airflow_plugin.core.documents.recording import DecodedImages, ImageFacts, ImagePart
from airflow_plugin.core.job import Job
from airflow_plugin.core.store.locations import link_or_copy
from airflow_plugin.core.store.shards import part_name

_USUAL_PART_BYTES = 2 << 20
_MAX_USUAL_PART_ROWS = 128
_LONGEST_OVER_USUAL = 4
_WRITING_THREADS = 2
_MAX_PARTS_PER_TASK = 32
_DIGEST_CHARACTERS = 32


class _EarlierImages:
    """The images that an earlier dataset holds. Without one that was preprocessed alike, there are none."""

    def __init__(self, job: Job, description: Description) -> None:
        self.known = KnownImages()
        self.parts: dict[str, tuple[Path, ImagePart]] = {}
        """By digest."""
        if not job.earlier_result:
            return
        index = DatasetIndex.read_from(job.earlier_result.path)
        if index.description.preprocessing != description.preprocessing:
            return
        source, images = (
            PartsSource.in_folder(job.earlier_result.path, index),
            DecodedImages.read_from(job.earlier_result.path),
        )
        fingerprints = source.whole_catalog().source_fingerprints().tolist()
        by_file_digest = dict(zip(images.file_digests, fingerprints, strict=True))
        digests = {path: digest[:_DIGEST_CHARACTERS] for path, digest in job.file_digests.items()}
        self.known = KnownImages(
            facts=dict(zip(fingerprints, (images.facts[place] for place in images.facts_of_samples), strict=True)),
            fingerprints={path: by_file_digest[digest] for path, digest in digests.items() if digest in by_file_digest},
        )
        self.parts = {part.digest: (file.path, part) for file, part in zip(source.parts, images.parts, strict=True)}
        self._rows = {fingerprint: row for row, fingerprint in enumerate(fingerprints)}
        self._stored = StoredRows(source)

    def pixels_of(self, sample: Block) -> Array:
        """Return the sample's own pixels, or else the ones that are stored for it."""
        arrays = sample.arrays or next(self._stored.take(np.array([self._rows[int(sample.source_fingerprints()[0])]])))
        return arrays[IMAGE_ARRAY]


class _StoredPart(NamedTuple):
    entry: ImagePart
    labels: Block
    """The samples without their pixels."""
    facts: list[ImageFacts]
    file_digests: list[str]


def save_images(
    job: Job, source: PreparedSource, description: Description, rows: Rows, survey: Survey
) -> DatasetSummary:
    assert isinstance(source.source, ImageSource)
    earlier_result, (tensor,) = _EarlierImages(job, description), description.tensors

    def store(number: int, images: list[DecodedImage]) -> _StoredPart:
        labels = source.shift_labels(join_blocks([replace(image.sample, arrays={}) for image in images]))
        entry = _store_part(job.output / part_name(number), labels, images, earlier_result)
        digests = [job.file_digests.get(image.where, "")[:_DIGEST_CHARACTERS] for image in images]
        return _StoredPart(entry, labels, [image.facts for image in images], digests)

    groups = _cut_into_parts(
        source.source.decode_unless_known(rows, earlier_result.known), np.dtype(tensor.dtype).itemsize
    )
    parts, target_shapes = [], set()
    stored = map_in_order(lambda task: list(starmap(store, task)), _share_into_tasks(groups), _WRITING_THREADS)
    for part in chain.from_iterable(stored):
        survey.add(part.labels)
        survey.ranges.setdefault(IMAGE_ARRAY, ValueRange()).merge(part.entry.range)
        if part.labels.targets is not None:
            target_shapes.add(part.labels.targets.shape[1:])
        parts.append(part._replace(labels=replace(part.labels, targets=None)))
        job.progress(survey.count, source.count if rows is None else len(rows))

    if not parts:
        raise InputError("no usable samples are left")
    catalog, images = join_blocks([part.labels for part in parts]), _describe_images(parts)
    write_part(job.output / CATALOG_FILE, catalog, names=[])
    images.write_into(job.output)
    shapes = [[tensor.model_copy(update={"shape": shape})] for shape in {facts.stored_shape for facts in images.facts}]
    description = description.model_copy(update={"tensors": functools.reduce(merge_shapes, shapes)})
    index = DatasetIndex(description=description, parts=[len(part.labels) for part in parts])
    return DatasetSummary(
        **dict(finish_dataset(job, index, target_shapes, survey)),
        skipped=source.skipped_images(),
        reused_samples=int(
            np.isin(catalog.source_fingerprints(), np.array(list(earlier_result.known.facts), np.uint64)).sum()
        ),
    )


def _describe_images(parts: list[_StoredPart]) -> DecodedImages:
    places: dict[ImageFacts, int] = {}
    facts_of_samples = [places.setdefault(facts, len(places)) for part in parts for facts in part.facts]
    return DecodedImages(
        facts=list(places),
        facts_of_samples=facts_of_samples,
        file_digests=[digest for part in parts for digest in part.file_digests],
        parts=[part.entry for part in parts],
    )


def _cut_into_parts(images: Iterable[DecodedImage], bytes_per_value: int) -> Iterator[list[DecodedImage]]:
    part: list[DecodedImage] = []
    for image in images:
        if part and _layout(image) != _layout(part[0]):
            yield part
            part = []
        part.append(image)
        row_bytes = math.prod(image.facts.stored_shape) * bytes_per_value
        usual_rows = max(1, min(_MAX_USUAL_PART_ROWS, _USUAL_PART_BYTES // row_bytes))
        ends_a_part = int(image.sample.source_fingerprints()[0]) % usual_rows == 0
        if ends_a_part or len(part) >= _LONGEST_OVER_USUAL * usual_rows:
            yield part
            part = []
    if part:
        yield part


def _share_into_tasks(parts: Iterable[list[DecodedImage]]) -> Iterator[list[tuple[int, list[DecodedImage]]]]:
    """Number the parts, and end a thread's task after each that has new pixels.

    The parts between those take no memory and little time. As tasks of their own they would fill the queue, and no two
    of the others would be written at once.
    """
    task = []
    for number, images in enumerate(parts):
        task.append((number, images))
        if len(task) == _MAX_PARTS_PER_TASK or any(image.sample.arrays for image in images):
            yield task
            task = []
    yield task


def _layout(image: DecodedImage) -> object:
    targets = image.sample.targets
    return image.facts.stored_shape, None if targets is None else (targets.dtype, targets.shape)


def _store_part(path: Path, labels: Block, images: list[DecodedImage], earlier_result: _EarlierImages) -> ImagePart:
    digest = _digest_of(labels)
    if digest in earlier_result.parts:
        earlier_path, entry = earlier_result.parts[digest]
        link_or_copy(earlier_path, path)
        return entry
    pixels = np.concatenate([earlier_result.pixels_of(image.sample) for image in images])
    write_part(path, replace(labels, arrays={IMAGE_ARRAY: pixels}), [IMAGE_ARRAY])
    return ImagePart(digest=digest, range=range_of(pixels))


def _digest_of(labels: Block) -> str:
    """Digest every member of a part but the pixels, for which the fingerprints stand."""
    hasher = blake3()
    columns = [labels.columns[name] for name in sorted(labels.columns)]
    for array in (labels.ids, labels.labels, labels.fingerprints, labels.targets, *columns):
        hasher.update(b"none" if array is None else f"{array.dtype.str}{array.shape}".encode() + array.tobytes())
    return hasher.hexdigest(16)
