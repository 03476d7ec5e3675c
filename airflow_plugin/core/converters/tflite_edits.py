"""Small changes to a .tflite's bytes, which the tools that read it need."""

import zipfile
from collections.abc import Callable
from pathlib import Path

from airflow_plugin.core.wording.errors import quoted

_METADATA_NAME = b"TFLITE_METADATA"


def carry_over_metadata(source: Path, quantized: Path, interface: str, note: Callable[[str], None]) -> None:
    """Append the files, such as labels, that LiteRT's metadata tools appended to the source as a zip archive."""
    if zipfile.is_zipfile(source):
        with zipfile.ZipFile(source) as appended, zipfile.ZipFile(quantized, "a") as archive:
            for member in appended.infolist():
                archive.writestr(member, appended.read(member))
            note(f"the files that were appended to the float model are kept: {quoted(appended.namelist())}")
    if _has_metadata(source) and not _has_metadata(quantized):
        note("the float model's metadata does not survive quantisation; add it to the result again")
    elif _has_metadata(source) and interface != "float32":
        note(f"the metadata is kept, but its normalisation is that of a float input; check that it suits {interface}")


def _has_metadata(tflite: Path) -> bool:
    from ai_edge_litert import schema_py_generated as schema

    model = schema.Model.GetRootAs(tflite.read_bytes())
    return any(model.Metadata(index).Name() == _METADATA_NAME for index in range(model.MetadataLength()))


def with_plain_constants(tflite: bytes) -> bytes:
    """Drop litert-torch's mark on its weights, which would make the quantiser leave them in float.

    The mark is renamed to a word of the same length, so that every offset in the file stays right.
    """
    return tflite.replace(b"keep_stablehlo_constant", b"drop_stablehlo_constant")


def with_fixed_shapes(tflite: bytes) -> bytes:
    """Fix a dynamic batch at one sample. It would convert to TOSA, but the result would not be valid."""
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    model = schema.ModelT.InitFromPackedBuf(tflite)
    for graph in model.subgraphs:
        for tensor in graph.tensors:
            tensor.shapeSignature = None  # This leaves `shape`, which is that of one sample.
    builder = flatbuffers.Builder(len(tflite))
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())
