"""Texts as a dataset: a table's column or two, the lines of a file, or a folder with a file for each."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.base.wording import option
from airflow_plugin.core.data.blocks import Block
from airflow_plugin.core.data.class_numbers import as_number, composed
from airflow_plugin.core.data.hints import Hints
from airflow_plugin.core.data.labels.folders import CLASS_LIST, FolderLabels
from airflow_plugin.core.data.source import Rows, Source, describe_block, rows_within
from airflow_plugin.core.data.sources.arrays import ID_ARRAY
from airflow_plugin.core.data.sources.tables import PAIR_HEADINGS, Table
from airflow_plugin.core.data.text.delimited import read_text
from airflow_plugin.core.documents.dataset import RETRIEVAL

_USUAL_COLUMNS = (*PAIR_HEADINGS, ("text",), ("sentence",))
_TEXTS_AT_ONCE, _FEW_FILES = 256, 20
_PAIR_COLUMN = "pair"


class TextSource(Source):
    """Each sample has just its own tokens. Its fingerprint is that of its text, whatever the tokenizer."""

    def __init__(
        self, texts: Sequence[Any], rows: Block, classes: list[str] | None, has_ids: bool, hints: Hints
    ) -> None:
        assert hints.tokenizing
        self._texts, self._note, self.count = texts, hints.note, len(texts)
        self.tokenizing = hints.tokenizing()
        hashes = [xxh3_64_intdigest(("\0".join(text) if isinstance(text, tuple) else text).encode()) for text in texts]
        self._rows = replace(rows, fingerprints=np.array(hashes, np.uint64))
        self.description = describe_block(self.first_sample(), has_ids, classes)
        self.description.text = self.tokenizing.form
        for tensor in self.description.tensors if not self.tokenizing.form.is_padded else ():
            tensor.shape = (-1,)

    def catalog(self) -> Iterator[Block]:
        yield replace(self._rows, targets=None)

    def read(self, rows: Rows = None) -> Iterator[Block]:
        wanted, cut_count = np.arange(len(self._texts))[rows_within(rows, 0, len(self._texts))].tolist(), 0
        for start in range(0, len(wanted), _TEXTS_AT_ONCE):
            some = wanted[start : start + _TEXTS_AT_ONCE]
            for row, (arrays, tokens) in zip(
                some, self.tokenizing.encode([self._texts[row] for row in some]), strict=True
            ):
                cut_count += bool(tokens.overflowing)
                yield replace(self._row(row, tokens), arrays=arrays)
        if cut_count:
            self._note(f"{cut_count:,} of the texts are cut to {self.tokenizing.form.max_tokens:,} tokens")

    def _row(self, row: int, tokens: Any) -> Block:
        return self._rows[row : row + 1]


def texts_in_table(table: Table, hints: Hints) -> TextSource:
    names = list(hints.features) or _text_columns(table)
    if len(names) > 2 or not all(isinstance(cell, str) for name in names for cell in table.cells[name]):
        raise InputError(f"features names {quoted(names)}, but a tokenizer takes one column of text, or a pair")
    columns = [table.cells[name].tolist() for name in names]
    texts = columns[0] if len(names) == 1 else list(zip(*columns, strict=True))
    rows = table.rows(with_whole_numbers=True)
    rows = replace(rows, columns={name: cells for name, cells in rows.columns.items() if name not in names})
    if empty := sum(not all(row) for row in zip(*columns, strict=True)):
        hints.note(f"{table.where.name}: {empty:,} of the texts are empty, and are judged as such")
    if len(names) == 2 and hints.may_hold_scored_pairs:
        source = _scored_pairs(table, texts, rows, hints)
    else:
        source = TextSource(texts, rows, table.classes, ID_ARRAY in table.cells, hints)
    source.description.features = names
    if rows.labels is None and rows.targets is None and rows.columns and not hints.without_labels:
        example = option("label_feature", list(rows.columns)[-1])
        hints.note(f'{table.where.name} has no column "label"; if another holds the labels, name it, as in {example}')
    return source


def _scored_pairs(table: Table, pairs: list[Any], rows: Block, hints: Hints) -> TextSource:
    """An embedder reads each text by itself, so the two are windows of their pair. A reranker reads them as one."""
    scores = rows.targets if rows.labels is None else None if table.classes else rows.labels.astype(np.float64)
    if scores is None and not hints.may_lack_labels:
        raise InputError(
            f'{table.where} has pairs of texts, but no column "score" of numbers; add one, '
            "or set features to one column"
        )
    rows = replace(rows, labels=None, targets=scores)
    if hints.embeds:
        ids, twice = rows.ids.astype(str), rows[np.repeat(np.arange(len(rows)), 2)]
        both = np.array([f"{name}#{side}" for name in ids for side in (0, 1)])
        rows = replace(twice, ids=both, columns=twice.columns | {_PAIR_COLUMN: ids.repeat(2)})
        source = TextSource([text for pair in pairs for text in pair], rows, None, True, hints)
        source.description.window_column = _PAIR_COLUMN
    else:
        source = TextSource(pairs, rows, None, ID_ARRAY in table.cells, hints)
    source.description.task = RETRIEVAL
    return source


def _text_columns(table: Table) -> list[str]:
    texts = {
        name.lower(): name
        for name, cells in table.unclaimed.items()
        if all(isinstance(cell, str) for cell in cells) and any(as_number(cell or "0") is None for cell in cells)
    }
    usual = next((names for names in _USUAL_COLUMNS if set(names) <= set(texts)), list(texts) * (len(texts) == 1))
    if not usual:
        raise InputError(
            f"{table.where} has {len(texts)} columns of text among {quoted(table.cells)}; "
            "set features to the one that the model reads, or to a pair"
        )
    return [texts[name] for name in usual]


def texts_in_files(base: Path, names: list[str], hints: Hints) -> TextSource:
    """One file has a text on each line. Of several, each is one text, and their folders are their classes."""
    files = sorted((name for name in names if name.lower().endswith(".txt") and name != CLASS_LIST), key=composed)
    files = [name for name in files if not name.lower().startswith(("readme", "license", "licence"))]
    if len(names) == 1 or len(files) == 1:
        if hints.labels or hints.metadata:
            raise InputError('labels and metadata go with a folder of files; give a table with "text" and "label"')
        path = base / (files or names)[0]
        if not (texts := [text for line in read_text(path).split("\n") if (text := composed(line))]):
            raise InputError(f"{path} holds no samples")
        if all("\t" in text for text in texts):
            raise InputError(f"{path} has a tab on every line, as a table has; name it .tsv, so that it is read as one")
        return TextSource(texts, Block({}, np.arange(len(texts))), None, False, hints)
    if not files:
        raise InputError(f"{base} holds no table and no .txt file, and the model takes text")
    texts = [composed(read_text(base / name)) for name in files]
    if len(files) < _FEW_FILES < (lines := sum(text.count("\n") + 1 for text in texts)) / len(files):
        raise InputError(
            f"{base} has {len(files)} files with {lines:,} lines, and each file would be one sample. If each line is "
            'one, join them into one file, or into a table with "text" and "label"'
        )
    labels = FolderLabels(base, files, [name for name in names if "/" not in name], hints)
    rows = Block({}, np.array(list(map(composed, files))), labels.numbers, None, labels.values, labels.columns)
    return TextSource(texts, rows, labels.classes, True, hints)
