"""Small changes to a .tflite's bytes, which the tools that read it need."""

import copy
import io
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from airflow_plugin.core.backends.model_cards import OWN_CARD_FILE
from airflow_plugin.core.base.errors import quoted

_WEIGHT_ALIGNMENT_BYTES = 16
_PLACE_OF_A_TENSORS_NAME = 10
"""In the table of a flatbuffer's fields, whose generated code can read a text but not say where it lies."""
_METADATA_NAME = "TFLITE_METADATA"


def carry_over_metadata(source: Path, quantized: Path, interface: str, note: Callable[[str], None]) -> None:
    """Append the files, such as labels, that LiteRT's metadata tools appended to the source as a zip archive."""
    if names := [name for name in _append_files_of(source.read_bytes(), quantized) if name != OWN_CARD_FILE]:
        note(f"the files that were appended to the float model are kept: {quoted(names)}")
    if _has_metadata(source) and not _has_metadata(quantized):
        note("the float model's metadata does not survive quantisation; add it to the result again")
    elif _has_metadata(source) and interface != "float32":
        note(f"the metadata is kept, but its normalisation is that of a float input; check that it suits {interface}")


def _append_files_of(source: bytes, tflite: Path) -> list[str]:
    if not zipfile.is_zipfile(io.BytesIO(source)):
        return []
    with zipfile.ZipFile(io.BytesIO(source)) as appended, zipfile.ZipFile(tflite, "a") as archive:
        for member in appended.infolist():
            archive.writestr(copy.copy(member), appended.read(member))
        return appended.namelist()


def add_legacy_signature(tflite: Path, name: str, signature_def: bytes) -> None:
    """Store a serialised SignatureDef in the one place where TensorFlow Serving looks for it."""
    table = flexbuffers.Builder()
    with table.Map():
        table.Key(name)
        # The server reads a string, and the builder's own method for those takes only text.
        table._WriteBlob(signature_def, append_zero=True, type_=flexbuffers.Type.STRING)
    add_metadata(tflite, "signature_defs_metadata", bytes(table.Finish()))


def add_metadata(tflite: Path, name: str, value: bytes) -> None:
    content = tflite.read_bytes()
    model = unpacked(content)
    model.buffers.append(schema.BufferT(data=np.frombuffer(value, np.uint8)))
    entry = schema.MetadataT(name=name, buffer=len(model.buffers) - 1)
    model.metadata = [*(model.metadata or []), entry]
    repack(model, content, tflite)


def repack(model: Any, before: bytes, tflite: Path) -> None:
    """Write a changed model, without the weights that it no longer reads, and with the files that were appended."""
    drop_unread_weights(model)
    codes, model.operatorCodes = model.operatorCodes, []  # TensorFlow's calibrator refuses a kind that is never used.
    for operator in (operator for graph in model.subgraphs for operator in graph.operators or ()):
        operator.opcodeIndex = number_of_operator(model, codes[operator.opcodeIndex])
    tflite.write_bytes(packed(model, len(before)))
    _append_files_of(before, tflite)


def drop_unread_weights(model: Any) -> None:
    graph = model.subgraphs[0]
    ends = [
        each for operator in graph.operators for each in (operator.inputs, operator.outputs, operator.intermediates)
    ]
    needed = {index for indices in (graph.inputs, graph.outputs, *ends) if indices is not None for index in indices}
    for index, tensor in enumerate(graph.tensors):
        if index not in needed:
            tensor.buffer, tensor.quantization = 0, None
    kept = {
        holder.buffer
        for holder in (*(model.metadata or ()), *(tensor for each in model.subgraphs for tensor in each.tensors))
    }
    kept.update(() if model.metadataBuffer is None else model.metadataBuffer)
    model.buffers = [buffer if number in kept else schema.BufferT() for number, buffer in enumerate(model.buffers)]


def number_of_operator(model: Any, code: Any) -> int:
    """Return the place of this kind of operator in the model's list, to which it is added if need be."""
    known = list(map(vars, model.operatorCodes))
    if vars(code) not in known:
        model.operatorCodes.append(code)
    return [*known, vars(code)].index(vars(code))


def unpacked(content: bytes) -> Any:
    """Return the model as objects that can be changed."""
    model = schema.ModelT.InitFromPackedBuf(content)
    for buffer in model.buffers:
        if buffer.offset > 1:  # Its weights lie after the flatbuffer, where packing it again would lose them.
            buffer.data, buffer.offset, buffer.size = np.frombuffer(content, np.uint8, buffer.size, buffer.offset), 0, 0
    return model


class _AligningBuilder(flatbuffers.Builder):  # type: ignore[misc]
    """The schema wants weights at multiples of 16 bytes, and a microcontroller relies on it. Python's code omits it."""

    def CreateNumpyVector(self, values: Any) -> Any:
        if values.dtype == np.uint8:
            self.Prep(_WEIGHT_ALIGNMENT_BYTES, values.size)
        return super().CreateNumpyVector(values)


def packed(model: Any, size: int) -> bytes:
    builder = _AligningBuilder(size)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def read_metadata(tflite: Path, name: str) -> bytes | None:
    model = schema.Model.GetRootAs(tflite.read_bytes())
    for entry in map(model.Metadata, range(model.MetadataLength())):
        if entry.Name() == name.encode():
            return bytes(model.Buffers(entry.Buffer()).DataAsNumpy())
    return None


def _has_metadata(tflite: Path) -> bool:
    return read_metadata(tflite, _METADATA_NAME) is not None


def with_plain_constants(tflite: bytes) -> bytes:
    """Drop litert-torch's mark on its weights, which would make the quantiser leave them in float.

    The mark is renamed to a word of the same length, so that every offset in the file stays right.
    """
    return tflite.replace(b"keep_stablehlo_constant", b"drop_stablehlo_constant")


def with_tensors_renamed(tflite: bytes, new_names: Mapping[bytes, bytes]) -> bytes:
    """Each new name has the length of its old one, so that every offset in the file stays right."""
    content = bytearray(tflite)
    graph = schema.Model.GetRootAs(content).Subgraphs(0)
    for tensor in map(graph.Tensors, range(graph.TensorsLength() if new_names else 0)):
        if name := new_names.get(tensor.Name()):
            start = tensor._tab.Vector(tensor._tab.Offset(_PLACE_OF_A_TENSORS_NAME))
            content[start : start + len(name)] = name
    return bytes(content)


def with_fixed_shapes(tflite: bytes) -> bytes:
    """Fix a dynamic batch at one sample. It would convert to TOSA, but the result would not be valid."""
    model = unpacked(tflite)
    for graph in model.subgraphs:
        for tensor in graph.tensors:
            tensor.shapeSignature = None  # This leaves `shape`, which is that of one sample.
    return packed(model, len(tflite))
