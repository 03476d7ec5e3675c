"""Decoding many .tfrec records at once.

Records of one dataset usually differ only in their tensors' values. So one record is parsed as a template, and the
values of all that match it elsewhere are sliced out at the same places.
"""

from collections.abc import Callable, Iterable

import numpy as np

from airflow_plugin.core.data.blocks import Array, Arrays, join_arrays, slice_arrays
from airflow_plugin.core.data.protobuf.wire import find_fields
from airflow_plugin.core.data.record_framing import RecordGroup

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
