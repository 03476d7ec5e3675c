"""Running two language models over the same documents, and measuring how far their predictions differ."""

import contextlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from airflow_plugin.core.backends.format import ModelFile
from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.base.host import usable_cores
from airflow_plugin.core.data.blocks import Array, fingerprints_from_text
from airflow_plugin.core.data.source import refuse_empty_groups
from airflow_plugin.core.data.text.documents import TextDocument
from airflow_plugin.core.documents.evaluation import Evaluation, Finding
from airflow_plugin.core.documents.language import PERPLEXITY, LanguageResults
from airflow_plugin.core.documents.measurements import Measurement, Scope
from airflow_plugin.core.documents.model import LANGUAGE_MODEL, Calibration, ModelFacts
from airflow_plugin.core.job import Job
from airflow_plugin.core.language.differences import Differences
from airflow_plugin.core.language.examples import WorstPassages
from airflow_plugin.core.language.models import DEFAULT_MAX_TOKENS, open_language_model, original_tokenizer
from airflow_plugin.core.language.scoring import score_window
from airflow_plugin.core.language.tokenizers import TextTokenizer
from airflow_plugin.core.metrics.definitions import RANK
from airflow_plugin.core.metrics.intervals import has_interval
from airflow_plugin.core.metrics.resampling import compare_metric, rank_by_content
from airflow_plugin.core.options.scoring import ScoringSpec
from airflow_plugin.core.tasks.language_model import NextToken, evidence_of_both

POSITION = "position"
_CONTEXTS = (64, 256, 1024, 4096, 16_384, 65_536)
"""A token's slice by position is the first of these that the number of tokens before it does not exceed."""
_STRETCHES = 50
"""One long file is judged in so many stretches, since its neighbouring windows are not independent."""
_MAX_SLICES = 1000


class Side(NamedTuple):
    file: ModelFile
    facts: ModelFacts


@dataclass(frozen=True)
class Reading:
    """What to read, and how."""

    documents: Iterable[TextDocument]
    digest: str | None
    scoring: ScoringSpec
    max_tokens: int | None
    calibration: Calibration | None = None
    counts_copies: bool = False
    counts_calibration: bool = False
    shows_examples: bool = True


@dataclass
class _Tally:
    sums: list[Array] = field(default_factory=list)
    """For each window and slice by position: its tokens, and the sum of each field of `TokenScores`."""
    documents: list[int] = field(default_factory=list)
    cells: list[dict[str, str]] = field(default_factory=list)
    """For each window: its document's number, and that one's cells in the columns that were asked for."""
    copies: int = 0
    left_out: int = 0
    empty: int = 0
    non_finite: int = 0
    is_one_file: bool = False


def evaluate_language_models(reference: Side, candidate: Side, reading: Reading, job: Job) -> Evaluation:
    with contextlib.ExitStack() as stack:
        models = [stack.enter_context(open_language_model(side.file, job)) for side in (reference, candidate)]
        threads = stack.enter_context(ThreadPoolExecutor(usable_cores().number))
        tokenizer = original_tokenizer(reference.file, models[0])
        differences = Differences(tokenizer, models[1].tokenizer or tokenizer)
        if models[0].vocabulary_size != models[1].vocabulary_size:
            sizes = " and ".join(f"{model.vocabulary_size:,}" for model in models)
            evidence = "".join(f" {finding.evidence}" for finding in differences.findings()[-1:])
            raise InputError(
                f"the two models have other tokenizers, of {sizes} tokens, so one is not made from the other.{evidence}"
            )
        max_tokens = _window_length(reading.max_tokens, tokenizer)
        for model in models:
            model.prepare(max_tokens)
        tally, worst, done = _Tally(), WorstPassages(), 0
        for number, document in enumerate(_documents_that_judge(reading, candidate.facts, tally)):
            cells = _cells_of(document, reading.scoring)
            differences.look_at(document)
            windows = list(_windows_of(document, tokenizer, max_tokens, models[0].vocabulary_size))
            tally.empty += not windows
            for tokens, is_scored in windows:
                scores = score_window(models[0], models[1], tokens, is_scored, threads)
                places = np.flatnonzero(is_scored)
                slices = np.searchsorted(_CONTEXTS, places)
                tally.sums.append(np.array([np.bincount(slices, each, len(_CONTEXTS) + 1) for each in (None, *scores)]))
                tally.documents.append(number)
                tally.cells.append(cells)
                tally.non_finite += int(np.count_nonzero(~np.isfinite(scores).all(axis=0)))
                worst.look_at(document, tokens, places, scores.divergence)
                job.progress(done := done + len(places), None, "tokens")
        _refuse_if_nothing_was_scored(tally)
        results = LanguageResults(tokens=done, non_finite=tally.non_finite, borrows_tokenizer=not models[1].tokenizer)
        if reading.shows_examples:
            results.passages = worst.passages(tokenizer)
            results.continuations = worst.continuations(models[0], models[1], tokenizer, max_tokens)
    evaluation = _assemble(
        reference.facts, candidate.facts, reading, tally, differences.findings(), models[0].vocabulary_size
    )
    evaluation.language = results
    evaluation.setup["text"] = f"{done:,} scored tokens, in windows of up to {max_tokens:,}"
    if results.borrows_tokenizer:
        evaluation.left_out.append("The candidate has no tokenizer beside it, so it is taken to use the reference's.")
    if tally.empty:
        job.note(f"{tally.empty:,} of the documents have no token to score, as a chat with no assistant's turn has not")
    return evaluation


def _window_length(asked_for: int | None, tokenizer: TextTokenizer) -> int:
    limit = tokenizer.context_length
    if asked_for and limit and asked_for > limit:
        raise InputError(f"max_tokens is {asked_for:,}, but the model takes at most {limit:,}")
    return asked_for or min(DEFAULT_MAX_TOKENS, limit or DEFAULT_MAX_TOKENS)


def _documents_that_judge(reading: Reading, candidate: ModelFacts, tally: _Tally) -> Iterator[TextDocument]:
    calibrated = reading.calibration.fingerprints if reading.calibration and not reading.counts_calibration else ""
    seen, earlier = set(fingerprints_from_text(calibrated + candidate.tuning_fingerprints).tolist()), set()
    for document in reading.documents:
        tally.is_one_file = document.is_a_piece
        if document.fingerprint in earlier and not reading.counts_copies:
            tally.copies += 1
            continue
        earlier.add(document.fingerprint)
        unseen = document.unless_seen(seen)
        tally.left_out += unseen != document
        if unseen:
            yield unseen


def _cells_of(document: TextDocument, scoring: ScoringSpec) -> dict[str, str]:
    asked_for = {name: "slice_by" for name in scoring.slice_by or () if name != POSITION}
    for name, argument in (asked_for | ({scoring.group_by: "group_by"} if scoring.group_by else {})).items():
        if name not in document.columns:
            raise InputError(f'{argument} is "{name}", but the dataset\'s other columns are {quoted(document.columns)}')
    return {name: cell for name, cell in document.columns.items() if name in asked_for or name == scoring.group_by}


def _windows_of(
    document: TextDocument, tokenizer: TextTokenizer, max_tokens: int, vocabulary_size: int
) -> Iterator[tuple[list[int], list[bool]]]:
    """Each window begins with the start token, if a text gets one."""
    tokens, is_scored = tokenizer.scored_tokens(document)
    if max(tokens, default=0) >= vocabulary_size:
        raise InputError(f"the tokenizer gives the token {max(tokens):,}, but the model has only {vocabulary_size:,}")
    start = tokens[:1] if tokens[:1] == [tokenizer.start] == tokenizer.encode("a")[:1] else []
    for first in range(len(start), len(tokens), max_tokens - len(start)):
        own = slice(first, first + max_tokens - len(start))
        counts = [False, *([False] * len(start) + is_scored[own])[1:]]
        if any(counts):
            yield start + tokens[own], counts


def _refuse_if_nothing_was_scored(tally: _Tally) -> None:
    if not tally.sums and tally.left_out:
        raise InputError(
            "dataset: the candidate was calibrated or tuned on all of its text, which would flatter it; give other text"
        )
    if not tally.sums:
        raise InputError("dataset has no text to score; in a chat, only the turns with the role assistant count")


def _assemble(
    reference: ModelFacts,
    candidate: ModelFacts,
    reading: Reading,
    tally: _Tally,
    findings: list[Finding],
    vocabulary_size: int,
) -> Evaluation:
    documents = np.unique(tally.documents, return_inverse=True)[1]
    if tally.is_one_file:
        documents = np.arange(len(documents)) * min(_STRETCHES, len(documents)) // len(documents)
    groups = documents
    if name := reading.scoring.group_by:
        refuse_empty_groups(name, cells := [row[name] for row in tally.cells])
        groups = np.unique(cells, return_inverse=True)[1]
    measurements = list(_measure(np.array(tally.sums), documents, groups, tally, reading.scoring))
    next(found for found in measurements if found.name == PERPLEXITY.name).chance = vocabulary_size
    left_out = ["Lines that the candidate was calibrated or tuned on are left out."] * (
        tally.is_one_file and tally.left_out > 0
    )
    structure = candidate.structure
    types = ", ".join(f"{count} {kind}" for kind, count in (structure.tensor_types or {}).items())
    return Evaluation(
        task=LANGUAGE_MODEL,
        task_settings=reading.scoring.model_dump(include={"group_by", "slice_by"}, exclude_none=True)
        | {"task": LANGUAGE_MODEL},
        settings={"max_tokens": reading.max_tokens} if reading.max_tokens else {},
        setup={"task": LANGUAGE_MODEL}
        | ({"tensors": f"{types}; {structure.bits_per_weight:.2f} bits a weight"} if types else {}),
        count=int(documents.max()) + 1,
        groups=int(groups.max()) + 1 if reading.scoring.group_by else None,
        copies=None if reading.counts_copies else tally.copies * (not tally.is_one_file),
        calibration_left_out=tally.left_out * (not tally.is_one_file),
        calibration_overlap=None,
        calibration=reading.calibration and reading.calibration.model_copy(update={"fingerprints": ""}),
        dataset_digest=reading.digest,
        reference=reference.without_its_samples(),
        candidate=candidate.without_its_samples(),
        measurements=measurements,
        findings=findings,
        left_out=left_out,
        labelled=True,
    )


def _measure(
    sums: Array, documents: Array, groups: Array, tally: _Tally, scoring: ScoringSpec
) -> Iterator[Measurement]:
    def measured(rows: Array, slices: slice = slice(None), metrics: int = 1) -> Iterator[Measurement]:
        tokens, divergence, *surprises, agreeing = sums[rows][:, :, slices].sum(axis=2).T
        reference, candidate = evidence_of_both(tokens, divergence, (surprises[0], surprises[1]), agreeing)
        reference[RANK] = rank_by_content(reference, candidate, None)
        for definition in NextToken.metrics[:metrics]:
            metric = compare_metric(definition, reference, candidate, groups[rows]).overall
            if metric.drops:
                metric.drops.are_groups = bool(scoring.group_by)
            yield metric

    def in_slice(column: str, value: str, rows: Array, slices: slice = slice(None)) -> Measurement:
        scope = Scope(kind="slice", column=column, value=value, samples=len(np.unique(documents[rows])))
        return next(measured(rows, slices)).model_copy(update={"scope": scope})

    yield from measured(np.arange(len(sums)), metrics=len(NextToken.metrics))
    by_position = [
        in_slice(POSITION, f"{low + 1:,} to {high:,}" if high else f"beyond {low:,}", rows, slice(place, place + 1))
        for place, (low, high) in enumerate(zip((0, *_CONTEXTS), (*_CONTEXTS, None), strict=True))
        if (rows := np.flatnonzero(sums[:, 0, place])).size
    ]
    # Unless they were asked for, those that too few documents reach are not worth a warning.
    yield from (found for found in by_position if has_interval(found.drops) or POSITION in (scoring.slice_by or ()))
    for name in (name for name in scoring.slice_by or () if name != POSITION):
        values, places = np.unique([row[name] for row in tally.cells], return_inverse=True)
        if len(values) > _MAX_SLICES:
            raise InputError(f'slice_by is "{name}", which has {len(values):,} values, and {_MAX_SLICES:,} is the most')
        yield from (
            in_slice(name, value, np.flatnonzero(places == place)) for place, value in enumerate(values.tolist())
        )
