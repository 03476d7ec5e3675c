"""The protobuf messages of TensorFlow and TensorFlow Serving that we read or write.

The official classes import all of TensorFlow. These hold only the fields that we use, in a private pool, so
they coexist with the official ones. Other fields pass through as unknown. Messages cross pools as bytes.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each field is "name number type". A type ends in [] if repeated, and in {} if it is a map's value.
_MESSAGES = {
    "Dim": "size 1 int64",
    "TensorShapeProto": "dim 2 Dim[], unknown_rank 3 bool",
    "TensorProto": "dtype 1 int32, tensor_shape 2 TensorShapeProto, tensor_content 4 bytes, "
    "float_val 5 float[], double_val 6 double[], int_val 7 int32[], string_val 8 bytes[], "
    "scomplex_val 9 float[], int64_val 10 int64[], bool_val 11 bool[], dcomplex_val 12 double[], "
    "half_val 13 int32[], uint32_val 16 uint32[], uint64_val 17 uint64[]",
    "BytesList": "value 1 bytes[]",
    "FloatList": "value 1 float[]",
    "Int64List": "value 1 int64[]",
    "Feature": "bytes_list 1 BytesList, float_list 2 FloatList, int64_list 3 Int64List",
    "Features": "feature 1 Feature{}",
    "Example": "features 1 Features",
    "TensorInfo": "name 1 string, dtype 2 int32, tensor_shape 3 TensorShapeProto",
    "SignatureDef": "inputs 1 TensorInfo{}, outputs 2 TensorInfo{}, method_name 3 string, defaults 4 TensorProto{}",
    "SignatureDefMap": "signature_def 1 SignatureDef{}",
    "Int64Value": "value 1 int64",
    "Any": "type_url 1 string, value 2 bytes",
    "ModelSpec": "name 1 string, version 2 Int64Value, signature_name 3 string, version_label 4 string",
    "PredictRequest": "model_spec 1 ModelSpec, inputs 2 TensorProto{}, output_filter 3 string[]",
    "PredictResponse": "outputs 1 TensorProto{}, model_spec 2 ModelSpec",
    "PredictLog": "request 1 PredictRequest",
    "PredictionLog": "predict_log 6 PredictLog",
    "GetModelMetadataRequest": "model_spec 1 ModelSpec, metadata_field 2 string[]",
    "GetModelMetadataResponse": "model_spec 1 ModelSpec, metadata 2 Any{}",
    "GetModelStatusRequest": "model_spec 1 ModelSpec",
    "StatusProto": "error_code 1 int32, error_message 2 string",
    "ModelVersionStatus": "version 1 int64, state 2 int32, status 3 StatusProto",
    "GetModelStatusResponse": "model_version_status 1 ModelVersionStatus[]",
    "HealthCheckRequest": "service 1 string",
    "HealthCheckResponse": "status 1 int32",
}
_Field = descriptor_pb2.FieldDescriptorProto


def _add_field(owner: descriptor_pb2.DescriptorProto, name: str, number: int, kind: str) -> None:
    field = owner.field.add(name=name, number=number)
    field.label = _Field.LABEL_REPEATED if kind[-1] in "]}" else _Field.LABEL_OPTIONAL
    if kind.endswith("{}"):
        entry = owner.nested_type.add(name=f"{name.title().replace('_', '')}Entry")
        entry.options.map_entry = True
        _add_field(entry, "key", 1, "string")
        _add_field(entry, "value", 2, kind[:-2])
        kind = f"{owner.name}.{entry.name}"
    kind = kind.removesuffix("[]")
    if kind[0].isupper():
        field.type, field.type_name = _Field.TYPE_MESSAGE, f".quantgate.{kind}"
    else:
        field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")


def _pool() -> descriptor_pool.DescriptorPool:
    file = descriptor_pb2.FileDescriptorProto(name="quantgate.proto", package="quantgate", syntax="proto3")
    for name, fields in _MESSAGES.items():
        owner = file.message_type.add(name=name)
        for field, number, kind in map(str.split, fields.split(",")):
            _add_field(owner, field, int(number), kind)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_POOL = _pool()


@cache
def message(name: str) -> Any:
    """The class of the named message."""
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"quantgate.{name}"))


def varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def read_varint(data: bytes, position: int) -> tuple[int, int]:
    """The value, and the position after it."""
    value = 0
    for shift in range(0, 70, 7):
        value |= (data[position] & 0x7F) << shift
        position += 1
        if data[position - 1] < 0x80:
            break
    return value, position


def spans(data: bytes, within: slice, *path: int) -> Iterator[slice]:
    """Where the nested length-delimited field lies in a message that is known to be well formed."""
    position = within.start
    while position < within.stop:
        tag, position = read_varint(data, position)
        if tag & 7 in (1, 5):
            position += 8 if tag & 7 == 1 else 4
            continue
        size, position = read_varint(data, position)
        if tag & 7 == 2:
            field, position = slice(position, position + size), position + size
            if tag >> 3 == path[0]:
                yield from spans(data, field, *path[1:]) if path[1:] else [field]
