"""The configuration with which Triton serves a model just as it was judged."""

import json
import re

from airflow_plugin.core.artifacts.locations import Location
from airflow_plugin.core.documents.digest import digest_json
from airflow_plugin.core.documents.model import ModelFacts
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.formats.table import format_named

_FILE_NAME = "config.pbtxt"
_ONLY_A_BACKEND = re.compile(r'backend: "\w+"\n(version_policy \{ all \{\} \}\n)?')
"""Triton would complete such a file, and batch requests: it then cuts lists of boxes, and mixes dynamic ranges."""


def configure_triton(facts: ModelFacts, model_folder: Location, every_version: bool = False) -> None:
    """Name the tensors in their whole shapes, which turns Triton's batching off. A file that someone edited stays."""
    if (backend := format_named(facts.model_format).triton_backend) is None:
        return
    lines = [f'backend: "{backend}"', "max_batch_size: 0", *["version_policy { all {} }"] * every_version]
    lines += _entries(facts)
    file, content = model_folder / _FILE_NAME, _signed("".join(f"{line}\n" for line in lines)).encode()
    present = file.read()
    if present != content and (present is None or _is_replaceable(present)):  # Any write makes Triton load it again.
        file.write(content)


def is_configured(model_folder: Location) -> bool:
    return _FILE_NAME in model_folder.children()


def is_configured_for_other_tensors(facts: ModelFacts, model_folder: Location) -> bool:
    """Only a file that Quantgate wrote is compared."""
    present = (model_folder / _FILE_NAME).read() or b""
    entries = re.findall(r"(?m)^(?:input|output) .*", present.decode(errors="replace"))
    return _is_replaceable(present) and entries not in ([], _entries(facts))


def remove_triton_configuration(model_folder: Location) -> None:
    """Triton keeps the last version of a model loaded until the model's whole folder is gone."""
    file = model_folder / _FILE_NAME
    if model_folder.children() == [_FILE_NAME] and _is_replaceable(file.read() or b""):
        file.remove()
        model_folder.remove_if_empty()


def _entries(facts: ModelFacts) -> list[str]:
    sides = {"input": facts.inputs, "output": facts.outputs}
    return [_entry(side, tensor) for side, tensors in sides.items() for tensor in tensors]


def _entry(side: str, tensor: Tensor) -> str:
    kind = "STRING" if tensor.dtype == "object" else tensor.dtype.upper().replace("BFLOAT", "BF").replace("FLOAT", "FP")
    sizes = [-1] if tensor.shape is None else list(tensor.shape) or [1]  # A scalar is declared as [1].
    return f"{side} {{ name: {json.dumps(tensor.name, ensure_ascii=False)} data_type: TYPE_{kind} dims: {sizes} }}"


def _signed(settings: str) -> str:
    return (
        f"# Quantgate rewrites this file for each version, until it is edited. {digest_json(settings)[:16]}\n{settings}"
    )


def _is_replaceable(content: bytes) -> bool:
    text = content.decode(errors="replace")
    return text == _signed(text.partition("\n")[2]) or _ONLY_A_BACKEND.fullmatch(text) is not None
