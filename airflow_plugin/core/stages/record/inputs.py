"""What the model was fed, and which samples' outputs an earlier recording holds already."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from airflow_plugin.core.backends.feeding import Feed, dequantize
from airflow_plugin.core.backends.runtime import Runtime
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.host import map_in_order
from airflow_plugin.core.base.wording import option
from airflow_plugin.core.data.blocks import Array, Block, row_count
from airflow_plugin.core.data.checksums import Checksum, RowHashes, hash_arrays
from airflow_plugin.core.data.parts import PartsSource, StoredRows, stretches_of
from airflow_plugin.core.data.saving import range_of
from airflow_plugin.core.data.source import Source
from airflow_plugin.core.documents.recording import FedPart, FedParts, InputUse, RecordingIndex
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.store.inputs import LocalInput

HASHES_FILE = "fed.npy"
NEW = -1
"""In place of a row of an earlier result, for a sample that it lacks."""
_WORKERS_FOR_EACH_HELPER = 4
"""Measuring and hashing a sample can take a fifth as long as a quick model, so one reader cannot feed many workers."""
_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class InputMeter:
    def __init__(self, runtime: Runtime, feed: Feed) -> None:
        self._inputs, self._feed = runtime.inputs, feed
        self._limits = runtime.structure().input_limits

    def nothing_used(self) -> dict[str, InputUse]:
        return {tensor.name: InputUse() for tensor in self._inputs}

    def uses_in(self, block: Block) -> dict[str, InputUse]:
        arrays = {name: block.arrays[own_name] for name, own_name in self._feed.array_names.items()}
        return {tensor.name: self._measure(tensor, arrays[tensor.name]) for tensor in self._inputs}

    def refuse_if_mostly_clipped(self, uses: dict[str, InputUse]) -> None:
        for tensor in self._inputs:
            use = uses[tensor.name]
            if 2 * use.clipped > use.values:
                low, high = self._limits[tensor.name]
                remedy = f"scale it as in training, for example with {option('divide_by', 255)}"
                if tensor.dtype == "uint8":
                    remedy = f"keep pixels as they are with {option('dtype', 'uint8')}, or {remedy}"
                raise InputError(
                    f'{use.clipped / use.values:.0%} of the values of "{tensor.name}" would be clipped: the data lies '
                    f"from {use.range.min:.4g} to {use.range.max:.4g}, and the model was calibrated for {low:.4g} to "
                    f"{high:.4g}. Prepare the dataset again and {remedy}, or add {option('ignore', 'clipped_inputs')}"
                )

    def _measure(self, tensor: Tensor, array: Array) -> InputUse:
        use = InputUse(range=range_of(array), values=array.size)
        lowest, highest = use.range.min, use.range.max
        if lowest is None or highest is None:
            return use
        if array.dtype.kind != "f":  # Raw integers are reported as the real values that they stand for.
            use.range.min, use.range.max = dequantize(
                np.array([lowest, highest]), tensor.scale, tensor.zero_point
            ).tolist()
        elif tensor.name in self._limits:
            low, high = self._limits[tensor.name]
            half_step = (high - low) / (2 * (65535 if tensor.dtype == "int16" else 255))  # So much is only rounding.
            if lowest < low - half_step or highest > high + half_step:
                use.clipped = int(np.count_nonzero((array < low - half_step) | (array > high + half_step)))
        return use


class MatchedBlock(NamedTuple):
    samples: Block
    """It may lack its arrays if none of its samples is new."""
    earlier_rows: Array


def content_hashes(inputs: Iterable[RowHashes]) -> Array:
    """Hash all that a model sees of each sample. Unlike a fingerprint, it tells types, shapes and inputs apart."""
    total = np.zeros(1, np.uint64)
    for hashes in inputs:
        layout = np.uint64(xxh3_64_intdigest(f"{hashes.array.dtype.str}{hashes.array.shape[1:]}".encode()))
        total = total * _ODD_MULTIPLIER + (hashes.as_stored ^ layout)
    return total


class EarlierRecording:
    """An earlier recording, or with None an empty one."""

    def __init__(self, recording: LocalInput | None) -> None:
        self.parts: dict[str, FedPart] = {}
        """By digest."""
        self.hashes: Array = np.zeros(0, np.uint64)
        self.reused_count = 0
        if recording:
            self._open(recording.path)
        self._order = np.argsort(self.hashes, kind="stable")
        self._sorted_hashes = self.hashes[self._order]

    def _open(self, folder: Path) -> None:
        self.parts = {part.digest: part for part in FedParts.read_from(folder).parts}
        self.hashes = np.load(folder / HASHES_FILE)
        self._outputs = StoredRows(PartsSource.in_folder(folder, RecordingIndex.read_from(folder)))

    def rows_of(self, hashes: Array) -> Array:
        if not len(self.hashes):
            return np.full(len(hashes), NEW)
        places = self._sorted_hashes.searchsorted(hashes).clip(max=len(self.hashes) - 1)
        return np.where(self._sorted_hashes[places] == hashes, self._order[places], NEW)

    def fill_in(
        self, blocks: Iterable[MatchedBlock], infer: Callable[[Iterable[Block]], Iterator[Block]]
    ) -> Iterator[Block]:
        """Yield every sample's outputs in order. Only the new samples go to `infer`, which reads some way ahead."""
        # For each stretch of known samples those samples, and for each stretch of new ones its length.
        waiting: deque[MatchedBlock | int] = deque()

        def new_samples() -> Iterator[Block]:
            for samples, earlier_rows in blocks:
                for stretch in stretches_of(earlier_rows == NEW):
                    if earlier_rows[stretch.start] == NEW:
                        waiting.append(stretch.stop - stretch.start)
                        yield samples[stretch]
                    else:
                        catalog = Block({}, samples.ids, samples.labels, samples.fingerprints)
                        waiting.append(MatchedBlock(catalog[stretch], earlier_rows[stretch]))

        for outputs in infer(new_samples()):
            while len(outputs):
                due = waiting.popleft()
                if isinstance(due, MatchedBlock):
                    yield from self._outputs_of(due)
                    continue
                if due > len(outputs):
                    waiting.appendleft(due - len(outputs))
                yield outputs[:due]
                outputs = outputs[due:]
        for due in waiting:
            assert isinstance(due, MatchedBlock)
            yield from self._outputs_of(due)

    def _outputs_of(self, known: MatchedBlock) -> Iterator[Block]:
        start = 0
        for arrays in self._outputs.take(known.earlier_rows):
            samples = known.samples[start : start + row_count(arrays)]
            yield Block(arrays, samples.ids, samples.labels, samples.fingerprints)
            start += len(samples)
        self.reused_count += start


class InputReader:
    def __init__(self, meter: InputMeter, feed: Feed, earlier_result: EarlierRecording, workers: int) -> None:
        self._meter, self._earlier_result = meter, earlier_result
        self._helpers = workers // _WORKERS_FOR_EACH_HELPER
        self._fed_names = [feed.array_names[name] for name in sorted(feed.array_names)]
        self.uses = meter.nothing_used()
        self.checksum = Checksum()
        self._hashes: list[Array] = []
        self._parts: list[FedPart] = []

    def read(self, dataset: LocalInput, source: Source, rows: range | None) -> Iterator[MatchedBlock]:
        """Yield the samples. `uses` and `checksum` are whole once the last has passed."""
        if isinstance(source, PartsSource) and dataset.manifest and (numbers := source.whole_parts_of(rows)):
            file_digests = {name: file.digest for name, file in dataset.manifest.files.items()}
            return self._read_parts(source, numbers, file_digests)
        return self._read_blocks(source.read(rows), self.uses, self.checksum)

    def write_into(self, folder: Path) -> None:
        """Keep what a later recording needs to take this one's samples over."""
        np.save(folder / HASHES_FILE, np.concatenate(self._hashes))
        FedParts(parts=self._parts).write_into(folder)

    def _read_parts(self, source: PartsSource, numbers: range, file_digests: dict[str, str]) -> Iterator[MatchedBlock]:
        """A part that an earlier result has read is not opened at all."""
        names = [tensor.name for tensor in source.description.tensors]
        fed_places = [names.index(name) for name in self._fed_names]
        for number in numbers:
            path, size = source.parts[number]
            digest = f"{file_digests[path.name][:32]} {fed_places}"
            first_row = source.first_rows[number] - source.first_rows[numbers.start]
            if known := self._earlier_result.parts.get(digest):
                uses, checksum = known.inputs, Checksum(known.checksum)
                earlier_rows = np.arange(known.first_row, known.first_row + size)
                self._hashes.append(self._earlier_result.hashes[earlier_rows])
                yield MatchedBlock(source.catalog_of_part(number), earlier_rows)
            else:
                uses, checksum = self._meter.nothing_used(), Checksum()
                yield from self._read_blocks(source.read_part(number), uses, checksum)
            self._parts.append(FedPart(digest=digest, first_row=first_row, inputs=uses, checksum=str(checksum)))
            self.checksum.merge(checksum)
            for name, use in uses.items():
                self.uses[name].merge(use)

    def _read_blocks(
        self, blocks: Iterable[Block], uses: dict[str, InputUse], checksum: Checksum
    ) -> Iterator[MatchedBlock]:
        helpers = self._helpers
        for block, own_uses, own_checksum, hashes in (
            map_in_order(self._examine, blocks, helpers) if helpers else map(self._examine, blocks)
        ):
            checksum.merge(own_checksum)
            for name, use in own_uses.items():
                uses[name].merge(use)
            self._hashes.append(hashes)
            yield MatchedBlock(block, self._earlier_result.rows_of(hashes))

    def _examine(self, block: Block) -> tuple[Block, dict[str, InputUse], Checksum, Array]:
        hashes, checksum = hash_arrays(block), Checksum()
        checksum.add(hashes)
        if block.fingerprints is None:
            block = replace(block, fingerprints=np.sum([each.fingerprints for each in hashes.values()], axis=0))
        return block, self._meter.uses_in(block), checksum, content_hashes(hashes[name] for name in self._fed_names)
