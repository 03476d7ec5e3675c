"""Telling what kind of dataset an input holds, and opening it as a `Source` with a stage's preprocessing."""

import contextlib
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.base.host import usable_cores
from airflow_plugin.core.data.class_lists import read_classes
from airflow_plugin.core.data.class_numbers import check_same_classes
from airflow_plugin.core.data.compression import first_bytes, looks_compressed
from airflow_plugin.core.data.hints import Hints
from airflow_plugin.core.data.images.encoded import Decoding, ImageRecords, ImageSource, is_image
from airflow_plugin.core.data.images.fitting import fit_to_model
from airflow_plugin.core.data.images.recipes import with_preset_defaults
from airflow_plugin.core.data.parts import PartsSource
from airflow_plugin.core.data.prepared import PreparedSource
from airflow_plugin.core.data.record_framing import read_record_groups, starts_with_record
from airflow_plugin.core.data.sounds import AS_THEY_ARE, SET_A_RATE, has_sound_suffix
from airflow_plugin.core.data.source import ChainedSource, Source
from airflow_plugin.core.data.sources.arrays import ArrayFile, ArraySource, is_idx, open_idx, open_npy, open_npz
from airflow_plugin.core.data.sources.image_folders import ImageFolder
from airflow_plugin.core.data.sources.search_data import is_search_data, open_search_data
from airflow_plugin.core.data.sources.tables import Table, open_table
from airflow_plugin.core.data.sources.tagged_texts import open_tagged_texts
from airflow_plugin.core.data.sources.tensor_records import TensorRecordSource
from airflow_plugin.core.data.sources.texts import TextSource, texts_in_files, texts_in_table
from airflow_plugin.core.data.splits import check_one_whole_split, refuse_files_of_several_splits
from airflow_plugin.core.data.tensor_matching import refuse_text_inputs
from airflow_plugin.core.data.text.table_files import is_table
from airflow_plugin.core.data.text.tokens import IDS, Tokenizing
from airflow_plugin.core.documents.dataset import (
    RETRIEVAL,
    SPEECH,
    TASKS_WITH_TEXT_LABELS,
    TOKENIZER_FILE,
    DatasetIndex,
    Description,
    DrawnLabels,
    Preprocessing,
    SoundForm,
)
from airflow_plugin.core.documents.model import ModelCard
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.job import Job
from airflow_plugin.core.options.source import SourceSpec
from airflow_plugin.core.store.inputs import LocalInput
from airflow_plugin.core.store.listing import SHARD_NAME, list_files

_FileKind = Literal["tfrecord", "npz", "npy", "idx"]
_FILES_CHECKED_FOR_IMAGES = 2000
_IMAGES_THAT_SETTLE_THE_KIND = 20


def recognise(path: Path, hints: Hints) -> Source:
    index_file = path / DatasetIndex.FILE_NAME
    if index_file.is_file() and DatasetIndex.FORMAT.encode() in first_bytes(index_file):
        prepared = PartsSource.in_folder(path, DatasetIndex.read_from(path))
        prepared.description.tokenizer_file = path / TOKENIZER_FILE if (path / TOKENIZER_FILE).is_file() else None
        return prepared
    base, names = list_files(path)
    if hints.sound and any(
        has_sound_suffix(name) or (hints.task == SPEECH and is_table(base / name)) for name in names
    ):
        return _preprocessed(AS_THEY_ARE, path, hints)
    images = [name for name in names[:_FILES_CHECKED_FOR_IMAGES] if is_image(base, name)]
    kinds = {}
    if len(images) <= _IMAGES_THAT_SETTLE_THE_KIND:  # Otherwise looking into every file would only cost time.
        kinds = {name: kind for name in names if (kind := _file_kind(base / name))}
    if len(images) > len(kinds):
        return ImageFolder(base, names, hints)
    if not kinds and any(map(has_sound_suffix, names)):
        raise InputError(f"{path} holds sound; give the rate that the model was trained on, as in {SET_A_RATE}")
    if hints.metadata or hints.label_map:
        raise InputError(f"metadata and label_map go with a folder of files, and {path} holds arrays or a table")
    if not kinds and hints.tokenizing and is_search_data(names):
        return open_search_data(base, names, hints)
    if not kinds and hints.tokenizing and (tagged := open_tagged_texts(path, base, names, hints)):
        return tagged
    if not kinds and (tables := [base / name for name in names if is_table(base / name)]):
        check_one_whole_split(path, tables)
        table = Table(tables, hints)
        return texts_in_table(table, hints) if hints.tokenizing and IDS not in table.cells else open_table(table, hints)
    if not kinds and hints.tokenizing:
        return texts_in_files(base, names, hints)
    if not kinds and path.suffix.lower() in (".yaml", ".yml"):
        raise InputError(
            f"{path} holds no samples; give the folder of images, its labels as labels, and this as classes"
        )
    if not kinds:
        raise InputError(
            f"{path} is not a dataset: it is not a prepared dataset, .npz, .npy, TFRecords, IDX, a table or images; "
            "for text, set tokenizer, and for files of another kind, set preprocess"
        )
    if len(set(kinds.values())) > 1:
        raise InputError(f"{path} holds files of several kinds ({quoted(kinds, 4)}); name one dataset's files")
    openers = {"tfrecord": _open_records, "npz": _open_npz_files, "npy": _open_npy_files, "idx": _open_idx_files}
    return openers[next(iter(kinds.values()))](path, [base / name for name in kinds], hints)


def _preprocessed(function: str, path: Path, hints: Hints) -> Source:
    from airflow_plugin.core.data.sources.own_preprocessing import OwnPreprocessing  # Only it needs multiprocessing.

    return OwnPreprocessing(function, path, hints, hints.workers or usable_cores().number)


def holds_arrays(item: LocalInput) -> bool:
    return bool(item.manifest) or (item.path.is_file() and _file_kind(item.path) is not None)


def _file_kind(path: Path) -> _FileKind | None:
    """Return None for a file that holds no samples, such as a README."""
    head = first_bytes(path)
    if starts_with_record(head):
        return "tfrecord"
    if is_table(path):  # Hugging Face names its shards as TensorFlow does.
        return None
    if head.startswith(b"PK\x03\x04"):
        return "npz"
    if head.startswith(b"\x93NUMPY"):
        return "npy"
    if looks_compressed(head):
        try:
            head = first_bytes(path, compressed=True)
        except InputError:
            if head.startswith(b"\x1f\x8b"):  # Text can look like a zlib header, but not like gzip's.
                raise
        if starts_with_record(head):
            return "tfrecord"
    # From here on the name counts too: a data file with a damaged start must not pass for a stray file.
    if SHARD_NAME.fullmatch(path.name) or ".tfrec" in path.suffix or Path(f"{path}.meta").is_file():
        return None if path.suffix == ".meta" else "tfrecord"
    if is_idx(head):
        return "idx"
    kinds_by_suffix: dict[str, _FileKind] = {".npz": "npz", ".npy": "npy"}
    return kinds_by_suffix.get(path.suffix)


def _open_npy_files(where: Path, paths: list[Path], hints: Hints) -> Source:
    """Each file is one array of the same samples, named after the file."""
    refuse_files_of_several_splits(where, paths)
    arrays = {path.stem if len(paths) > 1 else "input": open_npy(path) for path in paths}
    if len(arrays) < len(paths):
        raise InputError(f"{where} holds .npy files of the same name in several folders; give one folder")
    return _with_labels(where, arrays, hints)


def _open_npz_files(where: Path, paths: list[Path], hints: Hints) -> Source:
    """Each file holds all the arrays of some of the samples."""
    check_one_whole_split(where, paths)
    sources = {str(path): _with_labels(path, open_npz(path), hints) for path in paths}
    for path, source in sources.items():
        with zipfile.ZipFile(path) as archive, contextlib.suppress(ValidationError):  # Any other comment is not ours.
            if not (hints.labels or hints.label_feature):
                DrawnLabels.model_validate_json(archive.comment).restore_in(source.description)
    if len({tuple(source.description.classes or ()) for source in sources.values()}) > 1:
        raise InputError(f"the files in {where} name different classes; give a classes file")
    return _chained(sources)


def _open_idx_files(where: Path, paths: list[Path], hints: Hints) -> Source:
    files = {path: open_idx(path) for path in paths}
    sample_files = [path for path, file in files.items() if len(file.shape) > 1]
    if len(sample_files) != 1:
        names = quoted(path.name for path in sample_files)
        raise InputError(f"{where} must hold one IDX file of samples, but holds {names}")
    arrays = {"image": files.pop(sample_files[0])}
    if files:
        arrays["label"] = next(iter(files.values()))
    return _with_labels(where, arrays, hints)


def _open_records(where: Path, paths: list[Path], hints: Hints) -> Source:
    check_one_whole_split(where, paths)
    if hints.labels:
        raise InputError("TFRecords carry their own labels: set label_feature, not labels")
    paths = [path for path in paths if path.stat().st_size or Path(f"{path}.meta").is_file()]
    first = next(read_record_groups(*paths), None)
    if first is None:
        raise InputError(f"{where} holds no samples")
    if hints.image_feature or "image/encoded" in first.features(0):
        return ImageRecords(paths, hints.image_feature or "image/encoded", hints.label_feature, hints.decoding())
    settings = hints.label_feature, not hints.outputs, bool(hints.label_offset)
    return _chained({str(path): TensorRecordSource(path, *settings) for path in paths})


def _chained(sources_by_file: dict[str, Source]) -> Source:
    return ChainedSource(sources_by_file) if len(sources_by_file) > 1 else next(iter(sources_by_file.values()))


def _with_labels(where: Path, arrays: dict[str, ArrayFile], hints: Hints) -> Source:
    """Take the labels out of the arrays, or from the file that holds them apart."""
    name = hints.label_feature
    if not name and not hints.outputs:
        name = next((usual for usual in ("label", "labels") if usual in arrays), None)
    if name and name not in arrays:
        raise InputError(f'{where} has no array "{name}"; it has {quoted(arrays)}')
    labels = arrays.pop(name) if name else None
    if hints.labels:
        kind = _file_kind(hints.labels)
        if kind not in ("npy", "idx"):
            raise InputError(f"labels for arrays must be a .npy or an IDX file, and {hints.labels} is neither")
        labels = open_npy(hints.labels) if kind == "npy" else open_idx(hints.labels)
    return ArraySource(where, arrays, labels, hints)


def open_dataset(
    item: LocalInput,
    note: Callable[[str], None] = lambda _: None,
    model_inputs: Sequence[Tensor] = (),
    card: ModelCard | None = None,
    task: str | None = None,
) -> Source:
    """Open any source as it is. Encoded images get the default recipe, at the model's size."""
    item.expect("dataset")
    refuse_text_inputs(model_inputs)

    def decoding() -> Decoding:
        settings = fit_to_model(Preprocessing(), model_inputs, card, note)
        if model_inputs and not settings.divide_by:
            note(
                f"{item.argument}: images get the default recipe, with values 0–255; `quantgate dataset` offers others"
            )
        return Decoding(settings, usable_cores().number, skip_bad=False, note=note)

    tokenizer = card.tokenizer_file if card else None
    tokenizing = partial(Tokenizing.of, tokenizer, None, model_inputs) if tokenizer else None
    hints = Hints(decoding, note, tokenizing=tokenizing, sound=card.sound if card else None, may_lack_labels=True)
    source = recognise(item.path, _for_the_model(hints, card, task))
    source.description.tokenizer_file = source.description.tokenizer_file or tokenizer
    return source


def _for_the_model(hints: Hints, card: ModelCard | None, task: str | None, like: Description | None = None) -> Hints:
    """Add what the model tells, or else the dataset that was prepared for it. One that tells nothing is an embedder."""
    task = task or (card and card.task) or (like and like.task) or None
    reranks = card.task != "embedding" if card else bool(like and like.features[1:] and not like.window_column)
    return replace(
        hints,
        task=task if task in TASKS_WITH_TEXT_LABELS else None,
        embeds=not reranks and (card is not None or task == RETRIEVAL),
        model_classes=card.classes_to_choose_from if card and not hints.without_labels else (),
        prompts=card.prompts if card else {},
    )


def open_outputs(item: LocalInput) -> Source:
    """Open a plain file of a model's outputs."""

    def refuse_images() -> Decoding:
        raise InputError(f"{item.argument}: {item.origin.uri} holds images, but a model's outputs are needed")

    return recognise(item.path, Hints(refuse_images, outputs=True))


def open_prepared(
    item: LocalInput,
    spec: SourceSpec,
    job: Job,
    model_inputs: Sequence[Tensor] = (),
    card: ModelCard | None = None,
    without_labels: bool = False,
    task: str | None = None,
) -> PreparedSource:
    """Open the source under the spec's preprocessing and classes, which override those of the dataset `like`."""
    item.expect("dataset")
    like = open_dataset(job.inputs["like"]).description if "like" in job.inputs else Description()
    inherited = like.preprocessing.model_dump(exclude_none=True) if like.preprocessing else {}
    settings = Preprocessing(**inherited | spec.model_dump(include=set(Preprocessing.model_fields), exclude_none=True))
    sound = _sound_form(spec, like, card)
    if sound:
        settings.channels = None
    elif settings.channels not in (None, 1, 3):
        raise InputError(f"channels is {settings.channels}, but for images it should be 1 or 3")
    class_list = read_classes(job.inputs["classes"].path) if "classes" in job.inputs else None
    listed_classes = class_list.names if class_list else None
    # The classes of boxes or masks say nothing of the folders that unlabelled photos happen to lie in.
    has_other_labels = like.target is not None and "labels" not in job.inputs
    classes = listed_classes or (None if has_other_labels else like.classes)

    workers = spec.workers or usable_cores().number
    tokenizer = _tokenizer_for(job, like, card)
    like_inputs = [tensor.model_copy(update={"shape": (-1, *(tensor.shape or ()))}) for tensor in like.tensors]

    def decoding() -> Decoding:
        return Decoding(fit_to_model(settings, model_inputs, card, job.note), workers, spec.skip_bad_images, job.note)

    hints = Hints(
        decoding,
        job.note,
        classes,
        class_list,
        labels=job.inputs["labels"].path if "labels" in job.inputs else None,
        metadata=job.inputs["metadata"].path if "metadata" in job.inputs else None,
        image_feature=spec.image_feature,
        label_feature=spec.label_feature,
        label_offset=spec.label_offset,
        label_map=spec.label_map,
        columns=spec.columns or (),
        features=spec.features or (() if like.text else like.features),
        sound=sound,
        workers=workers,
        may_lack_labels=without_labels or spec.COMMAND != "dataset",
        tokenizing=partial(Tokenizing.of, tokenizer, spec.max_tokens, model_inputs or like_inputs)
        if tokenizer
        else None,
    )
    if without_labels:
        hints = replace(hints, classes=None, class_list=None, without_labels=True)
    hints = _for_the_model(hints, card, task, like)
    if spec.preprocess or spec.sample_rate:
        source = _preprocessed(spec.preprocess or AS_THEY_ARE, item.path, hints)
    else:
        source = recognise(item.path, hints)
    own_classes = None if without_labels else source.description.classes
    check_same_classes(item.argument, own_classes, "the class list" if listed_classes else "like", classes)
    prepared = PreparedSource(
        source, _still_to_apply(settings, source, item.argument), spec.label_offset or 0, without_labels
    )
    prepared.description.classes = own_classes or classes
    prepared.description.pooling = (card and card.pooling) or like.pooling or source.description.pooling
    prepared.description.task = source.description.task or hints.task
    if isinstance(source, TextSource):
        source.tokenizing.tokenizer.save(str(job.output / TOKENIZER_FILE), pretty=False)
    elif hints.task == SPEECH and hints.tokenizing:  # It turns the model's tokens into text.
        hints.tokenizing().tokenizer.save(str(job.output / TOKENIZER_FILE), pretty=False)
    elif spec.max_tokens or (spec.tokenizer and not card):
        raise InputError(
            f"{'max_tokens' if spec.max_tokens else 'tokenizer'} is set, but {item.argument} holds no text"
        )
    return prepared


def _tokenizer_for(job: Job, like: Description, card: ModelCard | None) -> Path | None:
    if "tokenizer" in job.inputs:
        return job.inputs["tokenizer"].path
    if like.text and (of_the_other_dataset := job.inputs["like"].path / TOKENIZER_FILE).is_file():
        return of_the_other_dataset
    return card.tokenizer_file if card else None


def _sound_form(spec: SourceSpec, like: Description, card: ModelCard | None) -> SoundForm | None:
    own = like.sound or (card.sound if card else None)
    if spec.sample_rate and own and own.feature_extractor:
        if (spec.sample_rate, spec.channels or 1) != (own.sample_rate, 1):
            raise InputError(f"the model takes one channel at {own.sample_rate:,} Hz; leave sample_rate out")
        return own
    return SoundForm(sample_rate=spec.sample_rate, channels=spec.channels or 1) if spec.sample_rate else own


def _still_to_apply(settings: Preprocessing, source: Source, argument: str) -> Preprocessing | None:
    """Return the settings, unless there are none or the source's samples have them already."""
    if settings == Preprocessing() or isinstance(source, ImageSource):  # Images get them as they are decoded.
        return None
    wanted, applied = with_preset_defaults(settings), source.description.preprocessing
    if applied == wanted:
        return None
    if applied:
        raise InputError(f"{argument} is preprocessed already, and differently; start from its source")
    return wanted
