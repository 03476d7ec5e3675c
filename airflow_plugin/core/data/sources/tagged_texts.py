"""Sentences with a tag for each word: a CoNLL file, or a table with a row for each sentence or for each word."""

import bisect
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.data.blocks import MAX_COLUMN_CHARACTERS, Block
from airflow_plugin.core.data.class_numbers import composed, whole_number
from airflow_plugin.core.data.hints import Hints
from airflow_plugin.core.data.sources.texts import TextSource
from airflow_plugin.core.data.splits import check_one_whole_split
from airflow_plugin.core.data.text.delimited import first_named, read_text
from airflow_plugin.core.data.text.table_files import is_table, read_table
from airflow_plugin.core.documents.dataset import TAGGING

NO_TOKEN = -1
"""In place of a word's first token, if the word was cut off or the tokenizer drops it."""
_CONLL_NAME = re.compile(r".*\.(conll\w*|iob2?|bio)(\.gz)?", re.IGNORECASE)
_TAG = re.compile(r"O|[BIESLU]-\S+")
_WORD_HEADINGS = ("tokens", "words", "token", "word", "text", "sentence")
_TAG_HEADINGS = ("ner_tags", "tags", "labels", "ner", "ner_tag", "tag", "label")
_SENTENCE_HEADINGS = ("sentence_id", "sent_id", "sentence #", "sentence_idx")
_NEW_DOCUMENT = re.compile(r"-DOCSTART-|# ?newdoc")
_QUOTED = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)"|([^\s,\[\]]+)""")


class Sentence(NamedTuple):
    words: list[str]
    tags: list[str]
    columns: dict[str, str]
    place: str


class TaggedSource(TextSource):
    """A label is JSON, with the words, their tags, and each word's first token, whose answer counts for the word."""

    def __init__(self, sentences: list[Sentence], hints: Hints) -> None:
        self._sentences = sentences
        columns = {name: np.array([each.columns.get(name, "") for each in sentences]) for name in sentences[-1].columns}
        rows = Block({}, np.arange(len(sentences)), columns=columns)
        super().__init__([" ".join(each.words) for each in sentences], rows, hints.classes_for(()), False, hints)
        self.description.task = TAGGING

    def _row(self, row: int, tokens: Any) -> Block:
        words, tags, *_ = self._sentences[row]
        places = [place for place, is_added in enumerate(tokens.special_tokens_mask) if not is_added]
        offsets = tokens.offsets
        ends, firsts = [offsets[place][1] for place in places], []
        for word, start in zip(words, accumulate((len(word) + 1 for word in words), initial=0), strict=False):
            first = bisect.bisect_left(ends, start)  # A token that is only the space before a word begins that word.
            is_its_own = first < len(places) and offsets[places[first]][0] < start + len(word)
            firsts.append(places[first] if is_its_own else NO_TOKEN)
        label = json.dumps({"words": words, "tags": tags, "tokens": firsts}, separators=(",", ":"))
        return replace(super()._row(row, tokens), targets=np.array([label]))


def open_tagged_texts(where: Path, base: Path, names: list[str], hints: Hints) -> TaggedSource | None:
    """Return None for files that have no tags."""
    paths = [base / name for name in names if _CONLL_NAME.fullmatch(name)]
    if not paths and hints.task == TAGGING:
        paths = [base / name for name in names if len(names) == 1 or is_table(base / name) or name.endswith(".txt")]
    known = {tag.split("-", 1)[-1] for tag in hints.classes_for(()) or ()}
    sentences = [sentence for path in paths for sentence in _read(path, known, hints)]
    if not sentences:
        return None
    check_one_whole_split(where, paths)
    if hints.labels or hints.metadata:
        raise InputError("tagged sentences carry their own labels and columns; leave labels and metadata out")
    return TaggedSource(sentences, hints)


def _read(path: Path, known: set[str], hints: Hints) -> list[Sentence]:
    if not is_table(path):
        return _read_conll(path, known)
    if ".tsv" in path.suffixes and not _has_a_heading(path, hints):
        return _read_conll(path, known)
    return _read_table(path, hints)


def _has_a_heading(path: Path, hints: Hints) -> bool:
    starts = (line.split("\t") for line in read_text(path).split("\n", 8)[:8])
    return any(
        first_named(cells, hints.label_names or _TAG_HEADINGS) and not any(map(_TAG.fullmatch, cells))
        for cells in starts
    )


def _read_conll(path: Path, known: set[str]) -> list[Sentence]:
    def is_a_tag(cell: str) -> bool:
        return bool(_TAG.fullmatch(cell)) or cell in known

    rows, sentence, document = [], 0, 0
    for line, text in enumerate(read_text(path).split("\n"), 1):
        cells = [composed(cell) for cell in (text.strip().split("\t") if "\t" in text.strip() else text.split())]
        is_a_comment = text.startswith("#") and (bool(re.match(r"# ?[\w. -]+=", text)) or not any(map(is_a_tag, cells)))
        if not cells or _NEW_DOCUMENT.match(text):
            sentence, document = sentence + 1, document + bool(cells)
        elif not is_a_comment:
            rows.append((sentence, document, line, cells))
    if 2 * sum(any(map(is_a_tag, cells[1:])) for *_, cells in rows) <= len(rows):
        if _CONLL_NAME.fullmatch(path.name):
            raise InputError(f"{path} needs a word and its tag on each line, such as B-PER or O")
        return []
    stretches = [list(group) for _, group in groupby(rows, lambda row: row[0])]
    word = int(all(first[3][0] in ("0", "1") for first, *_ in stretches) and all(len(row[3]) > 2 for row in rows))

    def likeness(column: int) -> tuple[int, int, int]:
        """CoNLL-2003 has chunks beside its entities, and GermEval a second, rarer level of them."""
        tags = [cells[column] for *_, cells in rows if column < len(cells) and is_a_tag(cells[column])]
        return 2 * len(tags) > len(rows), sum(tag.split("-", 1)[-1] in known - {"O"} for tag in tags), column

    tag = max(range(word + 1, max(len(cells) for *_, cells in rows)), key=likeness)
    if odd := [line for *_, line, cells in rows if tag >= len(cells) or not is_a_tag(cells[tag])]:
        raise InputError(f"{path}, line {odd[0]:,}: column {tag + 1} should be a tag, such as B-PER or O")
    return [
        Sentence(
            [cells[word] for *_, cells in stretch],
            [cells[tag] for *_, cells in stretch],
            {"document": f"{path.name} {stretch[0][1]}"} if document else {},
            f"{path}, line {stretch[0][2]:,}",
        )
        for stretch in stretches
    ]


def _read_table(path: Path, hints: Hints) -> list[Sentence]:
    headings = (hints.features or _WORD_HEADINGS, hints.label_names or _TAG_HEADINGS, _SENTENCE_HEADINGS)
    table = read_table([path], {name for names in headings for name in names}, hints.note, holds_texts=True)
    words, tags, numbers = (first_named(table.columns, names) for names in headings)
    if not (words and tags):
        if hints.may_lack_labels or (words and not hints.label_names):
            return []
        raise InputError(f'{path} needs the columns "tokens" and "ner_tags"; it has {quoted(table.columns, 20)}')
    others = {
        name: cells
        for name, cells in table.columns.items()
        if name not in (*words, *tags)
        and all(np.isscalar(cell) and len(str(cell)) <= MAX_COLUMN_CHARACTERS for cell in cells)
    }
    names = table.class_names.get(tags[0]) or hints.classes_for(()) or []
    is_by_word = all(isinstance(cell, str | np.integer) and len(_as_list(cell)) == 1 for cell in table.columns[tags[0]])
    if is_by_word and not numbers:
        raise InputError(f'{path} has one tag in each row, so it needs a column "sentence_id" that joins the words')
    sentences: list[Sentence] = []
    for row, (own_words, own_tags) in enumerate(zip(table.columns[words[0]], table.columns[tags[0]], strict=True)):
        place = table.place_of(row)
        found = [str(own_words)] if is_by_word else _as_list(own_words), _tag_names(_as_list(own_tags), names, place)
        if len(found[0]) != len(found[1]):
            raise InputError(f"{place}: it has {len(found[0])} words, but {len(found[1])} tags")
        columns = {name: str(cells[row]) for name, cells in others.items()}
        if is_by_word and sentences and columns.get(numbers[0]) in ("", sentences[-1].columns.get(numbers[0])):
            sentences[-1].words.extend(found[0])
            sentences[-1].tags.extend(found[1])
        elif found[0]:
            sentences.append(Sentence(*found, columns, place))
    return sentences


def _as_list(cell: Any) -> list[str]:
    """A CSV holds a list as words with spaces between, or as Python or NumPy print one."""
    if not isinstance(cell, str):
        return [] if cell is None else [composed(str(item)) for item in np.ravel(cell)]
    if not re.fullmatch(r"""\[\s*(['"\d].*)?\]""", cell, re.DOTALL):
        return cell.split()
    if re.fullmatch(r'\[\s*"(?:[^"\\]|\\.)*"(\s*,\s*"(?:[^"\\]|\\.)*")*\s*\]', cell):
        return _as_list(np.array(json.loads(cell, strict=False)))
    return [re.sub(r"\\(.)", r"\1", "".join(match)) for match in _QUOTED.findall(cell)]


def _tag_names(tags: list[str], names: Sequence[str], place: str) -> list[str]:
    numbers = list(map(whole_number, tags))
    if unnamed := [number for number in numbers if number is not None and not 0 <= number < len(names)]:
        raise InputError(f"{place}: no name is known for the tag {unnamed[0]}; give the tags by name, such as B-PER")
    return [tag if number is None else names[number] for tag, number in zip(tags, numbers, strict=True)]
