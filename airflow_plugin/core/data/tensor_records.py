"""Arm MLIA's .tfrec: a TFRecord with one serialised tensor for each feature, and a .meta file beside it."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import IO, Any

import numpy as np
from google.protobuf.message import DecodeError

from airflow_plugin.core.data.blocks import Array, Arrays, Block, regroup
from airflow_plugin.core.data.labels import class_numbers
from airflow_plugin.core.data.limits import rows_per_block
from airflow_plugin.core.data.protobuf import tensor_proto
from airflow_plugin.core.data.protobuf.builder import message, spans
from airflow_plugin.core.data.record_framing import Run, frame, read_runs
from airflow_plugin.core.data.source import Stream
from airflow_plugin.core.documents.base import Json
from airflow_plugin.core.wording.errors import InputError, quoted


class TensorRecordSource(Stream):
    def __init__(self, path: Path, label_feature: str | None = None, labelled: bool = True) -> None:
        self._path = path
        self._label = (label_feature or "label") if labelled else ""
        self._meta = Path(f"{path}.meta")
        self.count, self._types = self._read_meta()
        self._kinds: dict[str, str] | None = None
        self.describe_by_first_sample(path)
        if label_feature and not self.description.labelled:
            raise InputError(f'{path} has no feature "{label_feature}"; it has {quoted(self._kinds or ())}')

    def _read_meta(self) -> tuple[int | None, dict[str, str]]:
        if not self._meta.is_file():
            return None, {}
        try:
            meta = json.loads(self._meta.read_bytes())
            count = meta.get("count")
            return None if count is None else int(count), dict(meta.get("type_map", {}))
        except (ValueError, TypeError, AttributeError, OverflowError):
            raise InputError(f"{self._meta} is damaged: it must be JSON with type_map and count") from None

    def stream(self) -> Iterator[Block]:
        for large, group in groupby(self._blocks(), lambda block: len(block) > 64):
            blocks = iter(group)
            yield from blocks if large else regroup(blocks, lambda block: rows_per_block(block.row_bytes))

    def _blocks(self) -> Iterator[Block]:
        count = offset = 0
        for run in read_runs(self._path):
            if (together := self._decode_together(run)) is not None:
                yield self._block(run, 0, together)
            else:
                for row in range(len(run.payloads)):
                    yield self._block(run, row, {n: _one_row(a) for n, a in self._decode(run, row).items()})
            count, offset = count + len(run.payloads), run.offset + run.payloads.size + 16 * len(run.payloads)
        if self.count is not None and count != self.count:
            raise InputError(
                f"{self._path} ends after record {count:,} at offset {offset:,}, but {self._meta.name} says "
                f"that it has {self.count:,}; write it again, or remove {self._meta.name} if the data is right"
            )

    def _block(self, run: Run, row: int, arrays: Arrays) -> Block:
        start, count = run.number + row, len(next(iter(arrays.values())))
        labels = arrays.pop(self._label, None) if len(arrays) > 1 else None
        numbers = None if labels is None else class_numbers(run.where(row), labels)
        return Block(arrays, np.arange(start, start + count), numbers)

    def _decode(self, run: Run, row: int) -> Arrays:
        features = run.features(row)
        arrays = {}
        for name in sorted(features):
            try:
                arrays[name] = _feature_array(features[name], name == self._label)
            except (ValueError, DecodeError) as error:
                raise InputError(
                    f'{run.where(row)}: the feature "{name}" is not a serialised tensor ({error}); '
                    "for records of encoded images, set image_feature"
                ) from None
        kinds = {name: array.dtype.name for name, array in arrays.items()}
        if kinds != self._kinds:
            wanted = self._kinds or kinds | self._types
            if kinds != wanted or not kinds:
                source = "the first record" if self._kinds else self._meta.name
                raise InputError(f"{run.where(row)} holds {kinds}, but {source} has {wanted}")
            self._kinds = kinds
        return arrays

    def _decode_together(self, run: Run) -> Arrays | None:
        """Decode one record, then slice the values out of all those that differ from it only in values.

        Writers order the features freely, so a run can need several such templates.
        """
        count = len(run.payloads)
        if count < 4:
            return None
        pieces: list[tuple[Array, Arrays]] = []
        left = np.arange(count)
        while len(left):
            sample = self._decode(run, int(left[0]))
            template = run.payloads[left[0]]
            places = _value_spans(template.tobytes(), sample)
            shapes = {name: _one_row(array).shape[1:] for name, array in sample.items()}
            if places is None or len(pieces) > 24:
                return None
            if pieces and shapes != {name: array.shape[1:] for name, array in pieces[0][1].items()}:
                return None
            edges = [0, *sorted(edge for span in places.values() for edge in (span.start, span.stop)), len(template)]
            fixed = np.concatenate([np.arange(*gap) for gap in zip(edges[::2], edges[1::2], strict=True)])
            same = (run.payloads[:, fixed][left] == template[fixed]).all(axis=1)
            rows = slice(None) if same.all() and not pieces else left[same]
            values = {
                name: np.ascontiguousarray(run.payloads[rows, span]).view(sample[name].dtype).reshape(-1, *shapes[name])
                for name, span in sorted(places.items())
            }
            pieces.append((left[same], values))
            left = left[~same]
        if len(pieces) == 1:
            return pieces[0][1]
        order = np.argsort(np.concatenate([numbers for numbers, _ in pieces]))
        return {name: np.concatenate([values[name] for _, values in pieces])[order] for name in pieces[0][1]}


def _one_row(array: Array) -> Array:
    """A record's tensor has a leading 1. One without it is the sample as a whole."""
    return array if array.shape[:1] == (1,) else array[np.newaxis]


def _feature_array(feature: Any, is_label: bool) -> Array:
    if is_label and feature.int64_list.value:
        return np.array([feature.int64_list.value], np.int64)
    if len(feature.bytes_list.value) != 1:
        raise ValueError("it does not hold one byte string")
    array = tensor_proto.decode(message("TensorProto").FromString(feature.bytes_list.value[0]))
    if array.dtype == object:
        raise ValueError("it holds text")
    return array


def _value_spans(record: bytes, sample: Arrays) -> dict[str, slice] | None:
    places = {}
    for entry in spans(record, slice(0, len(record)), 1, 1):
        keys, contents = list(spans(record, entry, 1)), list(spans(record, entry, 2, 1, 1, 4))
        if len(keys) != 1 or len(contents) != 1:
            return None
        places[record[keys[0]].decode()] = contents[0]
    whole = all(name in places and 0 < a.nbytes == len(record[places[name]]) for name, a in sample.items())
    return places if whole else None


def write_tensor_records(file: IO[bytes], blocks: Iterable[Block]) -> Json:
    """Write the records, and return the content of the .meta file.

    The label stays out of `type_map`, so that MLIA does not take it for a model input.
    """
    types, count = {}, 0
    for block in blocks:
        types = {name: array.dtype.name for name, array in block.arrays.items()}
        arrays = block.arrays if block.labels is None else {**block.arrays, "label": block.labels}
        for row in range(len(block)):
            example = message("Example")()
            for name, array in arrays.items():
                tensor = tensor_proto.encode(array[row : row + 1], message("TensorProto")())
                example.features.feature[name].bytes_list.value.append(tensor.SerializeToString())
            file.write(frame(example.SerializeToString(deterministic=True)))
        count += len(block)
    return {"type_map": types, "count": count}
