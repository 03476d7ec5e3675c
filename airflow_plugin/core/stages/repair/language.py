"""Repairing a .gguf: single tensors are raised to Q8_0, if that gives a smaller file than the next whole type."""

import bisect
import itertools
import re
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from airflow_plugin.core.backends.gguf.format import GGUF
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.wording import option, show
from airflow_plugin.core.data.blocks import fingerprints_from_text
from airflow_plugin.core.data.text.documents import TextDocument, hashes_as_text, read_documents, some_documents
from airflow_plugin.core.documents.evaluation import Evaluation
from airflow_plugin.core.documents.model import Mode, Recipe
from airflow_plugin.core.documents.repair import RepairSummary, Trial
from airflow_plugin.core.job import Job
from airflow_plugin.core.language.evaluating import Reading, Side, evaluate_language_models
from airflow_plugin.core.language.models import LlamaCppModel
from airflow_plugin.core.language.packaging import describe
from airflow_plugin.core.language.quantizing import LanguageQuantizer
from airflow_plugin.core.stages.quantize.run import summarise_quantized
from airflow_plugin.core.stages.repair.outcome import reason_for, store_with_recipe
from airflow_plugin.core.stages.repair.search import closest
from airflow_plugin.core.stages.repair.spec import RepairSpec
from airflow_plugin.core.stages.repair.trials import SearchSpentError, judge_trial

_WHOLE_TYPES: tuple[Mode, ...] = ("Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0")
_TUNING_CHARACTERS, _PROBE_CHARACTERS = 60_000, 3000
_BYTES_OF_A_WIDER_WEIGHT = 34 / 32
_PARTS_OF_THE_DEPTH = 3
"""Tensors of one role are probed together within each such part, since a probe of each would take hours."""
_SIZES_TO_CHOOSE_FROM = 16


def repair_language_model(spec: RepairSpec, job: Job) -> RepairSummary:
    quantizer = LanguageQuantizer(spec, job)
    if quantizer.source.format is not GGUF or spec.target:
        raise InputError("a language model is repaired only in the format gguf, and with no target")
    search = _Search(quantizer, spec, job)
    plain = search.trial(quantizer.plain_recipe())
    try:
        search.run(plain)
    except SearchSpentError as spent:
        job.note(f"the search ended early, since {spent}")
    trials = list(search.trials.values())
    found = min((trial for trial in trials if trial.fits), key=lambda trial: trial.size_bytes, default=None)
    chosen = found or closest(trials)
    facts = quantizer.package(quantizer.quantize(chosen.recipe, job.scratch), chosen.recipe)
    store_with_recipe(facts, chosen, plain, hashes_as_text(search.documents), job)
    return RepairSummary(
        **dict(summarise_quantized(facts)),
        repaired=found is not None and chosen is not plain,
        within_budget=found is not None,
        reason=reason_for(found, chosen, plain, job),
        recipe=chosen.recipe,
        keep_float=[],
        trials=len(trials),
        tried=trials,
        probes=search.probes,
        tuning_samples=len(search.documents),
        latency_ratio=None,
        float_size_bytes=quantizer.source_facts.size_bytes,
    )


class _Search:
    def __init__(self, quantizer: LanguageQuantizer, spec: RepairSpec, job: Job) -> None:
        self._quantizer, self._spec, self._job, self._started = quantizer, spec, job, time.monotonic()
        self.documents = some_documents(
            read_documents(job.inputs["dataset"].path, job.note), _TUNING_CHARACTERS, spec.tuning_share or 1
        )
        self.trials: dict[Recipe, Trial] = {}
        self.probes = 0
        self._tensors: dict[str, tuple[str, int, int]] = {}
        """Those of the plain model, each with its type, weights and bytes."""

    def run(self, plain: Trial) -> None:
        last_recipe = self._job.context.last_recipe
        if plain.is_good_enough or (
            last_recipe
            and last_recipe.wider_tensors
            and last_recipe.mode == plain.recipe.mode
            and self.trial(last_recipe).fits
        ):
            return
        for mode in _WHOLE_TYPES:
            whole = Recipe(mode=mode)
            if self._size_of(whole) > plain.size_bytes and self.trial(whole).is_good_enough:
                self._raise_tensors(plain, min(self.trials[whole].size_bytes, (self._spec.max_size_bytes or 2**62) + 1))
                return

    def _raise_tensors(self, plain: Trial, size_to_beat: int) -> None:
        ranked = self._by_gain_for_their_size(plain.recipe)
        sizes = list(itertools.accumulate(map(self._growth_of, ranked), initial=plain.size_bytes))
        most = bisect.bisect_left(sizes, size_to_beat) - 1
        steps = range(1, _SIZES_TO_CHOOSE_FROM + 1)
        limits = (plain.size_bytes + (sizes[most] - plain.size_bytes) * step / len(steps) for step in steps)
        counts = sorted({bisect.bisect_right(sizes, limit) - 1 for limit in limits} - {0})

        def is_enough(count: int) -> bool:
            return self.trial(plain.recipe.changed(wider_tensors=ranked[:count])).is_good_enough

        if most > 0 and is_enough(counts[-1]):
            bisect.bisect_left(counts[:-1], True, key=is_enough)

    def _by_gain_for_their_size(self, plain: Recipe) -> list[str]:
        names = [
            name for name, (kind, *_) in self._tensors.items() if kind[0] not in "FB" and self._growth_of(name) > 0
        ]
        layers = {name: int(found[1]) for name in names if (found := re.match(r"blk\.(\d+)\.", name))}
        groups = defaultdict(list)
        for name in names:
            part = layers.get(name, 0) * _PARTS_OF_THE_DEPTH // (max(layers.values(), default=0) + 1)
            groups[re.sub(r"\d+", "", name), part].append(name)
        before = self._probe(plain)

        def gain(group: list[str]) -> float:
            return (before - self._probe(plain.changed(wider_tensors=group))) / sum(map(self._growth_of, group))

        return [name for group in sorted(groups.values(), key=gain, reverse=True) for name in group]

    def _growth_of(self, name: str) -> float:
        _, weights, size_bytes = self._tensors[name]
        return weights * _BYTES_OF_A_WIDER_WEIGHT - size_bytes

    def trial(self, recipe: Recipe) -> Trial:
        if recipe not in self.trials:
            if len(self.trials) >= self._spec.max_trials:
                raise SearchSpentError(
                    f"its trials ran out; allow more with {option('max_trials', 2 * self._spec.max_trials)}"
                )
            trial = self.trials[recipe] = judge_trial(recipe, self._spec.gate(), self._evaluate(recipe, self.documents))
            self._job.tell(f"trial {len(self.trials)}: {recipe}; {show(trial.size_bytes, 'bytes')}. {trial.outcome}")
        return self.trials[recipe]

    def _probe(self, recipe: Recipe) -> float:
        self.probes += 1
        metric = self._evaluate(recipe, some_documents(self._unseen(), _PROBE_CHARACTERS)).metrics[0]
        return metric.candidate if metric.candidate is not None else float("inf")

    def _unseen(self) -> list[TextDocument]:
        calibration = self._quantizer.calibration
        seen = set(fingerprints_from_text(calibration.fingerprints if calibration else "").tolist())
        return list(filter(None, (document.unless_seen(seen) for document in self.documents)))

    def _size_of(self, recipe: Recipe) -> int:
        with tempfile.TemporaryDirectory(dir=self._job.scratch) as folder:
            return self._quantizer.quantize(recipe, Path(folder)).path.stat().st_size

    def _evaluate(self, recipe: Recipe, documents: list[TextDocument]) -> Evaluation:
        """Each file is removed at once, since it may take gigabytes."""
        spec, quantizer, job = self._spec, self._quantizer, self._job
        if self.trials and time.monotonic() - self._started > spec.max_seconds:
            raise SearchSpentError(f"its time ran out; allow more with {option('max_seconds', 2 * spec.max_seconds)}")
        with tempfile.TemporaryDirectory(dir=job.scratch) as folder:
            model = quantizer.quantize(recipe, Path(folder))
            if not self._tensors:
                with LlamaCppModel(model.path, job, only_describes=True) as opened:
                    self._tensors = opened.tensors()
            reading = Reading(documents, None, spec, spec.max_tokens, quantizer.calibration, shows_examples=False)
            sides = Side(quantizer.source, quantizer.source_facts), Side(model, describe(model, job))
            return evaluate_language_models(*sides, reading, job.without_notes())
