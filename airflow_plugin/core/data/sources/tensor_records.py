"""Arm MLIA's .tfrec format: TFRecords with one serialised tensor in each feature, and a .meta file beside them."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import IO, Any

import numpy as np
from google.protobuf.message import DecodeError

from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.base.values import Json
from airflow_plugin.core.data.blocks import (
    Array,
    Arrays,
    Block,
    join_arrays,
    regroup,
    row_count,
    rows_per_block,
    slice_arrays,
)
from airflow_plugin.core.data.class_numbers import class_numbers
from airflow_plugin.core.data.protobuf.messages import TENSORFLOW_MESSAGES
from airflow_plugin.core.data.protobuf.tensor_proto import decode_tensor, encode_tensor, find_fields
from airflow_plugin.core.data.record_framing import RecordGroup, frame_record, read_record_groups
from airflow_plugin.core.data.source import SequentialSource, describe_block
from airflow_plugin.core.documents.dataset import DrawnLabels

# Why not parse every record with protobuf: on records of 640 bytes, that reads about 18,000 in a CPU second, and this
# over 600,000. A small model runs 18,000 samples a second on each core, so parsing would halve a recording's speed.

_MIN_RECORDS = 4
_MAX_TEMPLATES = 25
"""Writers order a record's features freely, and four features have 24 orders."""
# Field numbers: Example.features and Features.feature; then within such an entry its key, and its value's
# Feature.bytes_list, BytesList.value and TensorProto.tensor_content.
_ENTRY_PATH, _KEY_PATH, _CONTENT_PATH = (1, 1), (1,), (2, 1, 1, 4)


def slice_tensors(group: RecordGroup, decode_record: Callable[[int], Arrays]) -> Arrays | None:
    """Return the tensors of all the group's records, or None if they have to be parsed one by one."""
    if len(group) < _MIN_RECORDS:
        return None
    piece_rows: list[Array] = []
    pieces: list[Arrays] = []
    remaining = np.arange(len(group))
    while len(remaining):
        sample, template = decode_record(int(remaining[0])), group.payloads[remaining[0]]
        places = _value_places(template.tobytes(), sample)
        if places is None or len(pieces) == _MAX_TEMPLATES or (pieces and _shapes(sample) != _shapes(pieces[0])):
            return None
        fixed = _bytes_outside(places.values(), len(template))
        matches = (group.payloads[:, fixed][remaining] == template[fixed]).all(axis=1)
        if matches.all() and not pieces:
            return _cut_values(group.payloads, slice(None), places, sample)
        piece_rows.append(remaining[matches])
        pieces.append(_cut_values(group.payloads, remaining[matches], places, sample))
        remaining = remaining[~matches]
    file_order = np.argsort(np.concatenate(piece_rows))
    return slice_arrays(join_arrays(pieces), file_order)


def _shapes(arrays: Arrays) -> dict[str, tuple[int, ...]]:
    return {name: array.shape[1:] for name, array in arrays.items()}


def _value_places(record: bytes, sample: Arrays) -> dict[str, slice] | None:
    """Return where each tensor's raw values lie in the record, or None if one is not stored as raw bytes."""
    places = {}
    for entry in find_fields(record, slice(0, len(record)), _ENTRY_PATH):
        keys, contents = list(find_fields(record, entry, _KEY_PATH)), list(find_fields(record, entry, _CONTENT_PATH))
        if len(keys) != 1 or len(contents) != 1:
            return None
        places[record[keys[0]].decode()] = contents[0]
    for name, array in sample.items():
        if name not in places or not 0 < array.nbytes == len(record[places[name]]):
            return None
    return places


def _bytes_outside(places: Iterable[slice], record_bytes: int) -> Array:
    is_outside = np.ones(record_bytes, bool)
    for place in places:
        is_outside[place] = False
    return np.flatnonzero(is_outside)


def _cut_values(payloads: Array, rows: slice | Array, places: dict[str, slice], sample: Arrays) -> Arrays:
    arrays = {}
    for name, array in sample.items():
        values = np.ascontiguousarray(payloads[rows, places[name]]).view(array.dtype)
        arrays[name] = values.reshape(-1, *array.shape[1:])
    return arrays


class _NoClassLabelError(InputError):
    """Among the first records, it shows that the labels are values, masks or boxes."""


class TensorRecordSource(SequentialSource):
    def __init__(
        self, path: Path, label_feature: str | None = None, labelled: bool = True, has_offset: bool = False
    ) -> None:
        self._path, self._has_offset = path, has_offset
        self._label_feature = (label_feature or "label") if labelled else ""
        self._meta_file = Path(f"{path}.meta")
        self.count, self._declared_types, drawn = self._read_meta()
        self._first_types: dict[str, str] = {}
        self._has_class_labels = True
        try:
            first = next(self.stream(), None)
        except _NoClassLabelError:
            self._has_class_labels = False
            first = next(self.stream(), None)
        if first is None:
            raise InputError(f"{path} holds no samples")
        self.description = describe_block(first)
        if drawn and not label_feature:
            drawn.restore_in(self.description)
        if label_feature and not (self.description.labelled or self.description.target):
            raise InputError(f'{path} has no feature "{label_feature}"; it has {quoted(self._first_types)}')

    def _read_meta(self) -> tuple[int | None, dict[str, str], DrawnLabels | None]:
        """Return the number of records, each feature's type and what the labels are, if a .meta file says them."""
        if not self._meta_file.is_file():
            return None, {}, None
        try:
            meta = json.loads(self._meta_file.read_bytes())
            count = meta.get("count")
            drawn = DrawnLabels.model_validate(meta["labels"]) if "labels" in meta else None
            return None if count is None else int(count), dict(meta.get("type_map", {})), drawn
        except (ValueError, TypeError, AttributeError, OverflowError):
            raise InputError(f"{self._meta_file} is damaged: it must be JSON with type_map and count") from None

    def stream(self) -> Iterator[Block]:
        for are_large, blocks in groupby(self._decoded_blocks(), lambda block: len(block) > 64):
            if are_large:  # Joining them would not be worth the copy.
                yield from blocks
            else:
                yield from regroup(blocks, lambda block: rows_per_block(block.row_bytes))

    def _decoded_blocks(self) -> Iterator[Block]:
        count = end_offset = 0
        for group in read_record_groups(self._path):
            if (arrays := slice_tensors(group, partial(self._decode_record, group))) is not None:
                yield self._block(group, 0, arrays)
            else:
                for row in range(len(group)):
                    yield self._block(group, row, self._decode_record(group, row))
            count, end_offset = count + len(group), group.offset_of(len(group))
        if self.count is not None and count != self.count:
            meta = self._meta_file.name
            raise InputError(
                f"{self._path} ends after record {count:,} at offset {end_offset:,}, but {meta} says "
                f"that it has {self.count:,}; write it again, or remove {meta} if the data is right"
            )

    def _block(self, group: RecordGroup, row: int, arrays: Arrays) -> Block:
        start = group.first_number + row
        ids = np.arange(start, start + row_count(arrays))
        labels = arrays.pop(self._label_feature, None) if len(arrays) > 1 else None
        if labels is None or not self._has_class_labels:
            return Block(arrays, ids, targets=labels)
        if (numbers := class_numbers(labels, self._has_offset)) is None:
            raise _NoClassLabelError(f"{group.where(row)} has a label that is no class number, unlike those before it")
        return Block(arrays, ids, numbers)

    def _decode_record(self, group: RecordGroup, row: int) -> Arrays:
        """Return the record's tensors, each with a leading axis of one sample."""
        features = group.features(row)
        arrays = {}
        for name in sorted(features):
            try:
                array = _feature_array(features[name], is_label=name == self._label_feature)
            except (ValueError, DecodeError) as error:
                raise InputError(
                    f'{group.where(row)}: the feature "{name}" is not a serialised tensor ({error}); '
                    "for records of encoded images, set image_feature"
                ) from None
            arrays[name] = array if array.shape[:1] == (1,) else array[np.newaxis]
        types = {name: array.dtype.name for name, array in arrays.items()}
        if not types or types != self._first_types:
            self._check_types(types, group.where(row))
            self._first_types = types
        return arrays

    def _check_types(self, types: dict[str, str], where: str) -> None:
        if self._first_types:
            authority, expected_types = "the first record", self._first_types
        else:
            authority, expected_types = self._meta_file.name, types | self._declared_types
        if not types or types != expected_types:
            raise InputError(f"{where} holds {types}, but {authority} has {expected_types}")


def _feature_array(feature: Any, is_label: bool) -> Array:
    if is_label and feature.int64_list.value:
        return np.array([feature.int64_list.value], np.int64)
    if len(feature.bytes_list.value) != 1:
        raise ValueError("it does not hold one byte string")
    array = decode_tensor(TENSORFLOW_MESSAGES.TensorProto.FromString(feature.bytes_list.value[0]))
    if array.dtype == object:
        raise ValueError("it holds text")
    return array


def write_tensor_records(file: IO[bytes], blocks: Iterable[Block]) -> Json:
    """Write the records, and return the content of the .meta file.

    The label stays out of `type_map`, so that MLIA does not take it for a model input.
    """
    types, count = {}, 0
    for block in blocks:
        types = {name: array.dtype.name for name, array in block.arrays.items()}
        columns = block.arrays_and_labels()
        for row in range(len(block)):
            example = TENSORFLOW_MESSAGES.Example()
            for name, array in columns.items():
                tensor = encode_tensor(array[row : row + 1], TENSORFLOW_MESSAGES.TensorProto())
                example.features.feature[name].bytes_list.value.append(tensor.SerializeToString())
            file.write(frame_record(example.SerializeToString(deterministic=True)))
        count += len(block)
    return {"type_map": types, "count": count}
