"""Texts and chats for a language model: a text file, a folder of them, or tables with `text` or `messages`."""

import heapq
import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_intdigest

from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.data.class_numbers import composed
from airflow_plugin.core.data.splits import check_one_whole_split
from airflow_plugin.core.data.text.delimited import read_text
from airflow_plugin.core.data.text.table_files import is_table, rows_as_they_are
from airflow_plugin.core.store.listing import list_files

ASSISTANT = "assistant"
_PIECE = re.compile(r".{1,200000}(?:\n|\Z)|.{1,200000}", re.DOTALL)
"""A tokenizer needs some hundred bytes for each token, so a long file is taken in pieces that end with a line."""
_SHORTEST_LINE_TO_DROP = 20
_LONGEST_LINE = 2000


@dataclass(frozen=True)
class TextDocument:
    id: int | str
    text: str = ""
    messages: list[dict[str, Any]] | None = None
    columns: dict[str, str] = field(default_factory=dict)
    is_a_piece: bool = False
    """Whether it is a part of one long file, which does not say where its documents end."""

    @property
    def scored_text(self) -> str:
        turns = (turn["content"] for turn in self.messages or () if turn["role"] == ASSISTANT)
        return self.text + "\n".join(turns)

    @property
    def fingerprint(self) -> int:
        return xxh3_64_intdigest(json.dumps([self.text, self.messages], default=str).encode())

    def lines(self) -> Iterator[tuple[int, int]]:
        """Yield each scored line's hash and length. By those, text is recognised however it was filed."""
        return ((_hash_of(line), len(line)) for line in self.scored_text.split("\n") if line.strip())

    def unless_seen(self, hashes: Collection[int]) -> "TextDocument | None":
        """Return None if most of it has these hashes. From a long file, only such lines are taken out."""
        if self.is_a_piece and hashes:
            lines = self.text.split("\n")
            text = "\n".join(
                line for line in lines if len(line) < _SHORTEST_LINE_TO_DROP or _hash_of(line) not in hashes
            )
            return replace(self, text=text) if any(digest not in hashes for digest, _ in self.lines()) else None
        balance = sum(length if digest in hashes else -length for digest, length in self.lines())
        return None if balance > 0 else self


def _hash_of(line: str) -> int:
    return xxh3_64_intdigest(" ".join(composed(line).split()).encode())


def read_documents(path: Path, note: Callable[[str], None]) -> Iterator[TextDocument]:
    base, names = list_files(path)
    if tables := [name for name in names if is_table(base / name)]:
        check_one_whole_split(path, [base / name for name in tables])
        for name in tables:
            for number, row in enumerate(rows_as_they_are(base / name, note), 1):
                yield _document_in(
                    row, f"{name}, row {number}" if tables[1:] else number, f"{base / name}, row {number}"
                )
        return
    if path.is_dir():
        names = [name for name in names if not Path(name).name.lower().startswith(("readme", "license", "licence"))]
    if len(names) == 1:
        if (text := read_text(base / names[0])).lstrip().startswith(('{"', "[{", "[\n  {")):
            raise InputError(f"{base / names[0]} looks like JSON; write one object on each line, and name it .jsonl")
        yield from (TextDocument(names[0], piece[0], is_a_piece=True) for piece in _PIECE.finditer(text))
        return
    for name in names:
        yield TextDocument(name, read_text(base / name), columns={"folder": str(Path(name).parent)})


def _document_in(row: dict[str, Any], name: int | str, where: str) -> TextDocument:
    row = {
        key.strip().lower() if key.strip().lower() in ("text", "messages") else key: cell for key, cell in row.items()
    }
    if not row.keys() & {"text", "messages"}:
        raise InputError(f'{where} has {quoted(row)}, but a language model needs "text" or "messages"')
    text, messages = row.pop("text", None), row.pop("messages", None)
    columns = {key: "" if cell is None else str(cell) for key, cell in row.items() if not isinstance(cell, list | dict)}
    name = columns.get("sample_id") or name
    if messages is None:
        return TextDocument(name, _plain(text), columns=columns)
    if not (isinstance(messages, list) and all(isinstance(turn, dict) and turn.get("role") for turn in messages)):
        raise InputError(f'{where}: "messages" must be a list of objects with "role" and "content"')
    turns = [
        {key: cell for key, cell in turn.items() if cell is not None} | {"content": _plain(turn.get("content"))}
        for turn in messages
    ]
    return TextDocument(name, messages=turns, columns=columns)


def _plain(content: object) -> str:
    """A message's content may be a list of parts."""
    if isinstance(content, list):
        return "".join(str(part.get("text") or "") if isinstance(part, dict) else str(part) for part in content)
    return "" if content is None else str(content).replace("\r\n", "\n")


def some_documents(documents: Iterable[TextDocument], most_characters: int, share: float = 1) -> list[TextDocument]:
    """Take about that share, by their content, so that neither their order nor a few new ones change the choice.

    Of one long file, the start is taken.
    """
    heap: list[tuple[int, int, TextDocument]] = []
    characters = 0
    for number, document in enumerate(documents):
        if document.is_a_piece:
            size = min(most_characters, math.ceil(share * len(document.text)))
            end = document.text.find("\n", size, size + _LONGEST_LINE)
            return [replace(document, text=document.text[: max(end, size)])]
        if document.fingerprint < share * 2**64 and document.scored_text.strip():
            heapq.heappush(heap, (-document.fingerprint, number, document))
            characters += len(document.scored_text)
        while heap and characters - len(heap[0][2].scored_text) >= most_characters:
            characters -= len(heapq.heappop(heap)[2].scored_text)
    return [document for _, _, document in sorted(heap, reverse=True)]


def hashes_as_text(documents: Iterable[TextDocument]) -> str:
    return "".join(sorted({f"{digest:016x}" for document in documents for digest, _ in document.lines()}))
