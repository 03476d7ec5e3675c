"""Between arrays and TensorProto messages."""

import math
from typing import Any

import numpy as np

from airflow_plugin.core.data.blocks import Array
from airflow_plugin.core.data.limits import MAX_RECORD_BYTES
from airflow_plugin.core.data.protobuf.builder import read_varint, varint
from airflow_plugin.core.documents.tensor import Tensor

# TensorFlow's number for each type, with numpy's name, the typed field, and TensorFlow's name in messages.
_TYPES = {
    1: ("float32", "float_val", "float"), 2: ("float64", "double_val", "double"),
    3: ("int32", "int_val", "int32"), 4: ("uint8", "int_val", "uint8"), 5: ("int16", "int_val", "int16"),
    6: ("int8", "int_val", "int8"), 7: ("object", "string_val", "string"),
    8: ("complex64", "scomplex_val", "complex64"), 9: ("int64", "int64_val", "int64"),
    10: ("bool", "bool_val", "bool"), 17: ("uint16", "int_val", "uint16"),
    18: ("complex128", "dcomplex_val", "complex128"), 19: ("float16", "half_val", "half"),
    22: ("uint32", "uint32_val", "uint32"), 23: ("uint64", "uint64_val", "uint64"),
}  # fmt: skip
TYPE_NUMBERS = {dtype: number for number, (dtype, _, _) in _TYPES.items()}
_RAW_FIELDS = {"float_val": 5, "double_val": 6, "scomplex_val": 9, "dcomplex_val": 12}


def dtype_of(number: int) -> str:
    return _TYPES[number][0] if number in _TYPES else f"TensorFlow type {number}"


def tensorflow_name(dtype: str) -> str:
    return _TYPES[TYPE_NUMBERS[dtype]][2] if dtype in TYPE_NUMBERS else dtype


def shape_of(shape: Any) -> tuple[int, ...] | None:
    return None if shape.unknown_rank else tuple(dim.size for dim in shape.dim)


def set_shape(message: Any, shape: tuple[int, ...] | None) -> None:
    message.unknown_rank = shape is None
    message.SetInParent()
    for size in shape or ():
        message.dim.add(size=size)


def decode(tensor: Any) -> Array:
    """Read either encoding by TensorFlow's rules. Raises ValueError for a malformed tensor."""
    shape = shape_of(tensor.tensor_shape)
    if tensor.dtype not in _TYPES:
        raise ValueError(f"{dtype_of(tensor.dtype)} is not supported")
    if shape is None or any(size < 0 for size in shape):
        raise ValueError(f"its shape is {shape}")
    name, field, _ = _TYPES[tensor.dtype]
    dtype, count = np.dtype(name), math.prod(shape)
    if content := tensor.tensor_content:
        values = _strings(content, count) if name == "object" else np.frombuffer(content, dtype)
        return values.reshape(shape)
    if count * dtype.itemsize > MAX_RECORD_BYTES:
        raise ValueError(f"its shape {shape} is over the limit of {MAX_RECORD_BYTES:,} bytes")
    listed = getattr(tensor, field)
    if name == "object":
        values = np.array(list(listed), object)
    elif name == "float16":
        values = np.array(listed).astype(np.uint16).view(dtype)
    elif dtype.kind == "c":
        values = np.array(listed, np.finfo(dtype).dtype).view(dtype)
    else:
        values = np.array(listed).astype(dtype, copy=False)
    if len(values) < count:  # A short list repeats its last value, and an empty one means zeros.
        last = values[-1] if len(values) else b"" if name == "object" else 0
        values = np.concatenate([values, np.full(count - len(values), last, dtype)])
    return values[:count].reshape(shape)


def _strings(content: bytes, count: int) -> Array:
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


def encode(array: Array, tensor: Any, *, typed: bool = False) -> Any:
    """Fill the empty message: in `tensor_content`, or in the typed field as TensorFlow Serving replies."""
    tensor.dtype = TYPE_NUMBERS["object" if array.dtype.kind in "OS" else array.dtype.name]
    field = _TYPES[tensor.dtype][1]
    set_shape(tensor.tensor_shape, array.shape)
    if not typed and field != "string_val":
        tensor.tensor_content = array.tobytes()
    elif field in _RAW_FIELDS:  # A packed list of floats is their bytes, which spares a Python loop.
        tensor.MergeFromString(varint(_RAW_FIELDS[field] << 3 | 2) + varint(array.nbytes) + array.tobytes())
    else:
        values = array.reshape(-1)
        getattr(tensor, field).extend((values.view(np.uint16) if field == "half_val" else values).tolist())
    return tensor


def described(infos: Any) -> list[Tensor]:
    """The tensors of one side of a SignatureDef."""
    return [
        Tensor(name=key, tensor_name=info.name, dtype=dtype_of(info.dtype), shape=shape_of(info.tensor_shape))
        for key, info in sorted(infos.items(), key=lambda item: item[0])
    ]
