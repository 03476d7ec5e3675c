"""Taking over the outputs of an earlier recording of the same model, for samples with the same content."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from airflow_plugin.core.artifacts.inputs import LocalInput
from airflow_plugin.core.data.blocks import Array, Block, row_count
from airflow_plugin.core.data.checksums import RowHashes
from airflow_plugin.core.data.parts import PartsSource
from airflow_plugin.core.data.stored_rows import StoredRows, stretches_of
from airflow_plugin.core.documents.matching import FedPart, FedParts
from airflow_plugin.core.documents.recording import RecordingIndex

HASHES_FILE = "fed.npy"
NEW = -1
"""In place of a row of the forerunner, for a sample that it lacks."""
_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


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


class Forerunner:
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
