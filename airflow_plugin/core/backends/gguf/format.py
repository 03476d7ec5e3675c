"""The .gguf file. It has no `Runtime`, since a language model's outputs are too large to record: see `language`."""

from pathlib import Path
from typing import TYPE_CHECKING

from airflow_plugin.core.backends.format import FileClues, ModelFormat
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.documents.model import GGUF_TYPES

if TYPE_CHECKING:
    from airflow_plugin.core.backends.runtime import Runtime, RuntimeOptions


class GgufFormat(ModelFormat):
    name = "gguf"
    suffix = ".gguf"
    published_file = "model.gguf"
    rounds_by_machine_with = ("tokenizers",)
    exports_to = ("gguf",)
    quantizes_to = {"gguf": GGUF_TYPES}

    def recognises(self, clues: FileClues) -> bool:
        return clues.head[:4] == b"GGUF"

    def open(self, path: Path, options: "RuntimeOptions") -> "Runtime":
        raise InputError("a .gguf is neither recorded nor served; give both models themselves to check or evaluate")


GGUF = GgufFormat()
