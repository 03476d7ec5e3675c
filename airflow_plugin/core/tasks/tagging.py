"""Models that tag each word, judged by the entities that they find with just the right words and type."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from airflow_plugin.core.base.errors import quoted
from airflow_plugin.core.base.wording import option
from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.documents.dataset import TAGGING
from airflow_plugin.core.documents.evaluation import CLASS_COLUMN, Evaluation, Finding, View
from airflow_plugin.core.documents.measurements import Measurement, MetricLabel, Scope
from airflow_plugin.core.metrics.definitions import Evidence, Overlap, RatioOf
from airflow_plugin.core.metrics.resampling import compare_metric
from airflow_plugin.core.tasks.class_order import class_fit, order_finding, unfound_classes_finding
from airflow_plugin.core.tasks.task import MisfitError, Paired, Task, TaskSetting, TooLittleDataError, marked

_F1 = Overlap(MetricLabel(name="entity_f1", title="entity F1", unit="share"), "all_found", "all_named", "all_labelled")
_F1_BY_TYPE = Overlap(_F1.label, "found", "named", "labelled")
_ACCURACY = RatioOf(MetricLabel(name="tag_accuracy", title="tag accuracy", unit="share"), "right", "words", "words")
_OUTSIDE = "O"


class Entity(NamedTuple):
    type: str
    start: int
    end: int


def _parts_of(tag: str) -> tuple[str, str]:
    """Return a tag's place in its entity, and its type. One that tells no place is inside."""
    return (tag[0], tag[2:]) if tag[0] in "BIESLU" and tag[1:2] == "-" else ("I", tag)


def entities_in(tags: list[str]) -> set[Entity]:
    """Read IOB1, IOB2, IOBES or BILOU as CoNLL's own scorer does, where an entity may also start with I."""
    entities: list[Entity] = []
    open_type = None
    for place, (prefix, kind) in enumerate(map(_parts_of, tags)):
        if kind == open_type and prefix in "IEL":
            entities[-1] = entities[-1]._replace(end=place + 1)
        elif kind != _OUTSIDE:
            entities.append(Entity(kind, place, place + 1))
        open_type = kind if prefix in "BI" and kind != _OUTSIDE else None
    return set(entities)


class _Sentence(NamedTuple):
    words: list[str]
    tags: list[str]
    tokens: list[int]
    """The one that answers for each word, or -1."""

    @classmethod
    def of(cls, label: Array | str) -> "_Sentence":
        """Beside plain outputs, a label is a tag for each token, and is empty for those that do not count."""
        if isinstance(label, str):
            return cls(**json.loads(label))
        tokens = np.flatnonzero(label != "").tolist()
        return cls(list(map(str, tokens)), label[tokens].tolist(), tokens)


class Tagging(Task):
    name = TAGGING
    metrics = (_F1, _ACCURACY)
    class_counts = "labelled"
    why_undefined = "it has no entity"

    def __init__(self, setting: TaskSetting) -> None:
        has_rows_of_tags = setting.target is not None and len(setting.target.shape or ()) == 1
        if not setting.has_text_labels or not (has_rows_of_tags or setting.first_text_label().startswith('{"words"')):
            raise MisfitError(
                'it needs a tag for each word; give a CoNLL file, or a table with "tokens" and "ner_tags"'
            )
        if not (tags := (setting.card and setting.card.classes) or setting.class_names):
            raise MisfitError(
                f"it needs the names of the model's tags; list them, as in {option('classes', 'tags.txt')}"
            )
        self.output = setting.find_output(
            f"{len(tags)} scores for each token", lambda tensor: (tensor.shape or ())[1:] == (len(tags),)
        ).name
        self._tags, self._note = tags, setting.note
        self.class_names = self._types = sorted({_parts_of(tag)[1] for tag in tags} - {_OUTSIDE})
        self._types_of_found_spans: Counter[tuple[int, int]] = Counter()
        self._words_cut_off = 0

    def evidence_of_both(
        self, reference: Arrays, candidate: Arrays, labels: Array | None, inputs: Arrays
    ) -> tuple[Evidence, Evidence]:
        assert labels is not None and self.output
        sentences = list(map(_Sentence.of, labels))
        if unknown := {_parts_of(tag)[1] for each in sentences for tag in each.tags} - {_OUTSIDE, *self._types}:
            raise MisfitError(
                f"the data has the types {quoted(sorted(unknown))}, but the model's are {quoted(self._types, 12)}; "
                f"rename them, or tag them {_OUTSIDE}"
            )
        before, after = (list(map(self._tags_of, side[self.output], sentences)) for side in (reference, candidate))
        sides = self._count(sentences, before), self._count(sentences, after)
        sides[1]["texts"] = np.full(len(sentences), None)  # Only those that the report may show are kept.
        for row in np.flatnonzero(self.damage(*sides) > 0):
            sides[1]["texts"][row] = sentences[row], before[row], after[row]
        for sentence, tags in zip(sentences, before, strict=True):
            self._words_cut_off += sentence.tokens.count(-1)
            labelled = {entity[1:]: entity.type for entity in entities_in(sentence.tags)}
            self._types_of_found_spans.update(
                (self._types.index(entity.type), self._types.index(labelled[entity[1:]]))
                for entity in entities_in(tags)
                if entity[1:] in labelled
            )
        return sides

    def _tags_of(self, scores: Array, sentence: _Sentence) -> list[str]:
        if max(sentence.tokens, default=0) >= len(scores):
            raise MisfitError(
                f"it needs scores for each token, but a sentence has more than the output's {len(scores)}"
            )
        best = scores.argmax(axis=1).tolist()
        return [_OUTSIDE if token < 0 else self._tags[best[token]] for token in sentence.tokens]

    def _count(self, sentences: list[_Sentence], answers: list[list[str]]) -> Evidence:
        """An F1 is twice what was found, over all that the label or the answer names."""
        found, answered, labelled = np.zeros((3, len(sentences), len(self._types)), np.int32)
        for row, (sentence, tags) in enumerate(zip(sentences, answers, strict=True)):
            truth, answer = entities_in(sentence.tags), entities_in(tags)
            for counts, entities in ((found, truth & answer), (answered, answer), (labelled, truth)):
                for entity in entities:
                    counts[row, self._types.index(entity.type)] += 1
        by_type = {"found": 2 * found, "named": answered + labelled, "labelled": labelled}
        right = [sum(map(str.__eq__, each.tags, tags)) for each, tags in zip(sentences, answers, strict=True)]
        words = {"right": np.array(right, float), "words": np.array([len(each.tags) for each in sentences], float)}
        return by_type | {f"all_{name}": counts.sum(axis=1, dtype=float) for name, counts in by_type.items()} | words

    def combine(self, reference: Evidence, candidate: Evidence, windows: Array | None) -> Paired:
        if not reference["labelled"].any():
            raise TooLittleDataError(f"every word is tagged {_OUTSIDE}")
        return Paired(reference, candidate)

    def chance(self, reference: Evidence) -> dict[str, float]:
        """Return the F1 of the reference's own entities, dealt to the words at random."""
        labelled, named = (reference[name].sum(axis=0, dtype=np.float64) for name in ("labelled", "named"))
        return {_F1.label.name: 2 * labelled @ (named - labelled) / reference["words"].sum() / named.sum()}

    def more_measurements(self, paired: Paired, groups: Array | None) -> Iterator[Measurement]:
        sizes = np.count_nonzero(paired.reference["labelled"], axis=0).tolist()
        for number, found in compare_metric(_F1_BY_TYPE, paired.reference, paired.candidate, groups).by_class.items():
            found.scope = Scope(kind="class", column=CLASS_COLUMN, value=self._types[number], samples=sizes[number])
            yield found

    def add_results(self, evaluation: Evaluation, reference: Evidence, candidate: Evidence) -> None:
        if self._words_cut_off:
            self._note(f"{self._words_cut_off:,} words have no token, as where a text is cut, and count as tagged O")
        only_answered = reference["named"].any(axis=0) & ~reference["labelled"].any(axis=0)
        if types := [self._types[number] for number in np.flatnonzero(only_answered)]:
            self._note(f"no word is labelled {quoted(types)}, so each such answer of either model counts as wrong")
        pairs = np.array(list(self._types_of_found_spans.elements())).reshape(-1, 2)
        if len(pairs) and (
            finding := order_finding(class_fit(*pairs.T), " on the types of the entities that it finds")
        ):
            finding.next_step = "Give the tags by name, such as B-PER, and any list of classes in the model's order."
            evaluation.findings.append(finding)

    @staticmethod
    def findings(evaluation: Evaluation) -> list[Finding]:
        return list(filter(None, [unfound_classes_finding(evaluation)]))

    def damage(self, reference: Evidence, candidate: Evidence) -> Array:
        before, after = (side["all_named"] - side["all_found"] for side in (reference, candidate))
        return np.asarray(after - before)

    def views(self, reference: Evidence, candidate: Evidence) -> list[View]:
        sentence, *answers = candidate["texts"]
        return [_with_entities(sentence, tags) for tags in (sentence.tags, *answers)]


def _with_entities(sentence: _Sentence, tags: list[str]) -> View:
    words, entities = list(sentence.words), entities_in(tags)
    for entity in entities:
        words[entity.start] = f"[{words[entity.start]}"
        words[entity.end - 1] += f" {entity.type}]"
    differing = entities ^ entities_in(sentence.tags)
    return marked(words, {place for entity in differing for place in range(entity.start, entity.end)})
