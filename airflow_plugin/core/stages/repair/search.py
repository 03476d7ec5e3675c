"""Which recipes to try, in what order, and which one to keep. docs/methods.md describes the steps."""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from airflow_plugin.core.documents.model import PASSES_BY_MODE, Mode, Pass, Recipe
from airflow_plugin.core.documents.repair import Trial
from airflow_plugin.core.stages.repair.trials import TrialRunner, by_falling_effect

_FLOAT, _INT16 = "keep_float", "int16_layers"
"""The two fields of a recipe that give layers more bits."""
_CLIPPING_PERCENTILES = (90, 50)
_CLIPPING_MUST_LEAVE = 0.8
"""Clipping caps what a later, larger input can give, so it is used only if at most this much of the error is left."""
_CLIPPING_AT_BEST_LEAVES = 0.5
_PASS_MUST_LEAVE = 0.9
_PASSES_IN_TURN: tuple[tuple[Pass, ...], ...] = (
    ("split_outputs",),
    ("equalize",),
    ("smooth",),
    ("clip_ranges", "round_weights", "correct_bias"),
    ("round_weights", "correct_bias"),
    ("round_weights",),
)
"""Clipping shifts a layer's mean, so it is judged together with the biases that make up for that."""
_SMALL_EFFECT = 0.01
"""An error of a tenth of what the outputs vary by."""
_FEW_LAYERS = 6
"""Where the mode weights fits, no more than these are worth finding and leaving in float."""
_HOPELESS_BUDGET_USED = 1.25
"""A recipe gets no trial if it would use the budget this many times, even if the loss fell as fast as the effect."""
_MAX_EXTRAPOLATION = 4
"""A trial says little about recipes whose effect is more than this many times smaller."""
_SLOWER_MUST_SHRINK_TO = 0.75
"""16-bit activations and other modes are slower than a few float layers, so they must save this much in size."""
_FLOAT16_OVER_INT8_SIZE = 2


@dataclass(frozen=True)
class Choices:
    """What the model's format and the user's limits leave open."""

    modes: Sequence[str]
    passes: Sequence[str]
    has_outliers: bool
    float_layers: bool
    int16_layers: bool


class Search:
    """`best` is the trial to keep at any moment, so a search can be ended wherever it is."""

    def __init__(self, runner: TrialRunner, plain: Trial, choices: Choices) -> None:
        self._runner, self._plain, self._choices = runner, plain, choices
        # The runner may know more, from an earlier attempt. Using that would lead a resumed search another way.
        self._seen = {plain.recipe: plain}
        self.best: Trial | None = None

    def run(self, last_recipe: Recipe | None) -> None:
        if self._plain.fits:
            self.best = self._plain
        elif not (last_recipe and self._still_works(last_recipe)):
            self._search()
        if self.best and not self.best.passes_gate and self._runner.effect(self.best.recipe) > _SMALL_EFFECT:
            self._try_weights_alone()  # On so few samples, a model whose outputs have moved that far can fit by luck.

    def _search(self) -> None:
        plain = self._plain.recipe
        if plain.mode in ("dynamic", "weights"):  # They are chosen for activations that bear no fixed range.
            self._with_passes(plain)
            weights = None if self.best else self._try_weights_alone()
            if self.best or (weights and not weights.broken_limit):  # Any other recipe rounds those weights, and more.
                return
        if "int8" in self._choices.modes:
            base = self._try_what_costs_nothing()
            if self.best:
                return
            # Layers cannot help a model that could not be built, or whose only fault is its size.
            if base in self._seen and not self._seen[base].is_good_enough:
                weights = self._try_weights_alone()
                # Where the samples are too few to judge even that, any further search would only follow chance.
                if weights and weights.is_inconclusive and not weights.broken_limit:
                    return
                self._try_layers(base)
        self._try_other_modes()

    def _still_works(self, recipe: Recipe) -> bool:
        """Try an earlier night's recipe, and take back those of its layers that are no longer needed."""
        keeps_the_users_layers = set(self._plain.recipe.keep_float) <= set(recipe.keep_float)
        is_allowed = recipe.mode in self._choices.modes and (self._choices.int16_layers or not recipe.int16_layers)
        is_allowed = is_allowed and set(recipe.passes) <= set(self._choices.passes)
        if is_allowed and keeps_the_users_layers and self._try(recipe):
            self._take_back(self._take_back(recipe, _FLOAT), _INT16)
        return self.best is not None

    def _try_what_costs_nothing(self) -> Recipe:
        """Try other ranges and per-channel weights, and return the recipe that layers are then added to."""
        base = self._plain.recipe
        for remedy in ({"mode": "int8"}, {"without_outliers": self._choices.has_outliers}, {"per_channel": True}):
            base = base.changed(**remedy)
            if self._try(base):
                return base
        base = self._with_passes(base)
        if self.best or "clip_ranges" in base.passes or (base in self._seen and self._seen[base].is_good_enough):
            return base
        # A few samples cannot tell which of two close recipes is the better, so a near miss gets trials outright.
        is_near_miss = base in self._seen and (self._seen[base].budget_used or 0) < _HOPELESS_BUDGET_USED
        for percentile in _CLIPPING_PERCENTILES:
            if (self._try if is_near_miss else self._is_good_enough)(base.changed(range_percentile=percentile)):
                break
        return base

    def _with_passes(self, recipe: Recipe) -> Recipe:
        """Add the passes that help, and try the result. They cost next to no size, so none is held back."""
        offered = [name for name in PASSES_BY_MODE[recipe.mode] if name in self._choices.passes]
        for together in _PASSES_IN_TURN:
            added = [name for name in together if name in offered and (recipe.per_channel or name != "round_weights")]
            if added and (better := self._runner.with_passes(recipe, added)) != recipe:
                limit = _PASS_MUST_LEAVE * self._runner.effect(recipe)
                # The error of a whole output does not show what its small parts gain.
                recipe = better if "split_outputs" in added or self._runner.effect(better) < limit else recipe
        self._try(recipe)
        return recipe

    def _try_weights_alone(self) -> Trial | None:
        """Return the trial of the mode weights, if the format and the limits allow it."""
        if not (self._choices.float_layers and "weights" in self._choices.modes):
            return None
        recipe = Recipe(mode="weights", passes=("round_weights",) * ("round_weights" in self._choices.passes))
        self._try(recipe)
        return self._seen.get(recipe)

    def _try_layers(self, base: Recipe) -> None:
        layers = {name: weights for name, weights in self._runner.layers(base).items() if name not in base.keep_float}

        def effect_of(stretch: Sequence[str]) -> float:
            others = [layer for layer in layers if layer not in stretch]
            return self._glance(base.changed(keep_float=(*base.keep_float, *others)))

        ranked: list[str] = []
        ranking = by_falling_effect(layers, effect_of)

        def with_worst(count: int, field: str) -> Recipe:
            ranked.extend(itertools.islice(ranking, max(0, count - len(ranked))))
            recipe = base.changed(**{field: (*getattr(base, field), *ranked[:count])})
            if "clip_ranges" in base.passes or self._is_ruled_out(_CLIPPING_AT_BEST_LEAVES * self._glance(recipe)):
                return recipe
            return self._with_best_ranges(recipe)

        if self._choices.float_layers and not self._is_outdone(self._seen[base]):
            most = len(layers) - 1  # With every layer in float, nothing would be quantised.
            self._add_fewest_layers(_FLOAT, min(most, _FEW_LAYERS) if self.best else most, with_worst)
        if self._choices.int16_layers and self.best is None:
            self._add_fewest_layers(_INT16, len(layers), with_worst)
        elif self._choices.int16_layers and self.best and self._could_gain_by(self._plain.size_bytes):
            added = [layer for layer in self.best.recipe.keep_float if layer in layers]
            self._is_good_enough(self.best.recipe.changed(keep_float=base.keep_float, int16_layers=added))

    def _add_fewest_layers(self, field: str, most: int, with_worst: Callable[[int, str], Recipe]) -> None:
        """Add layers until the model is good enough, halve the last step, and take back what is not needed."""
        too_few, enough = 0, min(1, most)
        while enough > too_few and not self._is_good_enough(recipe := with_worst(enough, field)):
            if not self._is_worth_more_layers(recipe):
                return
            step = math.ceil(enough / (2 if recipe in self._seen else 6))  # A trial is dearer than a probe.
            too_few, enough = enough, min(enough + step, most)
        if enough > too_few:
            fewest = bisect.bisect_left(
                range(enough), True, lo=too_few + 1, key=lambda count: self._is_good_enough(with_worst(count, field))
            )
            self._take_back(with_worst(fewest, field), field)

    def _is_worth_more_layers(self, recipe: Recipe) -> bool:
        """More layers only make a file larger."""
        trial = self._seen.get(recipe)
        return trial is None or not (trial.broken_limit or self._is_outdone(trial))

    def _is_outdone(self, trial: Trial) -> bool:
        return self.best is not None and self.best.size_bytes <= _SLOWER_MUST_SHRINK_TO * trial.size_bytes

    def _take_back(self, recipe: Recipe, field: str) -> Recipe:
        """Quantise each added layer again, the least harmful first, wherever the model stays good enough."""
        for layer in reversed(getattr(recipe, field)):
            if layer not in self._plain.recipe.keep_float:
                fewer = recipe.changed(**{field: [other for other in getattr(recipe, field) if other != layer]})
                recipe = fewer if self._is_good_enough(fewer) else recipe
        return recipe

    def _try_other_modes(self) -> None:
        modes: list[Mode] = ["int16", "dynamic", "float16"] if self._choices.float_layers else ["int16"]
        if self._could_gain_by(self._plain.size_bytes):
            self._try_weights_alone()
        for mode in modes:
            size = self._plain.size_bytes * (_FLOAT16_OVER_INT8_SIZE if mode == "float16" else 1)
            if mode in self._choices.modes and self._could_gain_by(size):
                self._try(Recipe(mode=mode))

    def _with_best_ranges(self, recipe: Recipe) -> Recipe:
        """Clip the ranges more and more, for as long as the probes show that it helps."""
        for percentile in _CLIPPING_PERCENTILES:
            clipped = recipe.changed(range_percentile=percentile)
            if self._glance(clipped) >= _CLIPPING_MUST_LEAVE * self._glance(recipe):
                break
            recipe = clipped
        return recipe

    def _is_good_enough(self, recipe: Recipe) -> bool:
        """Run a trial, unless a probe and the trials that fell short show that this one would too."""
        is_hopeless = recipe not in self._seen and self._is_ruled_out(self._glance(recipe))
        return not is_hopeless and self._try(recipe)

    def _is_ruled_out(self, effect: float) -> bool:
        for trial in self._seen.values():
            must_fall_by = min(_MAX_EXTRAPOLATION, max(1, (trial.budget_used or 0) / _HOPELESS_BUDGET_USED))
            if not trial.is_good_enough and effect >= self._glance(trial.recipe) / must_fall_by:
                return True
        return False

    def _glance(self, recipe: Recipe) -> float:
        """Probe a recipe without the one pass that would have to run afresh for each choice of layers."""
        return self._runner.effect(recipe.changed(passes=[name for name in recipe.passes if name != "correct_bias"]))

    def _try(self, recipe: Recipe) -> bool:
        """Run a trial, keep it if it is the cheapest that fits, and tell whether its quality is good enough."""
        trial = self._runner.trial(recipe)
        if trial is None:
            return False
        self._seen[recipe] = trial
        if trial.fits and (self.best is None or _is_to_keep(trial, self.best)):
            self.best = trial
        return trial.is_good_enough

    def _could_gain_by(self, size_bytes: int) -> bool:
        return self.best is None or size_bytes <= _SLOWER_MUST_SHRINK_TO * self.best.size_bytes


def _is_to_keep(trial: Trial, other: Trial) -> bool:
    """Tell whether the trial is the better of two that fit: by its layers, by the gate, or by size and speed."""
    own, others = trial.recipe, other.recipe
    within = set(own.keep_float) <= set(others.keep_float) and set(own.int16_layers) <= set(others.int16_layers)
    if own.mode == others.mode and within:
        return True
    if trial.passes_gate != other.passes_gate:
        return trial.passes_gate
    if not trial.passes_gate and "weights" in (own.mode, others.mode):  # It changes the model least.
        return own.mode == "weights"
    if _is_quick(own) and not _is_quick(others):
        return other.size_bytes > _SLOWER_MUST_SHRINK_TO * trial.size_bytes
    return trial.size_bytes <= _SLOWER_MUST_SHRINK_TO * other.size_bytes


def _is_quick(recipe: Recipe) -> bool:
    return recipe.mode == "int8" and not recipe.int16_layers


def closest(trials: Sequence[Trial]) -> Trial:
    """Return the trial to hand over where none fits. The user's limits on size come before quality."""
    return min(
        trials,
        key=lambda trial: (
            trial.broken_limit is not None,
            not trial.is_good_enough,
            not (trial.is_inconclusive and trial.recipe.mode == "weights"),  # Any lower loss is luck.
            trial.size_bytes if trial.is_good_enough else trial.budget_used or 0,
        ),
    )
