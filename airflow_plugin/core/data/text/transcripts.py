"""Reading what was said in each recording, as a dataset's labels or as some runtime's answers."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.data.blocks import MAX_COLUMN_CHARACTERS, Block
from airflow_plugin.core.data.class_numbers import composed
from airflow_plugin.core.data.sounds import has_sound_suffix
from airflow_plugin.core.data.splits import refuse_files_of_several_splits
from airflow_plugin.core.data.text.delimited import NOT_DATA, first_named, read_text
from airflow_plugin.core.data.text.table_files import is_table, read_table
from airflow_plugin.core.store.listing import list_files

TRANSCRIPT_HEADINGS = ("label", "transcription", "transcript", "text", "sentence", "normalized_text", "reference")
ANSWER_HEADINGS = ("pred_text", "prediction", "hypothesis", *TRANSCRIPT_HEADINGS[1:], "label")
_ID_HEADINGS = ("file_name", "audio_filepath", "path", "file", "audio", "wav", "sample_id", "utt_id", "id")
_OF_A_CHAPTER = ".trans.txt"
"""LibriSpeech has such a file in each chapter's folder."""
_ID_AT_THE_END = re.compile(r"(?P<text>.*?)\s*\((?P<id>\S+)\)")
_ID_AT_THE_START = re.compile(r"(?P<id>[^\t]+(?=\t)|\S+)\s*(?P<text>.*)")
_LINES_THAT_REPEAT_A_FIRST_WORD = 30


class Transcripts(NamedTuple):
    rows: Block
    """The texts are its targets."""
    has_ids: bool


def read_transcripts(
    path: Path, note: Callable[[str], None], headings: Sequence[str] = TRANSCRIPT_HEADINGS
) -> Transcripts | None:
    """Read a table, a file with a line for each recording, or a folder. None if the folder holds none."""
    base, names = list_files(path)
    names = [name for name in names if path.is_file() or not re.match("readme|licen[cs]e|classes", name, re.I)]
    if tables := [base / name for name in names if "/" not in name and is_table(base / name)]:
        if len(tables) > 1:
            raise InputError(f"{path} has the tables {quoted(table.name for table in tables)}; name the one to use")
        return _from_a_table(tables[0], note, headings)
    texts = [name for name in names if name.lower().endswith(".txt") or name == "text" or path.is_file()]
    if chapters := [base / name for name in texts if name.endswith(_OF_A_CHAPTER)]:
        refuse_files_of_several_splits(path, chapters)
        found = _from_lines(path, [line for file in chapters for line in read_text(file).strip().split("\n")])
        found.rows.columns["speaker"] = np.array([name.partition("-")[0] for name in found.rows.ids.astype(str)])
        return found
    if len(texts) == 1:
        return _from_lines(base / texts[0], read_text(base / texts[0]).removesuffix("\n").split("\n"))
    return _of([name[: -len(".txt")] for name in texts], [read_text(base / name) for name in texts]) if texts else None


def _of(ids: Sequence[str] | None, texts: Sequence[str]) -> Transcripts:
    names = np.arange(len(texts)) if ids is None else np.array(list(map(composed, ids)))
    return Transcripts(Block({}, names, targets=np.array(texts, object)), ids is not None)


def _from_a_table(path: Path, note: Callable[[str], None], headings: Sequence[str]) -> Transcripts:
    cells = read_table([path], {*headings, *_ID_HEADINGS}, note, holds_texts=True).columns
    plain = {name: list(map(str, column)) for name, column in cells.items() if all(map(np.isscalar, column))}
    text, name = first_named(plain, headings), first_named(plain, _ID_HEADINGS)
    if not text:
        raise InputError(f'{path} has no column "{headings[len(headings) > 1]}"; it has {quoted(cells, 20)}')
    found = _of(plain[name[0]] if name else None, plain[text[0]])
    for heading, column in plain.items():
        if heading not in (*text, *name) and 0 < max(map(len, column)) <= MAX_COLUMN_CHARACTERS:
            found.rows.columns[heading] = np.array(column)
    return found


def _from_lines(path: Path, lines: list[str]) -> Transcripts:
    """A line may name its recording first, as Kaldi's do, or last, as sclite's. Otherwise its place does."""
    filled = [line.strip(" ") for line in lines if line.strip() and not NOT_DATA.match(line)]
    if not filled:
        raise InputError(f"{path} holds no transcripts")
    for pattern in (_ID_AT_THE_END, _ID_AT_THE_START):
        matches = list(filter(None, (pattern.fullmatch(line) for line in filled)))
        ids, texts = ([match[part] for match in matches] for part in ("id", "text"))
        look_like_names = 2 * len({name for name in ids if re.search(r"[\d_/]|\w\.\w", name)}) > len(ids)
        are_no_words = len(set(ids)) == len(ids) >= _LINES_THAT_REPEAT_A_FIRST_WORD and any(texts)
        if len(matches) == len(filled) and (look_like_names or are_no_words or all("\t" in line for line in filled)):
            return _of(ids, texts)
    return _of(None, [line for line in lines if not NOT_DATA.match(line)])


def named_as(found: Transcripts, known: Sequence[str], where: object) -> Transcripts:
    """Give each transcript the known name that it means. Programs differ in the folders and suffix that they keep."""
    if not found.has_ids:
        return found
    by_ending = defaultdict(list)
    for name in known:
        for ending in _endings_of(name):
            by_ending[ending].append(name)
    by_ending.update({_endings_of(name)[0]: [name] for name in known})
    ids = [
        next((by_ending[ending][0] for ending in _endings_of(name) if len(by_ending[ending]) == 1), name)
        for name in found.rows.ids.tolist()
    ]
    distinct, counts = np.unique(ids, return_counts=True)
    if len(distinct) < len(ids):
        raise InputError(f"{where} has several transcripts for {quoted(distinct[counts > 1], 3)}")
    return Transcripts(replace(found.rows, ids=np.array(ids)), True)


def _endings_of(name: str) -> list[str]:
    parts = re.split(r"[/\\]", name.rpartition(".")[0] if has_sound_suffix(name) else name)
    return ["/".join(parts[start:]) for start in range(len(parts))]


def transcripts_of_files(found: Transcripts, files: Sequence[str], where: object) -> Block:
    """Return a row for each file, in their order."""
    if not found.has_ids:
        raise InputError(f'{where} does not name the sound files; give a table with "file_name" and "transcription"')
    rows = named_as(found, files, where).rows
    places = {name: place for place, name in enumerate(rows.ids.tolist())}
    if strangers := sorted(places.keys() - set(files)):
        raise InputError(f"{where} has a transcript for {quoted(strangers, 3)}, but there is no such sound file")
    if missing := [name for name in files if name not in places]:
        raise InputError(f"{where} has no transcript for {quoted(missing, 3)}")
    return rows[np.array([places[name] for name in files])]
