"""Models behind search, judged by the documents that they find, or by how they rank pairs of texts."""

import json
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from airflow_plugin.core.base.wording import show
from airflow_plugin.core.data.blocks import Array, Arrays, slice_arrays
from airflow_plugin.core.documents.dataset import RETRIEVAL
from airflow_plugin.core.documents.evaluation import View
from airflow_plugin.core.documents.measurements import MetricLabel
from airflow_plugin.core.metrics.definitions import Evidence, MeanOf, Measure, MetricDefinition, divide, ranking_scores
from airflow_plugin.core.tasks.class_scores import vector_length
from airflow_plugin.core.tasks.task import MisfitError, Paired, Task, TaskSetting, TooLittleDataError, marked

_DEPTH = 10
_DISCOUNTS = 1 / np.log2(np.arange(_DEPTH) + 2)
_NEEDS = "queries and documents in BEIR's layout, or pairs of texts with a score"


@dataclass(frozen=True)
class Spearman(MetricDefinition):
    """The correlation of the ranks of one array of the evidence with those of `label`. Equal values share a rank."""

    array: str
    usual_loss = 1.5

    def measure(self, evidence: Evidence) -> Measure:
        columns = [np.unique(evidence[name], return_inverse=True)[1] for name in (self.array, "label")]

        def correlation(kept: Array) -> Array:
            one, other = (_standard_ranks(places[kept]) for places in columns)
            return np.array([np.mean(one * other)])

        return correlation

    def sample_weights(self, evidence: Evidence) -> list[Array]:
        """A pair can lose what it adds to the correlation, and usually more, by turning against it."""
        one, other = (
            np.nan_to_num(_standard_ranks(np.unique(evidence[name], return_inverse=True)[1]))
            for name in (self.array, "label")
        )
        return [(one * other).clip(0)[:, None] / len(one)]


def _standard_ranks(places: Array) -> Array:
    sizes = np.bincount(places)
    ranks = (sizes.cumsum() - sizes / 2)[places]
    return divide(ranks - ranks.mean(), ranks.std())


def _on_the_float_index(definition: MeanOf | Spearman) -> MetricDefinition:
    label = definition.label
    changed = {
        "name": f"mixed_{label.name}",
        "title": f"{label.title} on the float index",
        "question": "May the candidate embed the queries, while the documents keep their float vectors?",
    }
    return replace(definition, label=label.model_copy(update=changed), array=f"mixed_{definition.array}")


_NDCG = MeanOf(MetricLabel(name="ndcg10", title="nDCG@10", unit="share"), "ndcg")
_RECALL = MeanOf(MetricLabel(name="recall10", title="recall@10", unit="share"), "recall")
_SPEARMAN = Spearman(MetricLabel(name="spearman", title="Spearman correlation", unit="share"), "similarity")


class _Search:
    """The best documents so far for each query. Documents stream past, so no index is held. The earlier wins a tie."""

    def __init__(self, queries: Array, own_ids: Array) -> None:
        self._queries, self._own_ids = queries, own_ids
        self._scores = np.full((len(queries), _DEPTH), -np.inf)
        self.found = np.full((len(queries), _DEPTH), None)

    def add(self, documents: Array, ids: Array) -> None:
        scores = self._queries @ documents.T
        for row in np.flatnonzero(np.isin(self._own_ids, ids)):
            scores[row, ids == self._own_ids[row]] = -np.inf
        rows = np.flatnonzero(scores.max(axis=1) > self._scores[:, -1])
        scores = np.hstack([self._scores[rows], scores[rows]])
        best = np.argsort(-scores, axis=1, kind="stable")[:, :_DEPTH]
        earlier = np.take_along_axis(self.found[rows], best.clip(max=_DEPTH - 1), axis=1)
        self.found[rows] = np.where(best < _DEPTH, earlier, ids[(best - _DEPTH).clip(0)])
        self._scores[rows] = np.take_along_axis(scores, best, axis=1)

    def scored(self, queries: list[dict[str, Any]]) -> Evidence:
        """As for trec_eval, a document's gain is its grade."""
        rows = []
        for query, found in zip(queries, self.found, strict=True):
            gains = np.array([max(0, query["grades"].get(name, 0)) for name in found])
            ideal = sorted((grade for grade in query["grades"].values() if grade > 0), reverse=True)
            best = ideal[:_DEPTH] @ _DISCOUNTS[: len(ideal)]
            first = 1 + gains.nonzero()[0][0] if gains.any() else 0
            rows.append((gains @ _DISCOUNTS / (best or 1), np.count_nonzero(gains) / max(1, len(ideal)), first))
        return dict(zip(("ndcg", "recall", "first_hit"), np.array(rows, float).T, strict=True))


class Retrieval(Task):
    name = RETRIEVAL
    metrics: tuple[MetricDefinition, ...] = (_NDCG, _RECALL, _SPEARMAN)
    why_undefined = "all of its pairs have one score"

    def __init__(self, setting: TaskSetting) -> None:
        described = setting.dataset.description if setting.dataset else None
        self._searches_a_corpus = bool(described and described.background_column)
        self._embeds = self._searches_a_corpus or bool(described and described.task and described.window_column)
        if not self._searches_a_corpus and (labels := setting.first_labels(_NEEDS)).size != len(labels):
            raise MisfitError(f"it needs {_NEEDS}, but each label has several values")
        if self._embeds:
            output = setting.find_output("one vector for each text", lambda tensor: vector_length(tensor) > 1)
        else:
            output = setting.find_output("one score for each pair", lambda tensor: vector_length(tensor) == 1)
        self.output = output.name
        main = _NDCG if self._searches_a_corpus else _SPEARMAN
        self.metrics = (main, *[_RECALL] * self._searches_a_corpus, *[_on_the_float_index(main)] * self._embeds)
        self._by_cosine = not (setting.card and setting.card.compares_by_dot_product)
        self.setup = {"similarity": "cosine" if self._by_cosine else "dot product"} if self._embeds else {}
        self._queries: list[dict[str, Any]] = []
        self._vectors: list[list[Array]] = []
        """Both models' vectors of the queries, or of the latest text of the pairs."""
        self._searches: list[_Search] = []
        self._documents = 0

    def evidence_of_both(
        self, reference: Arrays, candidate: Arrays, labels: Array | None, inputs: Arrays
    ) -> tuple[Evidence, Evidence]:
        assert labels is not None and self.output
        sides = [side[self.output].reshape(len(labels), -1) for side in (reference, candidate)]
        if self._searches_a_corpus:
            is_a_query = {"is_a_query": self._search(list(map(self._as_vectors, sides)), labels)}
            return is_a_query, is_a_query
        if np.isnan(scores := labels.ravel().astype(np.float64)).any():
            raise MisfitError("some pairs have no score; fill them in, or remove those pairs")
        before, after = (
            self._similarities_to_the_text_before(list(map(self._as_vectors, sides)))
            if self._embeds
            else ({"similarity": ranking_scores(side[:, 0])} for side in sides)
        )
        return before | {"label": scores}, after | {"label": scores}

    def _as_vectors(self, outputs: Array) -> Array:
        vectors = np.nan_to_num(outputs.astype(np.float64), posinf=0, neginf=0)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-30) if self._by_cosine else vectors

    def _similarities_to_the_text_before(self, sides: list[Array]) -> list[Evidence]:
        last = self._vectors.pop() if self._vectors else [side[:1] for side in sides]
        self._vectors.append([side[-1:] for side in sides])
        earlier = [np.vstack([one, side[:-1]]) for one, side in zip(last, sides, strict=True)]
        return [
            {"similarity": (first * second).sum(axis=1), "mixed_similarity": (first * sides[0]).sum(axis=1)}
            for first, second in zip(earlier, sides, strict=True)
        ]

    def _search(self, sides: list[Array], labels: Array) -> Array:
        """Take in a batch, and return which of its samples are queries."""
        parsed = list(map(json.loads, labels.tolist()))
        is_a_query = np.array([isinstance(label, dict) for label in parsed])
        if is_a_query.any():
            if self._searches:
                raise MisfitError("the reference's outputs must be in the dataset's order, where queries come first")
            self._queries += [label for label in parsed if isinstance(label, dict)]
            self._vectors.append([side[is_a_query] for side in sides])
        if (ids := np.array([label for label in parsed if isinstance(label, str)], object)).size and self._queries:
            if not self._searches:
                before, after = map(np.vstack, zip(*self._vectors, strict=True))
                own_ids = np.array([query["itself"] for query in self._queries], object)
                self._searches = [_Search(queries, own_ids) for queries in (before, after, after)]
            for search, documents in zip(self._searches, (*sides, sides[0]), strict=True):
                search.add(documents[~is_a_query], ids)
            self._documents += len(ids)
        return is_a_query

    def combine(self, reference: Evidence, candidate: Evidence, windows: Array | None) -> Paired:
        if self._searches_a_corpus:
            return self._by_query(np.flatnonzero(reference["is_a_query"]), len(reference["is_a_query"]))
        paired = Paired(reference, candidate, counted_as="pairs")
        if self._embeds and windows is not None:  # A pair is judged in the row of its second text.
            rows, units = 1 + np.flatnonzero(windows[1:] == windows[:-1]), np.full(len(windows), -1)
            if len(rows) < np.count_nonzero(np.bincount(windows) > 1):
                raise MisfitError("the reference's outputs must be in the dataset's order, with each pair together")
            units[rows] = np.arange(len(rows))
            paired = Paired(slice_arrays(reference, rows), slice_arrays(candidate, rows), rows, units, "pairs")
        if len(np.unique(paired.reference["label"])) < 2:
            raise TooLittleDataError("it needs pairs whose scores differ")
        return paired

    def _by_query(self, rows: Array, count: int) -> Paired:
        if self._documents <= _DEPTH:
            raise TooLittleDataError(f"it needs more than {_DEPTH} documents, or every query finds them all")
        before, after, mixed = (search.scored(self._queries) for search in self._searches)
        units = np.full(count, -1)
        units[rows] = before["query"] = np.arange(len(rows))
        self.setup = {**self.setup, "corpus": f"{self._documents:,} documents, searched exactly"}
        return Paired(
            before | {"mixed_ndcg": before["ndcg"]}, after | {"mixed_ndcg": mixed["ndcg"]}, rows, units, "queries"
        )

    def chance(self, reference: Evidence) -> dict[str, float]:
        if not self._searches_a_corpus:
            return {_SPEARMAN.label.name: 0}
        relevant = np.mean([sum(grade > 0 for grade in query["grades"].values()) for query in self._queries])
        return {
            _NDCG.label.name: min(
                1, relevant / self._documents * _DISCOUNTS.sum() / _DISCOUNTS[: max(1, round(relevant))].sum()
            )
        }

    def damage(self, reference: Evidence, candidate: Evidence) -> Array:
        if self._searches_a_corpus:
            return np.asarray(reference["ndcg"] - candidate["ndcg"])
        label, before, after = (
            _standard_ranks(np.unique(values, return_inverse=True)[1])
            for values in (reference["label"], reference["similarity"], candidate["similarity"])
        )
        return np.asarray(np.abs(after - label) - np.abs(before - label))

    def views(self, reference: Evidence, candidate: Evidence) -> list[View]:
        if not self._searches_a_corpus:
            values = reference["label"], reference["similarity"], candidate["similarity"]
            return [View(text=show(float(value))) for value in values]
        query = marked(self._queries[int(reference["query"])]["text"].split(), ())
        return [query, *(View(text=_describe_search(side)) for side in (reference, candidate))]


def _describe_search(evidence: Evidence) -> str:
    if not evidence["first_hit"]:
        return f"no relevant document among the first {_DEPTH}"
    return f"nDCG {show(float(evidence['ndcg']), 'share')}, with the first hit at rank {evidence['first_hit']:g}"
