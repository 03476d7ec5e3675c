"""Lining two recordings and a dataset up, sample by sample and output by output."""

import os
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any, NamedTuple

import numpy as np

from airflow_plugin.core.backends.feeding import dequantize
from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.data.blocks import Array, Arrays, Block, is_text, join_blocks, rows_per_block
from airflow_plugin.core.data.class_numbers import check_same_classes
from airflow_plugin.core.data.source import Source, TargetsOf, is_background, keep_rows
from airflow_plugin.core.data.tensor_matching import match_tensors
from airflow_plugin.core.documents.dataset import Pooling
from airflow_plugin.core.documents.tensor import Tensor, format_shape, shapes_fit
from airflow_plugin.core.stages.record.reading import Recording


class OutputPair(NamedTuple):
    reference: Tensor
    candidate: Tensor


def pair_outputs(
    reference: list[Tensor], candidate: list[Tensor], output_map: dict[str, str] | None
) -> list[OutputPair]:
    partners = match_tensors(
        reference, candidate, lambda one, other: shapes_fit(one.shape, other.shape), output_map, "output_map"
    )
    if missing := [tensor.name for tensor in reference if tensor.name not in partners]:
        raise InputError(
            f"the reference's outputs {quoted(missing)} have no clear partner among the candidate's "
            f"{quoted(tensor.name for tensor in candidate)}; set output_map, as REFERENCE=CANDIDATE"
        )
    return [_on_one_scale(OutputPair(tensor, partners[tensor.name])) for tensor in reference]


def _on_one_scale(pair: OutputPair) -> OutputPair:
    """Give an output that is integers with no scale, as a device writes them, its partner's scale, or refuse it."""
    if _is_raw(pair.reference) == _is_raw(pair.candidate):
        return pair
    raw, other = pair if _is_raw(pair.reference) else reversed(pair)
    if other.dtype == raw.dtype:  # The other side is taken for a recording of the same model.
        return OutputPair(*(other.model_copy(update={"name": side.name}) for side in pair))
    if other.scale or other.dtype.startswith("float"):
        raise InputError(
            f'"{raw.name}" is raw {raw.dtype} with no scale, and its partner is not; '
            "give the recording's URI, or outputs that were written with --dequantize"
        )
    return pair  # The other side is plain integers too, such as class numbers.


def _is_raw(tensor: Tensor) -> bool:
    return tensor.dtype in ("int8", "uint8", "int16") and tensor.scale is None


def real_values(
    pairs: list[OutputPair], reference: Block, candidate: Block, any_shape: Collection[str] = ()
) -> tuple[Arrays, Arrays]:
    """Return both blocks' outputs dequantised, and both under the reference's names.

    Only those in `any_shape` may differ in shape between the two.
    """
    reference_values, candidate_values = {}, {}
    for pair in pairs:
        name = pair.reference.name
        reference_values[name] = _dequantized(reference, pair.reference)
        candidate_values[name] = _dequantized(candidate, pair.candidate)
        reference_shape, candidate_shape = reference_values[name].shape[1:], candidate_values[name].shape[1:]
        if name not in any_shape and reference_shape != candidate_shape:
            raise InputError(
                f'each sample of "{name}" is {format_shape(reference_shape)} in reference, but '
                f"{format_shape(candidate_shape)} in candidate; nothing is broadcast, so store both in one shape"
            )
    return reference_values, candidate_values


def _dequantized(block: Block, tensor: Tensor) -> Array:
    return dequantize(block.arrays[tensor.name], tensor.scale, tensor.zero_point)


def row_order(reference: Source, other: Source, other_name: str) -> Array | None:
    """Return the row of `other` for each row of `reference`, or None if they are in step already."""
    reference_ids, other_ids = reference.ids(), other.ids()
    if not (reference.description.has_ids and other.description.has_ids) and len(reference_ids) == len(other_ids):
        # A file without ids has only its row numbers, which say nothing against ids of another kind.
        _refuse_shuffled_row_numbers(reference_ids if reference.description.has_ids else other_ids, other_name)
        return None
    if reference_ids.dtype.kind != other_ids.dtype.kind:
        reference_ids, other_ids = reference_ids.astype(str), other_ids.astype(str)
    if np.array_equal(reference_ids, other_ids):
        return None
    lacking, extra = np.setdiff1d(reference_ids, other_ids), np.setdiff1d(other_ids, reference_ids)
    if len(lacking) or len(extra) or len(reference_ids) != len(other_ids):
        detail = f"it lacks the samples {quoted(lacking, 4)}" if len(lacking) else f"it adds {quoted(extra, 4)}"
        raise InputError(
            f"{other_name} has {len(other_ids):,} samples and reference has {len(reference_ids):,}, and {detail}; "
            "both must come from the same dataset"
        )
    by_id = np.argsort(other_ids)
    return by_id[np.searchsorted(other_ids, reference_ids, sorter=by_id)]


def _refuse_shuffled_row_numbers(ids: Array, other_name: str) -> None:
    rows = np.arange(len(ids))
    if ids.dtype.kind == "i" and np.array_equal(np.sort(ids), rows) and not np.array_equal(ids, rows):
        raise InputError(
            f"of reference and {other_name}, one has shuffled row numbers as ids and the other has no ids, so their "
            "order is unclear; give recordings by URI, or add a sample_id array"
        )


@dataclass(frozen=True)
class AlignedSource:
    """A source, read in the order of the reference's samples."""

    source: Source
    order: Array | None = None
    """Its row for each row of the reference, or None if they are the same."""

    def in_order(self, column: Array) -> Array:
        return column if self.order is None else column[self.order]

    def own_row(self, reference_row: int) -> int:
        return reference_row if self.order is None else int(self.order[reference_row])

    def labels(self) -> Array | None:
        if not self.source.description.labelled:
            return None
        labels = self.catalog.labels
        return None if labels is None else self.in_order(labels)

    def fingerprints(self) -> Array:
        return self.in_order(self.catalog.source_fingerprints())

    def targets(self) -> "AlignedSource | None":
        """Return the labels that are more than class numbers, as a source whose one array is `label`."""
        return AlignedSource(TargetsOf(self.source), self.order) if self.source.description.target else None

    @cached_property
    def catalog(self) -> Block:
        """The catalog, in the source's own order."""
        return self.source.whole_catalog()

    def read(self, reference_rows: Array | None = None) -> Iterator[Block]:
        blocks = self.source.read() if self.order is None else _read_reordered(self.source, self.order)
        return keep_rows(blocks, reference_rows)


def _read_reordered(source: Source, order: Array) -> Iterator[Block]:
    """Yield the rows in the given order, by way of a temporary file. The blocks' ids are then row numbers."""
    if all(map(is_text, source.first_sample().arrays.values())):  # Texts have no fixed size, and are small.
        yield Block(join_blocks(list(source.read()))[order].arrays, order)
        return
    with tempfile.TemporaryFile() as file:
        row_type = _write_rows(source, file)
        size, step = row_type.itemsize, rows_per_block(row_type.itemsize)
        for start in range(0, len(order), step):
            row_numbers = order[start : start + step]
            content = b"".join(os.pread(file.fileno(), size, row * size) for row in row_numbers.tolist())
            rows = np.frombuffer(content, row_type)
            yield Block({name: rows[name] for name in row_type.names or ()}, row_numbers)


def _write_rows(source: Source, file: IO[bytes]) -> np.dtype[Any]:
    """Write each sample's arrays as one record of fixed size, and return that record's type."""
    row_type = None
    for block in source.read():
        block_type = np.dtype([(name, array.dtype, array.shape[1:]) for name, array in block.arrays.items()])
        if row_type is not None and row_type != block_type:
            raise InputError("the samples differ in both order and shape; store them in the same order")
        row_type, rows = block_type, np.empty(len(block), block_type)
        for name, array in block.arrays.items():
            rows[name] = array
        file.write(rows.tobytes())
    file.flush()
    assert row_type is not None
    return row_type


def in_step(streams: Sequence[Iterator[Block]], most_values: int) -> Iterator[list[Block]]:
    """Yield one block from each stream at a time, all of equal length. Reading each to its end also verifies it."""
    current = [next(stream, None) for stream in streams]
    while blocks := [block for block in current if block is not None]:
        if len(blocks) < len(streams):
            raise InputError("the recordings and the dataset differ in their number of usable samples")
        values_per_sample = sum(array[:1].size for array in blocks[0].arrays.values())
        rows = min(*map(len, blocks), max(1, most_values // max(1, values_per_sample)))
        yield [block[:rows] for block in blocks]
        current = [
            block[rows:] if len(block) > rows else next(stream, None)
            for block, stream in zip(blocks, streams, strict=True)
        ]


class Pairing:
    def __init__(
        self,
        reference: Recording,
        candidate: Recording,
        dataset: Source | None,
        output_map: dict[str, str] | None = None,
    ) -> None:
        self.reference, self.candidate = reference, candidate
        self.output_pairs = pair_outputs(
            reference.source.description.tensors, candidate.source.description.tensors, output_map
        )
        self.reference_outputs = AlignedSource(reference.source)
        self.candidate_outputs = AlignedSource(
            candidate.source, row_order(reference.source, candidate.source, "candidate")
        )
        self.dataset = AlignedSource(dataset, row_order(reference.source, dataset, "dataset")) if dataset else None
        self.targets = self.dataset.targets() if self.dataset else None
        self.labels = None if self.targets else self._agreed_labels()
        descriptions = [source.description for source in (dataset, reference.source, candidate.source) if source]
        self.class_names = next((description.classes for description in descriptions if description.classes), None)
        self.card = next((side.model.card for side in (reference, candidate) if side.model and side.model.card), None)
        if self.card and self.targets:
            self.class_names = self.class_names or self.card.classes
        self.is_synthetic = any(description.synthetic for description in descriptions)
        self.check_classes_of("candidate", candidate.source.description.classes)

    @property
    def pooling(self) -> Pooling | None:
        """How token vectors were pooled when either side was recorded."""
        indexes = filter(None, (self.reference.index, self.candidate.index))
        return next((index.pooling for index in indexes if index.pooling), None)

    def in_batches(self) -> "Pairing | None":
        """Return the same with the candidate's second recording, if it has one. A promoted model may have one too."""
        if self.candidate.in_batches is None:
            return None
        names = {pair.reference.name: pair.candidate.name for pair in self.output_pairs}
        dataset = self.dataset.source if self.dataset else None
        return Pairing(self.reference.in_batches or self.reference, self.candidate.in_batches, dataset, names)

    @property
    def inputs(self) -> list[Tensor]:
        """The arrays that the models were fed, as far as they are known."""
        if self.dataset:
            return self.dataset.source.description.tensors
        return self.reference.index.dataset.tensors if self.reference.index else []

    @cached_property
    def is_background(self) -> Array:
        """Marks the samples that are only searched."""
        if self.dataset is None or not self.dataset.source.description.background_column:
            return np.zeros(self.reference.source.total(), bool)
        return self.dataset.in_order(is_background(self.dataset.source.description, self.dataset.catalog))

    def _agreed_labels(self) -> Array | None:
        """Return the labels, of which the recordings and the dataset may each hold a copy."""
        sources = [self.reference_outputs, self.candidate_outputs, self.dataset]
        labels_by_source = [source.labels() for source in sources if source]
        copies = [labels for labels in labels_by_source if labels is not None]
        if not all(np.array_equal(copies[0], labels) for labels in copies):
            raise InputError("the recordings and the dataset hold different labels; use one dataset for all of them")
        return copies[0] if copies else None

    def check_classes_of(self, name: str, classes: list[str] | None) -> None:
        """Refuse a class list in another order. A shorter one may just be of a pool that lacks some classes."""
        if classes and self.class_names and len(classes) == len(self.class_names):
            check_same_classes("the dataset", self.class_names, name, classes)
