"""Top-k accuracy, agreement and confidence, from each sample's class scores."""

from collections import Counter

import numpy as np

from airflow_plugin.core.data.blocks import Array
from airflow_plugin.core.documents.base import Value


class TopK(Value):
    top1: float
    top5: float


class ClassLoss(Value):
    label: int
    name: str | None
    samples: int
    lost: int
    gained: int


class Accuracy(Value):
    reference: TopK
    candidate: TopK
    lost: int
    """Samples that only the reference gets right."""
    gained: int
    classes: int
    chance: float
    """What the reference would score if its answers were dealt to the samples at random."""
    labels_out_of_range: int
    top1_by_offset: dict[int, float]
    """The reference's top-1 if this were added to every label."""
    class_losses: list[ClassLoss]

    @property
    def above_chance(self) -> float:
        """The lowest top-1 that is clearly better than guessing."""
        return min(1.5 * self.chance, (1 + 3 * self.chance) / 4)


class Flip(Value):
    """A sample on which the two models name different classes."""

    id: int | str
    row: int
    label: int | None
    reference: int
    candidate: int
    reference_confidence: float | None
    candidate_confidence: float | None
    picture: str | None = None
    """A PNG, in base 64."""


def are_probabilities(scores: Array) -> bool:
    scores = scores[np.isfinite(scores).all(axis=1)]
    within = bool(scores.size) and scores.min() >= 0 and scores.max() <= 1.001
    return bool(within and (scores.shape[1] == 1 or np.abs(scores.sum(axis=1) - 1).max() < 0.5))


class _Side:
    """One model's decision on each sample. A row with NaN has the class -1, which is never right."""

    def __init__(self, count: int) -> None:
        self.top = np.empty(count, np.int32)
        self.in_top5 = np.zeros(count, bool)
        self.confidence = np.empty(count, np.float32)

    def add(self, rows: slice, scores: Array, labels: Array | None, probabilities: bool) -> None:
        if scores.shape[1] == 1:  # One sigmoid or one logit: class 1 above the threshold, class 0 at it.
            scores = np.concatenate([1 - scores if probabilities else np.zeros_like(scores), scores], axis=1)
        places = np.arange(len(scores))
        top = scores.argmax(axis=1)  # The lowest index among equals, and NaN before all.
        best = scores[places, top]
        self.top[rows] = np.where(np.isnan(best), -1, top)
        with np.errstate(invalid="ignore"):
            self.confidence[rows] = best if probabilities else 1 / np.exp(scores - best[:, None]).sum(axis=1)
        if labels is not None:
            known = (labels >= 0) & (labels < scores.shape[1]) & ~np.isnan(best)
            wanted = np.where(known, labels, 0)
            self.in_top5[rows] = known & (top == wanted)
            doubtful = np.flatnonzero(known & (top != wanted))
            others, own = scores[doubtful], scores[doubtful, wanted[doubtful]][:, None]
            earlier = np.arange(scores.shape[1]) < wanted[doubtful][:, None]
            self.in_top5[rows][doubtful] = np.count_nonzero((others > own) | ((others == own) & earlier), axis=1) < 5


class Classification:
    def __init__(self, count: int, width: int, labels: Array | None, probabilities: bool) -> None:
        self.classes, self._labels, self.probabilities = max(2, width), labels, probabilities
        self._reference, self._candidate = _Side(count), _Side(count)
        self._done = 0

    def add(self, reference: Array, candidate: Array) -> None:
        rows = slice(self._done, self._done + len(reference))
        labels = None if self._labels is None else self._labels[rows]
        for side, scores in ((self._reference, reference), (self._candidate, candidate)):
            values = scores.reshape(len(scores), -1)
            side.add(
                rows, values if values.dtype == np.float32 else values.astype(np.float64), labels, self.probabilities
            )
        self._done = rows.stop

    def agreement(self) -> float:
        return float(np.mean((self._reference.top == self._candidate.top) & (self._candidate.top >= 0)))

    def confidence(self) -> dict[str, float | None]:
        """The mean probability of the top class."""
        ours, theirs = (float(side.confidence.mean(dtype=np.float64)) for side in (self._reference, self._candidate))
        figures = {"reference": ours, "candidate": theirs, "shift": theirs - ours}
        return {name: value if np.isfinite(value) else None for name, value in figures.items()}

    def accuracy(self, names: list[str] | None) -> Accuracy | None:
        if (labels := self._labels) is None:
            return None
        ours, theirs = ((side.top == labels) & (labels >= 0) for side in (self._reference, self._candidate))
        present, places, sizes = np.unique(labels, return_inverse=True, return_counts=True)
        lost, gained = (np.bincount(places[mask], minlength=len(present)) for mask in (ours & ~theirs, theirs & ~ours))
        worst = [
            place for place in np.argsort(gained - lost, kind="stable")[:10].tolist() if lost[place] > gained[place]
        ]
        answers = Counter(self._reference.top.tolist())
        by_luck = float(sizes @ [answers[label] for label in present.tolist()]) / len(labels) ** 2
        return Accuracy(
            reference=TopK(top1=ours.mean(), top5=self._reference.in_top5.mean()),
            candidate=TopK(top1=theirs.mean(), top5=self._candidate.in_top5.mean()),
            lost=int(lost.sum()),
            gained=int(gained.sum()),
            classes=self.classes,
            chance=max(1 / self.classes, by_luck if len(present) > 1 else 0),
            labels_out_of_range=int(((labels < 0) | (labels >= self.classes)).sum()),
            top1_by_offset={offset: np.mean(self._reference.top == labels + offset) for offset in (-1, 1)},
            class_losses=[
                ClassLoss(
                    label=int(present[place]),
                    name=class_name(names, int(present[place])),
                    samples=int(sizes[place]),
                    lost=int(lost[place]),
                    gained=int(gained[place]),
                )
                for place in worst
            ],
        )

    def flips(self, ids: Array, limit: int = 12) -> list[Flip]:
        """Lost samples first, and among them those that the reference was surest of."""
        ours, theirs, labels = self._reference, self._candidate, self._labels
        rows = np.flatnonzero(ours.top != theirs.top)
        is_lost = np.zeros(len(rows), bool) if labels is None else ours.top[rows] == labels[rows]
        return [
            Flip(
                id=ids[row].item(),
                row=row,
                label=None if labels is None else int(labels[row]),
                reference=int(ours.top[row]),
                candidate=int(theirs.top[row]),
                reference_confidence=_finite(ours.confidence[row]),
                candidate_confidence=_finite(theirs.confidence[row]),
            )
            for row in rows[np.lexsort((-ours.confidence[rows], ~is_lost))][:limit].tolist()
        ]


def _finite(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None


def class_name(names: list[str] | None, label: int | None) -> str | None:
    return names[label] if names and label is not None and 0 <= label < len(names) else None
