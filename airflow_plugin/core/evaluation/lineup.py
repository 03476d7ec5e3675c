"""Everything that an evaluation reads, lined up sample by sample and checked to be about the same data."""

import numpy as np

from airflow_plugin.core.data.blocks import Array
from airflow_plugin.core.data.labels import check_same_classes
from airflow_plugin.core.data.source import Source
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.evaluation.output_pairing import pair_outputs
from airflow_plugin.core.evaluation.sample_pairing import AlignedSource, row_order
from airflow_plugin.core.recording.reading import Recording
from airflow_plugin.core.wording.errors import InputError


class Lineup:
    def __init__(
        self,
        reference: Recording,
        candidate: Recording,
        dataset: Source | None,
        output_map: dict[str, str] | None = None,
    ) -> None:
        self.reference, self.candidate = reference, candidate
        self.output_pairs = pair_outputs(
            reference.source.description.tensors, candidate.source.description.tensors, output_map
        )
        self.reference_outputs = AlignedSource(reference.source)
        self.candidate_outputs = AlignedSource(
            candidate.source, row_order(reference.source, candidate.source, "candidate")
        )
        self.dataset = AlignedSource(dataset, row_order(reference.source, dataset, "dataset")) if dataset else None
        self.targets = self.dataset.targets() if self.dataset else None
        self.labels = None if self.targets else self._agreed_labels()
        descriptions = [source.description for source in (dataset, reference.source, candidate.source) if source]
        self.class_names = next((description.classes for description in descriptions if description.classes), None)
        self.card = next((side.model.card for side in (reference, candidate) if side.model and side.model.card), None)
        if self.card and self.targets:
            self.class_names = self.class_names or self.card.classes
        self.is_synthetic = any(description.synthetic for description in descriptions)
        self.check_classes_of("candidate", candidate.source.description.classes)

    @property
    def inputs(self) -> list[Tensor]:
        """The arrays that the models were fed, as far as they are known."""
        if self.dataset:
            return self.dataset.source.description.tensors
        return self.reference.index.dataset.tensors if self.reference.index else []

    def _agreed_labels(self) -> Array | None:
        """Return the labels, of which the recordings and the dataset may each hold a copy."""
        sources = [self.reference_outputs, self.candidate_outputs, self.dataset]
        labels_by_source = [source.labels() for source in sources if source]
        copies = [labels for labels in labels_by_source if labels is not None]
        if not all(np.array_equal(copies[0], labels) for labels in copies):
            raise InputError("the recordings and the dataset hold different labels; use one dataset for all of them")
        return copies[0] if copies else None

    def check_classes_of(self, name: str, classes: list[str] | None) -> None:
        """Refuse a class list in another order. A shorter one may just be of a pool that lacks some classes."""
        if classes and self.class_names and len(classes) == len(self.class_names):
            check_same_classes("the dataset", self.class_names, name, classes)
