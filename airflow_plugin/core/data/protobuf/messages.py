"""Protobuf classes from a short table of their fields."""

from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Why not the official classes: importing `tensorflow_serving.apis.predict_pb2` imports all of TensorFlow, which takes
# about 6 s of CPU and 700 MB in every recording, server and load client. These classes take 0.2 s and 12 MB.

_Field = descriptor_pb2.FieldDescriptorProto
_POOL = descriptor_pool.DescriptorPool()
"""A private pool, so that these classes and the official ones can share a process. They meet only as bytes."""


class Messages:
    """A set of message classes, which are its attributes.

    >>> Messages("shapes", {"Dim": "size 1 int64", "Shape": "dim 2 Dim[]"}).Shape()

    Each field is "name number type". A type ends in [] if it is repeated, and in {} if it is the value of a map with
    text keys. Only the fields in use need be listed, since the others pass through as unknown.
    """

    def __init__(self, name: str, fields_by_message: Mapping[str, str], uses: "Messages | None" = None) -> None:
        """`uses` holds further messages that the fields may name."""
        self._package = f"quantgate.{name}"
        self._own_names, self._uses = set(fields_by_message), uses
        file = descriptor_pb2.FileDescriptorProto(name=self._package, package=self._package, syntax="proto3")
        if uses:
            file.dependency.append(uses._package)
        for message_name, fields in fields_by_message.items():
            message = file.message_type.add(name=message_name)
            for field_name, number, field_type in map(str.split, fields.split(",")):
                self._add_field(message, field_name, int(number), field_type)
        _POOL.Add(file)

    def __getattr__(self, name: str) -> Any:
        if name not in self._own_names:
            raise AttributeError(name)
        message_class = message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"{self._package}.{name}"))
        setattr(self, name, message_class)
        return message_class

    def _add_field(self, message: descriptor_pb2.DescriptorProto, name: str, number: int, field_type: str) -> None:
        field = message.field.add(name=name, number=number)
        field.label = _Field.LABEL_REPEATED if field_type.endswith(("[]", "{}")) else _Field.LABEL_OPTIONAL
        item_type = field_type.rstrip("[]{}")
        if field_type.endswith("{}"):  # To protobuf, a map is a list of entries of a nested type.
            entry = message.nested_type.add(name=f"{name.title().replace('_', '')}Entry")
            entry.options.map_entry = True
            self._add_field(entry, "key", 1, "string")
            self._add_field(entry, "value", 2, item_type)
            field.type, field.type_name = _Field.TYPE_MESSAGE, f".{self._package}.{message.name}.{entry.name}"
        elif item_type[0].isupper():
            owner = self._uses if self._uses and item_type not in self._own_names else self
            field.type, field.type_name = _Field.TYPE_MESSAGE, f".{owner._package}.{item_type}"
        else:
            field.type = _Field.Type.Value(f"TYPE_{item_type.upper()}")


TENSORFLOW_MESSAGES = Messages(
    "tensorflow",
    {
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
    },
)
