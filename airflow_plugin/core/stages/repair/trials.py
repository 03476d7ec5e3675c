"""Building and measuring the models that the search asks for: each only once, and within its trials and its time."""

import heapq
import math
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from airflow_plugin.core.backends.effects import WORST_EFFECT, effect_on_outputs
from airflow_plugin.core.backends.format import ModelFile
from airflow_plugin.core.backends.with_passes import QuantizerWithPasses
from airflow_plugin.core.base.errors import InputError, first_sentence
from airflow_plugin.core.base.values import Value
from airflow_plugin.core.base.wording import option, show
from airflow_plugin.core.data.blocks import Arrays
from airflow_plugin.core.documents.check import Check
from airflow_plugin.core.documents.evaluation import Evaluation
from airflow_plugin.core.documents.model import Pass, Recipe
from airflow_plugin.core.documents.repair import RepairStep, Trial
from airflow_plugin.core.job import Job
from airflow_plugin.core.metrics.intervals import share_interval
from airflow_plugin.core.stages.gate.rules.case import Case
from airflow_plugin.core.stages.gate.rules.table import OF_QUALITY, OF_SIZE, as_served, judge
from airflow_plugin.core.stages.gate.spec import GateSpec
from airflow_plugin.core.stages.quantize.run import refuse_if_nothing_is_quantized
from airflow_plugin.core.stages.repair.spec import RepairSpec
from airflow_plugin.core.stages.repair.tuning import TuningData
from airflow_plugin.core.store.locations import Location

_FILE_NAME = "journal.json"
_MAX_MARGIN = 2 / 3
"""As a share of the budget. With few samples even a flawless model has a wide interval, which no recipe can narrow."""
_MARGIN_OF_AN_ERROR = 0.1
_MAX_BUDGET_USED = 1000.0


class Entries(Value):
    """The search follows from these alone, so starting it again with them leads to where it was."""

    trials: list[Trial] = []
    effects: dict[str, float] = {}
    """Each probe's result, by its recipe as JSON."""
    unusable: list[str] = []
    """The recipes that could not be built or run."""
    collapsed_channels: dict[str, list[int]] = {}
    """Those of the plain model's outputs."""
    seconds: float = 0


class Journal:
    def __init__(self, folder: Path) -> None:
        self._file = Location(str(folder / _FILE_NAME))
        content = self._file.read()
        self.entries = Entries.model_validate_json(content) if content else Entries()
        self._started = time.monotonic() - self.entries.seconds

    @property
    def seconds(self) -> float:
        """The time that the search has taken, over all of its attempts."""
        return time.monotonic() - self._started

    def save(self) -> None:
        self.entries.seconds = self.seconds
        self._file.write(self.entries.model_dump_json().encode())


class _Loss(NamedTuple):
    """A check's figure as a loss, which is 0 for the float model."""

    value: float
    budget: float
    margin: float

    @property
    def budget_used(self) -> float:
        needed = max(0, self.value + self.margin)
        return min(_MAX_BUDGET_USED, needed / self.budget) if self.budget else _MAX_BUDGET_USED * (needed > 0)


def checks_of_quality(gate: GateSpec, evaluation: Evaluation) -> list[Check]:
    return judge(Case(gate, evaluation), OF_QUALITY).checks


def judge_trial(recipe: Recipe, gate: GateSpec, evaluation: Evaluation) -> Trial:
    """Where the answers depend on the batch, the worse of the two recordings counts."""
    evaluation = as_served(Case(gate, evaluation), OF_QUALITY).evaluation or evaluation
    assert evaluation.candidate
    checks = checks_of_quality(gate, evaluation)
    used = [(loss.budget_used, check) for check in checks if (loss := _loss_of(check, evaluation, gate.confidence))]
    most_used, tightest = max(used, key=lambda pair: pair[0], default=(None, None))
    failed = [check for check in checks if check.status == "fail"]
    is_held_back = any(check.holds_back for check in checks)
    is_over_budget = most_used is not None and most_used > 1
    structure = evaluation.candidate.structure
    of_size = judge(Case(gate.model_copy(update={"fail_on": None}), evaluation), OF_SIZE).checks
    return Trial(
        recipe=recipe,
        size_bytes=evaluation.candidate.size_bytes,
        float_operators=len(structure.float_operators or ()),
        operators=structure.operators or 0,
        passes_gate=not is_held_back,
        is_inconclusive=is_held_back and not failed,
        is_good_enough=not (failed or is_over_budget),
        budget_used=most_used,
        outcome=_in_brief(tightest) if tightest and (is_over_budget or not failed) else (failed or checks)[0].detail,
        broken_limit=next((check.detail for check in of_size if check.holds_back), None),
    )


def _loss_of(check: Check, evaluation: Evaluation, confidence: float) -> _Loss | None:
    """Return None for a check that only passes or fails."""
    value, limit = check.value, check.limit
    if value is None or limit is None:
        return None
    if check.interval or check.status == "inconclusive":
        return _sampled_loss(value, limit, check.interval.upper - value if check.interval else math.inf)
    if check.name == "min_agreement":
        lowest = share_interval(value, evaluation.independent_count, confidence).lower
        return _sampled_loss(1 - value, 1 - limit, value - lowest)
    if check.name == "min_sqnr_db":
        value, limit = 10 ** (-value / 20), 10 ** (-limit / 20)
    elif check.name == "min_cosine":
        value, limit = 1 - value, 1 - limit
    elif check.name not in ("max_absolute_error", "max_mean_absolute_error"):
        return None
    return _Loss(value, limit, _MARGIN_OF_AN_ERROR * limit)


def _sampled_loss(value: float, budget: float, reach_of_interval: float) -> _Loss:
    """As many new samples vary as much again, so the two figures differ by √2 times the error of either."""
    return _Loss(value, budget, min(math.sqrt(2) * reach_of_interval, _MAX_MARGIN * budget))


def _in_brief(check: Check) -> str:
    subject = check.title.partition(", which")[0]
    return f"{subject} is {show(check.value, check.unit)}, and the limit is {show(check.limit, check.unit)}."


def by_falling_effect(weights: Mapping[str, int], effect_of: Callable[[Sequence[str]], float]) -> Iterator[str]:
    """Yield the layers, the most harmful for its cost first, and measure only as much as those taken so far need.

    A layer's cost in float is its share of the layers plus its share of the weights.
    A stretch of layers does at least the harm of its worst one. So halving the worst stretch until it is one layer
    finds that layer in few steps, and the other stretches keep their places for any fault that lies elsewhere.
    """
    layers, all_weights = list(weights), sum(weights.values()) or 1
    costs = [1 / len(layers) + weights[layer] / all_weights for layer in layers]
    stretches = [(0.0, 0, len(layers))] if layers else []
    while stretches:
        _, start, end = heapq.heappop(stretches)
        if end - start == 1:
            yield layers[start]
            continue
        middle = (start + end) // 2
        for first, last in ((start, middle), (middle, end)):
            heapq.heappush(stretches, (-effect_of(layers[first:last]) / min(costs[first:last]), first, last))


class SearchSpentError(Exception):
    """The search has used up its trials or its time. The message says which, and how to allow more."""


class TrialRunner:
    def __init__(self, quantizer: QuantizerWithPasses, tuning: TuningData, spec: RepairSpec, job: Job) -> None:
        self._quantizer, self._tuning, self._spec, self._job = quantizer, tuning, spec, job
        self._gate, self._journal = spec.gate(), Journal(job.checkpoints)
        self._entries = self._journal.entries
        self._models: dict[Recipe, ModelFile] = {}
        if self.trials:
            job.note(f"resuming after {len(self.trials)} trials and {self.probe_count} probes of an earlier attempt")

    @property
    def trials(self) -> list[Trial]:
        return self._entries.trials

    @property
    def probe_count(self) -> int:
        return len(self._entries.effects)

    def layers(self, recipe: Recipe) -> dict[str, int]:
        return self._quantizer.layers(recipe)

    def with_passes(self, recipe: Recipe, names: Sequence[Pass]) -> Recipe:
        """Add those of these passes that find something to work on."""
        self._stop_if_spent(is_trial=False)
        more = recipe.changed(passes=(*recipe.passes, *names))
        try:
            idle = self._quantizer.idle_passes(more)
        except InputError as error:
            self._job.note(f"{more} could not be tried: {error}")
            return recipe
        return more.changed(passes=[name for name in more.passes if name not in idle])

    def steps_to(self, recipe: Recipe) -> list[RepairStep]:
        """Measure what each of the recipe's choices wins, when they are made one after another."""
        recipes = dict.fromkeys(recipe.steps_from(self.trials[0].recipe))
        return [
            RepairStep(recipe=each, output_error=math.sqrt(self.effect(each, is_searching=False))) for each in recipes
        ]

    def model(self, recipe: Recipe) -> ModelFile:
        if recipe not in self._models:
            self._models[recipe] = self._quantizer.quantize(recipe, Path(tempfile.mkdtemp(dir=self._job.scratch)))
            # It is marked before it is measured, so that its size is the final one.
            self._models[recipe].mark_as_tuned_on(self._tuning.fingerprints, recipe)
        return self._models[recipe]

    def trial(self, recipe: Recipe) -> Trial | None:
        """Measure the recipe on all tuning data. None if it cannot be built or run, which for the first one raises."""
        earlier = next((trial for trial in self.trials if trial.recipe == recipe), None)
        if earlier or recipe.model_dump_json() in self._entries.unusable:
            return earlier
        if self.trials:
            self._stop_if_spent(is_trial=True)
        try:
            evaluation = self._tuning.evaluate(self.model(recipe), must_fit=bool(self.trials))
            assert evaluation.candidate
            for each in filter(None, (evaluation.candidate, evaluation.in_batches and evaluation.in_batches.candidate)):
                each.settings = {"keep_float": recipe.keep_float}
            refuse_if_nothing_is_quantized(evaluation.candidate.structure, recipe)
        except InputError as error:
            if not self.trials:
                raise
            self._pass_over(recipe, error)
            return None
        trial = judge_trial(recipe, self._gate, evaluation)
        if not self.trials:
            self._entries.collapsed_channels = {
                name: errors.collapsed_channels for name, errors in evaluation.outputs.items()
            }
        self.trials.append(trial)
        self._journal.save()
        self._job.tell(f"trial {len(self.trials)}: {recipe}; {show(trial.size_bytes, 'bytes')}. {trial.outcome}")
        return trial

    def effect(self, recipe: Recipe, is_searching: bool = True) -> float:
        """Measure on a few samples how far the recipe moves the outputs."""
        key = recipe.model_dump_json()
        if key not in self._entries.effects:
            if is_searching:
                self._stop_if_spent(is_trial=False)
            self._entries.effects[key] = self._probe(recipe)
            self._journal.save()
        return self._entries.effects[key]

    def refuse_what_no_recipe_can_mend(self) -> None:
        checks = checks_of_quality(self._gate, self._tuning.evaluate_float_model())
        if failed := [check for check in checks if check.status == "fail"]:
            raise InputError(
                f"dataset: even the float model fails on it, so no repair can pass. {first_sentence(failed[0].detail)}"
            )

    def _probe(self, recipe: Recipe) -> float:
        try:
            with tempfile.TemporaryDirectory(dir=self._job.scratch) as folder:
                options, is_dear = self._tuning.options, recipe in self._models or "correct_bias" in recipe.passes
                runtime = (
                    self.model(recipe).open(options)
                    if is_dear
                    else self._quantizer.preview(recipe, Path(folder), options)
                )
                outputs = self._tuning.probe(runtime)
        except InputError as error:
            if not (recipe.keep_float or recipe.int16_layers):  # Among many choices of layers, some may not convert.
                self._job.note(f"{recipe} could not be tried: {error}")
            return WORST_EFFECT
        return effect_on_outputs(self._float_outputs, outputs, self._entries.collapsed_channels)

    @cached_property
    def _float_outputs(self) -> list[Arrays]:
        return self._tuning.probe()

    def _pass_over(self, recipe: Recipe, error: InputError) -> None:
        self._job.note(f"{recipe} could not be tried: {error}")
        self._entries.unusable.append(recipe.model_dump_json())
        self._journal.save()

    def _stop_if_spent(self, is_trial: bool) -> None:
        max_trials, max_seconds = self._spec.max_trials, self._spec.max_seconds
        if is_trial and len(self.trials) >= max_trials:
            raise SearchSpentError(f"its trials ran out; allow more with {option('max_trials', 2 * max_trials)}")
        if self._journal.seconds > max_seconds:
            raise SearchSpentError(f"its time ran out; allow more with {option('max_seconds', 2 * max_seconds)}")
