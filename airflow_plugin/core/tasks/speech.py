"""Speech recognisers, judged by the words and characters that they get wrong over the whole set."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from airflow_plugin.core.base.tools import require_modules
from airflow_plugin.core.base.wording import option
from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.documents.dataset import SPEECH, TEXT
from airflow_plugin.core.documents.evaluation import Evaluation, Finding, View
from airflow_plugin.core.documents.measurements import MetricLabel
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.metrics.definitions import Evidence, MetricDefinition, RatioOf
from airflow_plugin.core.tasks.task import MisfitError, Paired, Task, TaskSetting, TooLittleDataError, marked


@dataclass(frozen=True)
class _ErrorRate(RatioOf):
    """A transcript that is lost can have more errors than words."""

    usual_loss = 1.5


def _error_rate(name: str, unit: str) -> _ErrorRate:
    label = MetricLabel(name=name, title=f"{unit} error rate", unit="share", higher_is_better=False)
    return _ErrorRate(label, f"{unit}_errors", f"{unit}s", f"{unit}s")


_WER, _CER = _error_rate("wer", "word"), _error_rate("cer", "character")
_NORMALISATION = "NFKC and lower case, with a space for each mark of punctuation but an apostrophe within a word"
_NO_TEXT = re.compile(r"<.*>|\[.*\]")
"""A token such as <blank> or [PAD]."""
_LENGTHS = {"up to 4 words": 4, "5 to 9 words": 9, "10 to 19 words": 19, "20 words or more": np.inf}
_LOOP_FACTOR, _LOOP_CHARACTERS = 2, 20
"""A transcript has looped if it is longer than it should be by that factor, and by so many characters more."""
_FAULTS = {
    "looping_transcripts": ("loops", "runs on to over twice the length that it should have"),
    "silent_transcripts": ("falls silent", "is empty, where the reference hears words"),
}
_SAMPLES_NAMED = 10


def normalised(text: str) -> str:
    text = re.sub(
        r"(?<!\w)'|'(?!\w)",
        " ",
        unicodedata.normalize("NFKC", text).lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'"),
    )
    kept = (" " if unicodedata.category(each)[0] == "P" and each != "'" else each for each in text)
    return " ".join("".join(kept).split())


def _text_of_frames(best: Array, vocabulary: list[str]) -> str:
    """CTC repeats a token for as long as it sounds. Its blank has a name in brackets, comes first, or has no name."""
    numbers = [number for number, _ in groupby(best.tolist()) if 0 <= number < len(vocabulary)]
    tokens = (vocabulary[number] for number in numbers if number or vocabulary[0] not in ("-", "_"))
    return re.sub("[|▁]", " ", "".join(token for token in tokens if not _NO_TEXT.fullmatch(token)))


def _decoder_for(output: Tensor, setting: TaskSetting) -> Callable[[Array], str]:
    if output.dtype == TEXT:
        return str
    vocabulary = (setting.card.classes if setting.card else None) or setting.class_names
    has_scores = len(output.shape or ()) == 2
    if not has_scores and setting.dataset and (file := setting.dataset.description.tokenizer_file):
        require_modules("tokenizers")
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(file))
        return lambda tokens: re.sub(r"<\|.*?\|>", " ", tokenizer.decode(tokens.clip(0).tolist()))
    if not vocabulary:
        raise MisfitError(
            "it needs the model's vocabulary; prepare the dataset with its list, as in "
            f"{option('classes', 'vocab.json')}, or for a model that generates with its tokenizer"
        )
    if has_scores and (size := (output.shape or ())[-1]) - len(vocabulary) not in (0, 1):
        raise MisfitError(f"{output} needs a score for each of the {len(vocabulary):,} tokens last, but has {size:,}")
    return lambda frames: _text_of_frames(frames.argmax(axis=-1) if has_scores else frames, vocabulary)


def _may_hold_a_transcript(tensor: Tensor) -> bool:
    axes = len(tensor.shape or ())
    return tensor.dtype == TEXT or axes == 2 or (axes == 1 and tensor.dtype in ("int32", "int64"))


class Speech(Task):
    name = SPEECH
    metrics: tuple[MetricDefinition, ...] = (_WER, _CER)
    usual_slices = ("length", "speaker", "speaker_id", "client_id")
    why_undefined = "nothing is said in it"

    def __init__(self, setting: TaskSetting) -> None:
        self._is_transcribed = setting.has_text_labels
        is_named = SPEECH in (setting.spec.task, setting.card and setting.card.task)
        if not self._is_transcribed and (setting.labels is not None or setting.target or not is_named):
            raise MisfitError(f"it needs transcripts or no labels; prepare the dataset with {option('task', SPEECH)}")
        output = setting.find_output("scores for each frame, tokens or text", _may_hold_a_transcript)
        self.output, self._decode, self._ids = output.name, _decoder_for(output, setting), setting.reference.ids()
        self.incomparable_outputs = [] if len(output.shape or ()) == 2 else [output.name]
        self.setup = {"text": _NORMALISATION}
        if not self._is_transcribed:
            self.setup |= {"transcripts": "none, so the float model's stand in"}
            self.metrics = tuple(map(_against_the_reference, self.metrics))

    def evidence_of_both(
        self, reference: Arrays, candidate: Arrays, labels: Array | None, inputs: Arrays
    ) -> tuple[Evidence, Evidence]:
        assert self.output
        before, after = (
            [normalised(self._decode(row)) for row in side[self.output]] for side in (reference, candidate)
        )
        truths = before if labels is None else list(map(normalised, labels.ravel().tolist()))
        sides = _count_errors(truths, before), _count_errors(truths, after)
        lengths = [np.array(list(map(len, texts))) for texts in (truths, before, after)]
        sides[0]["looping_transcripts"] = lengths[1] > _LOOP_FACTOR * lengths[0] + _LOOP_CHARACTERS
        sides[1]["looping_transcripts"] = lengths[2] > _LOOP_FACTOR * lengths[0] + _LOOP_CHARACTERS
        sides[1]["silent_transcripts"] = (lengths[2] == 0) & (lengths[0] > 0) & (lengths[1] > 0)
        sides[1]["texts"] = np.full(len(truths), None)  # Only those that the report may show are kept.
        for row in np.flatnonzero(self.damage(*sides) > 0):
            sides[1]["texts"][row] = truths[row], before[row], after[row]
        return sides

    def combine(self, reference: Evidence, candidate: Evidence, windows: Array | None) -> Paired:
        if not reference["words"].any():
            whose = "the dataset's" if self._is_transcribed else "the float model's"
            raise TooLittleDataError(f"{whose} transcripts hold no word")
        reference["length"] = np.array(list(_LENGTHS))[np.searchsorted(list(_LENGTHS.values()), reference["words"])]
        return Paired(reference, candidate)

    def chance(self, reference: Evidence) -> dict[str, float]:
        """A model that says nothing gets all wrong. In a script with no spaces, only characters can show that."""
        has_spaces = reference["characters"].sum() < 10 * reference["words"].sum()
        return {(_WER if has_spaces else _CER).label.name: 1} if self._is_transcribed else {}

    def add_results(self, evaluation: Evaluation, reference: Evidence, candidate: Evidence) -> None:
        for code, (what, how) in _FAULTS.items():
            is_the_references = reference.get(code, np.zeros_like(candidate[code]))
            for model, is_faulty in (
                ("candidate", candidate[code] & ~is_the_references),
                ("float model", is_the_references),
            ):
                if len(ids := self._ids[is_faulty]):
                    finding = Finding(
                        code=code,
                        title=f"The {model} {what}",
                        evidence=f"In {len(ids):,} of the {len(is_faulty):,} recordings, its transcript {how}.",
                        next_step="Listen to them, and check that their transcripts are whole."
                        if model != "candidate"
                        else "Listen to them. If your users' recordings can be like those, quantise less of the model.",
                        samples=ids[:_SAMPLES_NAMED].tolist(),
                    )
                    evaluation.findings.append(finding)

    @staticmethod
    def warnings(evaluation: Evaluation) -> list[Finding]:
        return [finding for finding in evaluation.findings if finding.code in _FAULTS]

    def damage(self, reference: Evidence, candidate: Evidence) -> Array:
        return np.asarray(candidate["word_errors"] - reference["word_errors"])

    def views(self, reference: Evidence, candidate: Evidence) -> list[View]:
        truth, *answers = (text.split() for text in candidate["texts"])
        label = marked(truth if self._is_transcribed else [], ())
        return [label, *(_with_differences_marked(truth, words) for words in answers)]


def _against_the_reference(definition: MetricDefinition) -> MetricDefinition:
    changed = {"title": f"{definition.label.title} against the float model", "by_labels": False}
    return replace(definition, label=definition.label.model_copy(update=changed))


def _count_errors(truths: list[str], answers: list[str]) -> Evidence:
    from rapidfuzz.distance.Levenshtein import distance

    counts = [
        (distance(truth.split(), answer.split()), len(truth.split()), distance(truth, answer), len(truth))
        for truth, answer in zip(truths, answers, strict=True)
    ]
    return dict(zip(("word_errors", "words", "character_errors", "characters"), np.array(counts, float).T, strict=True))


def _with_differences_marked(truth: list[str], answer: list[str]) -> View:
    """A word that was left out is shown in brackets."""
    from rapidfuzz.distance.Levenshtein import editops

    words, wrong, edits = list(answer), set(), editops(truth, answer)
    omitted = 0
    for edit in edits:
        wrong.add(edit.dest_pos + omitted)
        if edit.tag == "delete":
            words.insert(edit.dest_pos + omitted, f"[{truth[edit.src_pos]}]")
            omitted += 1
    return marked(words, wrong, f"{len(edits)} wrong" + ", with what it left out in brackets" * bool(omitted))
