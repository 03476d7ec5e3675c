"""Noticing a dataset that mixes splits or lacks a shard. Either gives a wrong accuracy that looks right."""

import glob
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.store.listing import SHARD_NAME

_SPLIT_WORD = re.compile(r"(train|test|val|eval|calib|dev|holdout)(?:ing|id|idation|uation|ration)?(?:set|data)?")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def names_a_split(name: str) -> bool:
    return _SPLIT_WORD.fullmatch(name.lower()) is not None


def _splits_in(name: str) -> str:
    """Return "train" for mnist_train.npz, train/data.npz or TrainingSet.npz, and "" where no word names a split."""
    matches = [_SPLIT_WORD.fullmatch(word.lower()) for word in _WORD.findall(name)]
    splits = {match[1] for match in matches if match} | set(re.findall("^(train|test|val)", name.lower()))
    return "+".join(sorted(splits))


def refuse_files_of_several_splits(where: Path, paths: Sequence[Path]) -> None:
    shared_folder = os.path.commonpath(paths) if paths else ""
    splits = {_splits_in(os.path.relpath(path, shared_folder)) for path in paths} - {""}
    if len(splits) > 1:
        raise InputError(f"{where} holds the splits {quoted(sorted(splits))}; give one, as a path, a prefix or a glob")


def refuse_folders_of_several_splits(where: Path, folders: Collection[str]) -> None:
    """Folders of images may be classes, and "train" is one of those, so one such name among others is no split."""
    splits = {_splits_in(folder) for folder in folders}
    are_all_splits = "" not in splits and len(splits) > 1
    named = sorted(folder for folder in folders if are_all_splits or names_a_split(folder))
    if len(named) > 1:
        raise InputError(f"{where} holds the splits {quoted(named)}; give one of them")


def check_one_whole_split(where: Path, paths: list[Path]) -> None:
    shards = [match for path in paths if (match := SHARD_NAME.fullmatch(path.name))]
    if len(stems := {match["stem"] for match in shards}) > 1:
        raise InputError(f"{where} holds the splits {quoted(sorted(stems))}; give one, as a prefix or a glob")
    refuse_files_of_several_splits(where, paths)
    was_chosen_by_the_user = where.is_file() or glob.has_magic(str(where))
    if shards and not was_chosen_by_the_user and len(shards) != int(shards[0]["total"]):
        raise InputError(
            f"{where} has {len(shards)} of {int(shards[0]['total'])} shards; to use only those, name them by a glob"
        )
