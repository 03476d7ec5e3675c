"""The few pieces of protobuf's wire format that its library does not offer."""

from collections.abc import Iterator, Sequence

_FIXED_64, _LENGTH_DELIMITED, _FIXED_32 = 1, 2, 5
"""Wire types, which are the lowest three bits of a field's tag. The bits above them are the field's number."""


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def length_delimited_field(number: int, content: bytes) -> bytes:
    return _varint(number << 3 | _LENGTH_DELIMITED) + _varint(len(content)) + content


def read_varint(data: bytes, position: int) -> tuple[int, int]:
    """Return the variable-length integer at the position, and the position after it."""
    value = 0
    for shift in range(0, 70, 7):
        byte = data[position]
        value |= (byte & 0x7F) << shift
        position += 1
        if byte < 0x80:
            break
    return value, position


def find_fields(data: bytes, within: slice, path: Sequence[int]) -> Iterator[slice]:
    """Yield where a nested field's content lies in a well-formed message. `path` has a field number for each level."""
    position = within.start
    while position < within.stop:
        tag, position = read_varint(data, position)
        number, wire_type = tag >> 3, tag & 7
        if wire_type in (_FIXED_64, _FIXED_32):
            position += 8 if wire_type == _FIXED_64 else 4
            continue
        size, position = read_varint(data, position)  # Or the whole of an integer field.
        if wire_type == _LENGTH_DELIMITED:
            content = slice(position, position + size)
            position += size
            if number == path[0]:
                yield from find_fields(data, content, path[1:]) if path[1:] else [content]
