"""The metadata that Quantgate or Ultralytics puts into an export: in an .onnx's list, or a zip file after a .tflite."""

import ast
import contextlib
import json
import math
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from airflow_plugin.core.documents.model import ModelCard

OWN_CARD = "quantgate_card"
OWN_CARD_FILE = f"{OWN_CARD}.json"
_MEMBER_NAMES = (OWN_CARD_FILE, "metadata.json", "TFLITE_ULTRALYTICS_METADATA.json", "temp_meta.txt", "meta.txt")
_LARGEST_MEMBER_BYTES = 1 << 22
_NOT_THEIRS = (ValueError, SyntaxError, TypeError, KeyError, AttributeError, RecursionError)


def card_in(metadata: Mapping[str, Any]) -> ModelCard | None:
    """Return None for anyone else's metadata. In an .onnx, each value is the text of a Python literal."""

    def value(key: str) -> Any:
        return ast.literal_eval(metadata[key]) if isinstance(metadata.get(key), str) else metadata.get(key)

    if OWN_CARD in metadata:
        with contextlib.suppress(ValueError):
            return ModelCard.model_validate_json(metadata[OWN_CARD]).model_copy(update={"tokenizer_file": None})
    if not {"task", "names", "stride"} <= set(metadata):
        return None
    with contextlib.suppress(*_NOT_THEIRS):
        names = dict(enumerate(value("names"))) if isinstance(value("names"), list) else value("names")
        return ModelCard(
            task=metadata["task"],
            classes=[str(names[number]) for number in sorted(names, key=int)],
            image_size=value("imgsz"),
            head=metadata.get("head"),
            key_point_values=math.prod(value("kpt_shape") or [0]),
        )
    return None


def _appended_metadata(path: Path) -> dict[str, bytes]:
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if member.file_size < _LARGEST_MEMBER_BYTES]
        return {member.filename: archive.read(member) for member in members if member.filename in _MEMBER_NAMES}
    return {}


def card_after(path: Path) -> ModelCard | None:
    for name, content in _appended_metadata(path).items():
        with contextlib.suppress(*_NOT_THEIRS):
            return card_in(json.loads(content) if name.endswith(".json") else ast.literal_eval(content.decode()))
    return None


def append_card(tflite: Path, card: ModelCard) -> None:
    with zipfile.ZipFile(tflite, "a") as archive:  # A ZipInfo has a fixed date, so the file's bytes do not vary.
        archive.writestr(
            zipfile.ZipInfo(OWN_CARD_FILE), json.dumps({OWN_CARD: card.model_dump_json(exclude_defaults=True)})
        )
