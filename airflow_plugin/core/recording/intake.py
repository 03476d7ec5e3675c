"""Reading a dataset for a recording: measuring what is fed, and finding each sample in the forerunner."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from airflow_plugin.core.artifacts.inputs import LocalInput
from airflow_plugin.core.data.blocks import Array, Block
from airflow_plugin.core.data.checksums import Checksum, hash_arrays
from airflow_plugin.core.data.parts import PartsSource
from airflow_plugin.core.data.source import Source
from airflow_plugin.core.documents.matching import FedPart, FedParts
from airflow_plugin.core.documents.recording import InputUse
from airflow_plugin.core.recording.forerunner import HASHES_FILE, Forerunner, MatchedBlock, content_hashes
from airflow_plugin.core.recording.input_use import InputMeter
from airflow_plugin.core.runtimes.feeding import Feed


class Intake:
    def __init__(self, meter: InputMeter, feed: Feed, forerunner: Forerunner) -> None:
        self._meter, self._forerunner = meter, forerunner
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
        """A part that the forerunner has read is not opened at all."""
        names = [tensor.name for tensor in source.description.tensors]
        fed_places = [names.index(name) for name in self._fed_names]
        for number in numbers:
            path, size = source.parts[number]
            digest = f"{file_digests[path.name][:32]} {fed_places}"
            first_row = source.first_rows[number] - source.first_rows[numbers.start]
            if known := self._forerunner.parts.get(digest):
                uses, checksum = known.inputs, Checksum(known.checksum)
                earlier_rows = np.arange(known.first_row, known.first_row + size)
                self._hashes.append(self._forerunner.hashes[earlier_rows])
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
        for block in blocks:
            self._meter.add(block, uses)
            hashes = hash_arrays(block)
            checksum.add(hashes)
            self._hashes.append(content_hashes(hashes[name] for name in self._fed_names))
            if block.fingerprints is None:
                block = replace(block, fingerprints=np.sum([each.fingerprints for each in hashes.values()], axis=0))
            yield MatchedBlock(block, self._forerunner.rows_of(self._hashes[-1]))
