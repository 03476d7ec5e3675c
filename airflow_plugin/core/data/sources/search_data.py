"""Queries, documents and judgements in BEIR's layout. Each text is a sample, and the queries come first."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.data.blocks import MAX_COLUMN_CHARACTERS, Arrays, Block
from airflow_plugin.core.data.class_numbers import as_number, composed
from airflow_plugin.core.data.hints import Hints
from airflow_plugin.core.data.sources.texts import TextSource
from airflow_plugin.core.data.text.delimited import first_named
from airflow_plugin.core.data.text.table_files import is_table, possible_text_rows, rows_as_they_are
from airflow_plugin.core.documents.dataset import BACKGROUND, RETRIEVAL

_ROLE_COLUMN, _QUERY = "role", "query"
_JUDGEMENT_HEADINGS = (("query-id", "qid"), ("corpus-id", "doc-id", "pid"), ("score", "relevance", "rel"))


def _files_of(part: str, names: list[str]) -> list[str]:
    return [name for name in names if re.match(rf"{part}[./_-]", name, re.IGNORECASE)]


def is_search_data(names: list[str]) -> bool:
    return bool(_files_of("corpus", names) and _files_of("queries", names))


def open_search_data(base: Path, names: list[str], hints: Hints) -> TextSource:
    """A query's label is JSON, with its text and the grade of each judged document. A document's is its id."""
    if hints.metadata or hints.features or hints.label_feature:
        raise InputError("metadata, features and label_feature do not apply to a corpus and its queries")
    path = hints.labels or _file_of_judgements(base, _files_of("qrels", names), hints)
    judged = _read_judgements(path)
    documents = {name: _text_of(row) for name, row in _rows_of(base, _files_of("corpus", names), hints)}
    queries = {name: row for name, row in _rows_of(base, _files_of("queries", names), hints) if name in judged}
    if unknown := sorted(judged.keys() - queries.keys()):
        raise InputError(f"{path} judges the queries {quoted(unknown, 3)}, which are not among those of {base}")
    wanted = {name for grades in judged.values() for name, grade in grades.items() if grade > 0}
    if 2 * len(absent := sorted(wanted - documents.keys())) >= len(wanted):
        raise InputError(f"{path} has no relevant document, or most are not in the corpus, such as {quoted(absent, 3)}")
    if absent:
        hints.note(f"{len(absent):,} relevant documents are not in the corpus, and count as never found")
    labels = []
    for name, row in queries.items():
        # In a search for duplicates, the query is itself a document, and finding that is no success.
        is_a_document = documents.get(name) in (_text_of(row), row["text"]) and name not in judged[name]
        labels.append(
            json.dumps({"text": row["text"], "grades": judged[name], "itself": name if is_a_document else None})
        )
    texts = [hints.prompts.get(_QUERY, "") + _text_of(row) for row in queries.values()]
    texts += [hints.prompts.get(BACKGROUND, "") + text for text in documents.values()]
    ids = np.array([*(f"{_QUERY} {name}" for name in queries), *(f"{BACKGROUND} {name}" for name in documents)])
    columns = {
        name: np.append(cells, [BACKGROUND] * len(documents))
        for name, cells in _columns_of(list(queries.values())).items()
    }
    rows = Block({}, ids, targets=np.array([*labels, *map(json.dumps, documents)], object), columns=columns)
    source = TextSource(texts, rows, None, True, hints)
    source.description.task, source.description.background_column = RETRIEVAL, _ROLE_COLUMN
    return source


def _file_of_judgements(base: Path, names: list[str], hints: Hints) -> Path:
    if len(names) == 1:
        return base / names[0]
    if len(tests := [name for name in names if "test" in name]) != 1:
        found = f"the judgements {quoted(names)}" if names else "no qrels/test.tsv"
        raise InputError(f"{base} has a corpus and queries, but {found}; set labels to the file of judgements")
    hints.note(f"took the judgements from {tests[0]}")
    return base / tests[0]


def _read_judgements(path: Path) -> dict[str, dict[str, float]]:
    """Without a heading, the query comes first, and the document and its grade last, as they also do for TREC."""
    rows, places = possible_text_rows(path, "\t,; ")[0], [0, -2, -1]
    for row in rows[:3]:
        if all(headings := [first_named(row.cells, wanted) for wanted in _JUDGEMENT_HEADINGS]):
            places = [row.cells.index(name) for (name,) in headings]
            rows = [later for later in rows if later.line > row.line and later.cells != row.cells]
    judged: dict[str, dict[str, float]] = defaultdict(dict)
    for row in rows:
        cells = row.cells[: max(place for place, cell in enumerate(row.cells) if cell) + 1]
        grade = as_number(cells[places[2]].replace(",", ".")) if len(cells) > max(2, *places) else None
        if grade is None or judged[cells[places[0]]].setdefault(cells[places[1]], grade) != grade:
            raise InputError(f"{path}, line {row.line}: it needs a query-id, a corpus-id and one score for the two")
    return dict(judged)


def _rows_of(base: Path, names: list[str], hints: Hints) -> Iterator[tuple[str, dict[str, Any]]]:
    seen = set()
    for path in (base / name for name in names if is_table(base / name)):
        for row in rows_as_they_are(path, hints.note):
            if "text" not in row or (name := row.pop("_id", None) if "_id" in row else row.pop("id", None)) is None:
                raise InputError(f'{path} needs "_id" and "text" in each row')
            if (name := composed(str(name))) in seen:
                raise InputError(f'{path} repeats the id "{name}"')
            seen.add(name)
            yield name, row | {"text": str(row["text"] or "").strip()}


def _text_of(row: dict[str, Any]) -> str:
    return f"{row.get('title') or ''} {row['text']}".strip()


def _columns_of(queries: list[dict[str, Any]]) -> Arrays:
    rows = [(row["metadata"] if isinstance(row.get("metadata"), dict) else {}) | row for row in queries]
    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row if name not in ("text", "title")):
        cells = ["" if row.get(name) is None else row[name] for row in rows]
        if all(np.isscalar(cell) and len(str(cell)) <= MAX_COLUMN_CHARACTERS for cell in cells):
            columns[name] = np.array(list(map(str, cells)))
    return columns | {_ROLE_COLUMN: np.full(len(rows), _QUERY)}
