"""Converting between NumPy arrays and TensorFlow's TensorProto messages.

A TensorProto holds its values either as raw bytes in `tensor_content`, or as a list in a field for their type.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from airflow_plugin.core.data.blocks import MAX_RECORD_BYTES, Array
from airflow_plugin.core.documents.tensor import Tensor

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


class _Type(NamedTuple):
    numpy_name: str
    list_field: str
    tensorflow_name: str


_TYPES_BY_NUMBER = {
    1: _Type("float32", "float_val", "float"),
    2: _Type("float64", "double_val", "double"),
    3: _Type("int32", "int_val", "int32"),
    4: _Type("uint8", "int_val", "uint8"),
    5: _Type("int16", "int_val", "int16"),
    6: _Type("int8", "int_val", "int8"),
    7: _Type("object", "string_val", "string"),
    8: _Type("complex64", "scomplex_val", "complex64"),
    9: _Type("int64", "int64_val", "int64"),
    10: _Type("bool", "bool_val", "bool"),
    17: _Type("uint16", "int_val", "uint16"),
    18: _Type("complex128", "dcomplex_val", "complex128"),
    19: _Type("float16", "half_val", "half"),
    22: _Type("uint32", "uint32_val", "uint32"),
    23: _Type("uint64", "uint64_val", "uint64"),
}
TYPE_NUMBERS = {entry.numpy_name: number for number, entry in _TYPES_BY_NUMBER.items()}
_FLOAT_LIST_NUMBERS = {"float_val": 5, "double_val": 6, "scomplex_val": 9, "dcomplex_val": 12}


def dtype_of(type_number: int) -> str:
    if type_number in _TYPES_BY_NUMBER:
        return _TYPES_BY_NUMBER[type_number].numpy_name
    return f"TensorFlow type {type_number}"


def tensorflow_name(dtype: str) -> str:
    """Return the name that TensorFlow's error messages have for a NumPy type."""
    return _TYPES_BY_NUMBER[TYPE_NUMBERS[dtype]].tensorflow_name if dtype in TYPE_NUMBERS else dtype


def shape_of(message: Any) -> tuple[int, ...] | None:
    return None if message.unknown_rank else tuple(dim.size for dim in message.dim)


def set_shape(message: Any, shape: tuple[int, ...] | None) -> None:
    message.unknown_rank = shape is None
    message.SetInParent()  # A scalar's shape is empty, but must still be present.
    for size in shape or ():
        message.dim.add(size=size)


def decode_tensor(tensor: Any) -> Array:
    """Read either encoding by TensorFlow's rules. Raises ValueError for a malformed tensor."""
    shape = shape_of(tensor.tensor_shape)
    if tensor.dtype not in _TYPES_BY_NUMBER:
        raise ValueError(f"{dtype_of(tensor.dtype)} is not supported")
    if shape is None or any(size < 0 for size in shape):
        raise ValueError(f"its shape is {shape}")
    entry = _TYPES_BY_NUMBER[tensor.dtype]
    dtype, count = np.dtype(entry.numpy_name), math.prod(shape)
    if content := tensor.tensor_content:
        values = _decode_strings(content, count) if dtype.hasobject else np.frombuffer(content, dtype)
        return values.reshape(shape)
    if count * dtype.itemsize > MAX_RECORD_BYTES:
        raise ValueError(f"its shape {shape} is over the limit of {MAX_RECORD_BYTES:,} bytes")
    return _decode_list(getattr(tensor, entry.list_field), dtype, count).reshape(shape)


def _decode_list(listed: Any, dtype: np.dtype[Any], count: int) -> Array:
    if dtype.hasobject:
        values = np.array(list(listed), object)
    elif dtype == np.float16:  # The list holds each value's bits.
        values = np.array(listed).astype(np.uint16).view(dtype)
    elif dtype.kind == "c":  # Real and imaginary parts alternate.
        values = np.array(listed, np.finfo(dtype).dtype).view(dtype)
    else:
        values = np.array(listed).astype(dtype, copy=False)
    if len(values) < count:  # A short list repeats its last value, and an empty one means zeros.
        zero = b"" if dtype.hasobject else 0
        filler = values[-1] if len(values) else zero
        values = np.concatenate([values, np.full(count - len(values), filler, dtype)])
    return values[:count]


def _decode_strings(content: bytes, count: int) -> Array:
    """Read all the strings' lengths, and then the strings, which is how `tensor_content` holds them."""
    position, sizes, texts = 0, [], []
    try:
        for _ in range(count):
            size, position = read_varint(content, position)
            sizes.append(size)
    except IndexError:
        raise ValueError("its strings are cut short") from None
    for size in sizes:
        texts.append(content[position : position + size])
        position += size
    if position != len(content):
        raise ValueError("its strings do not match their lengths")
    return np.array(texts, object)


def encode_tensor(array: Array, tensor: Any, *, as_list: bool = False) -> Any:
    """Fill an empty TensorProto and return it. TensorFlow Serving replies with lists, and takes either encoding."""
    tensor.dtype = TYPE_NUMBERS["object" if array.dtype.kind in "OS" else array.dtype.name]
    list_field = _TYPES_BY_NUMBER[tensor.dtype].list_field
    set_shape(tensor.tensor_shape, array.shape)
    if not as_list and list_field != "string_val":
        tensor.tensor_content = array.tobytes()
    elif list_field in _FLOAT_LIST_NUMBERS:  # On the wire, a list of floats is their bytes, which spares a loop.
        tensor.MergeFromString(length_delimited_field(_FLOAT_LIST_NUMBERS[list_field], array.tobytes()))
    else:
        values = array.reshape(-1).view(np.uint16) if list_field == "half_val" else array.reshape(-1)
        getattr(tensor, list_field).extend(values.tolist())
    return tensor


def signature_tensors(infos_by_key: Any) -> list[Tensor]:
    """Describe a SignatureDef's `inputs` or `outputs`, sorted by key."""
    return [
        Tensor(name=key, tensor_name=info.name, dtype=dtype_of(info.dtype), shape=shape_of(info.tensor_shape))
        for key, info in sorted(infos_by_key.items(), key=lambda item: item[0])
    ]
