"""The user's settings for reading a dataset, where its files cannot tell. `SourceSpec` explains each."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from airflow_plugin.core.data.class_lists import ClassList
from airflow_plugin.core.data.class_numbers import are_all_listed
from airflow_plugin.core.data.images.encoded import Decoding
from airflow_plugin.core.data.text.tokens import Tokenizing
from airflow_plugin.core.documents.dataset import RETRIEVAL, SoundForm


@dataclass(frozen=True)
class Hints:
    decoding: Callable[[], Decoding]
    """Called only if the source holds encoded images."""
    note: Callable[[str], None] = lambda text: None
    classes: list[str] | None = None
    class_list: ClassList | None = None
    """All that the file of classes says, if they came from one."""
    model_classes: Sequence[str] = ()
    """Those that a classifier's file names."""
    labels: Path | None = None
    metadata: Path | None = None
    image_feature: str | None = None
    label_feature: str | None = None
    label_offset: int | None = None
    label_map: dict[str, int] | None = None
    columns: Sequence[str] = ()
    features: Sequence[str] = ()
    sound: SoundForm | None = None
    workers: int | None = None
    tokenizing: Callable[[], Tokenizing] | None = None
    """Called only if the source holds text. None where there is no tokenizer."""
    task: str | None = None
    """One of those whose labels are texts, where the user or the model has named it."""
    embeds: bool = False
    """Whether the model gives a vector for one text at a time."""
    prompts: Mapping[str, str] = field(default_factory=dict)
    without_labels: bool = False
    """Whatever labels it has are dropped, so a table's need not be readable."""
    may_lack_labels: bool = False
    """It only calibrates, or is unlabelled data."""
    outputs: bool = False
    """The file holds a model's outputs, so an array named "label" is one of them."""

    def classes_for(self, labels: Iterable[str], in_the_folder: list[str] | None = None) -> list[str] | None:
        """A list that was given comes first. The model's overrides a folder's own, if it has every label."""
        if self.classes or not self.model_classes:
            return self.classes or in_the_folder
        fits = in_the_folder is None or are_all_listed(labels, list(self.model_classes))
        return list(self.model_classes) if fits else in_the_folder

    @property
    def may_hold_scored_pairs(self) -> bool:
        return self.embeds or self.task == RETRIEVAL

    @property
    def label_names(self) -> list[str]:
        """The columns of a table that hold the label. Several give a label of several values."""
        return [name.strip() for name in self.label_feature.split(",")] if self.label_feature else []
