"""The order of the search, on a stand-in for a network whose layers' harms simply add up."""

import math

import pytest

from airflow_plugin.core.documents.model import Recipe
from airflow_plugin.core.documents.repair import Trial
from airflow_plugin.core.stages.repair.search import Choices, Search, closest

ALL_MODES = ("int8", "int16", "dynamic", "float16")


class StandInTrials:
    """Each of 50 layers uses 1% of the budget, unless `harms` says otherwise. 16 bits leave a thousandth of that."""

    def __init__(self, harms, weights=(), other_modes=9.0, outlier=0.0, max_size=10**9, passes=()):
        """`passes` gives the share of the layers' harm that each leaves."""
        self.passes = dict(passes)
        self.harms = {f"layer{number}": 0.01 for number in range(50)} | harms
        self.weights = dict.fromkeys(self.harms, 100) | dict(weights)
        self.other_modes, self.outlier, self.max_size = other_modes, outlier, max_size
        self.tried, self.probed = {}, set()
        self.modes, self.samples_are_few = ALL_MODES, False

    def layers(self, recipe):
        return self.weights

    def with_passes(self, recipe, names):
        return recipe.changed(passes=[*recipe.passes, *names])

    def harm(self, recipe):
        if recipe.mode != "int8":
            return self.other_modes
        left = dict.fromkeys(recipe.keep_float, 0) | dict.fromkeys(recipe.int16_layers, 0.001)
        of_layers = sum(harm * left.get(name, 1) for name, harm in self.harms.items())
        of_layers *= math.prod(self.passes[name] for name in recipe.passes)
        return of_layers + self.outlier * (not recipe.without_outliers) + 5 * (not recipe.per_channel)

    def effect(self, recipe):
        self.probed.add(recipe)
        return self.harm(recipe)

    def trial(self, recipe):
        size = sum(self.weights.values()) * (2 if recipe.mode == "float16" else 1)
        size += 3 * sum(self.weights[name] for name in recipe.keep_float)
        harm = self.harm(recipe)
        figures = {"size_bytes": size, "float_operators": len(recipe.keep_float), "operators": 50, "budget_used": harm}
        is_inconclusive = self.samples_are_few and harm < 3
        verdict = {"passes_gate": harm <= 1 and not is_inconclusive, "is_inconclusive": is_inconclusive}
        verdict |= {"is_good_enough": harm <= 1, "outcome": ""}
        limit = "too large" if size > self.max_size else None
        return self.tried.setdefault(recipe, Trial(recipe=recipe, broken_limit=limit, **figures, **verdict))

    def search(self, start=None, last_recipe=None, float_layers=True, int16_layers=True):
        choices = Choices(self.modes, tuple(self.passes), bool(self.outlier), float_layers, int16_layers)
        search = Search(self, self.trial(start or Recipe()), choices)
        search.run(last_recipe)
        return search.best.recipe if search.best else None


@pytest.mark.parametrize("faults", [[0], [49], [3, 46], [3, 4, 45, 46], [0, 12, 25, 37, 49]])
def test_every_fault_is_found_and_nothing_else_is_kept(faults):
    runner = StandInTrials({f"layer{number}": 5 + number for number in faults})
    assert set(runner.search().keep_float) == {f"layer{number}" for number in faults}
    assert len(runner.tried) <= 8
    assert len(runner.probed) <= 18 * len(faults)


def test_a_loss_that_is_spread_out_takes_the_worst_layers_in_under_twenty_trials():
    runner = StandInTrials({f"layer{number}": number / 600 for number in range(50)})
    # All add up to 1,225/600, and the 15 worst to 630/600, which is the first sum that leaves at most 1.
    assert set(runner.search(int16_layers=False).keep_float) == {f"layer{number}" for number in range(35, 50)}
    assert len(runner.tried) <= 20


def test_a_layer_that_ranks_high_and_is_not_needed_is_taken_back():
    """The small layer is the more harmful for its cost, but the large one must go to float anyway."""
    runner = StandInTrials({"layer7": 0.4, "layer30": 0.9}, weights={"layer30": 1000})
    assert runner.search(int16_layers=False).keep_float == ("layer30",)


def test_what_costs_nothing_comes_before_any_layer():
    runner = StandInTrials({}, outlier=8)
    assert runner.search(Recipe(per_channel=False)) == Recipe(without_outliers=True)
    assert (len(runner.tried), runner.probed) == (3, set())


def test_only_the_passes_that_help_are_kept_and_they_come_before_any_layer():
    passes = {"equalize": 0.1, "smooth": 1.2, "correct_bias": 1}
    assert StandInTrials({"layer9": 5}, passes=passes).search() == Recipe(passes=["equalize"])
    assert StandInTrials({"layer9": 50}, passes=passes).search() == Recipe(passes=["equalize"], keep_float=["layer9"])


def test_the_users_own_float_layers_stay():
    assert StandInTrials({"layer9": 5}).search(Recipe(keep_float=["layer1"])).keep_float == ("layer1", "layer9")


def test_16_bits_stand_in_where_float_is_forbidden_too_large_or_much_larger():
    fault, in_16_bits = {"layer9": 5}, Recipe(int16_layers=["layer9"])
    assert StandInTrials(fault).search(float_layers=False) == in_16_bits
    assert StandInTrials(fault, max_size=5100).search() == in_16_bits
    assert StandInTrials(fault, weights={"layer9": 5000}).search() == in_16_bits


def test_another_mode_is_taken_only_if_nothing_else_fits_or_it_is_much_smaller():
    fault, large = {"layer9": 5}, {"layer9": 5000}
    assert StandInTrials(fault, other_modes=0).search().mode == "int8"
    assert StandInTrials(fault, large, other_modes=0).search(int16_layers=False).mode == "int16"


def test_where_nothing_fits_the_closest_keeps_to_the_limits():
    runner = StandInTrials({"layer9": 5000}, max_size=5100)
    assert runner.search() is None
    assert any(trial.is_good_enough for trial in runner.tried.values())
    assert closest(list(runner.tried.values())).size_bytes <= 5100


def test_the_last_recipe_spares_the_search_and_loses_the_layers_that_have_healed():
    last = Recipe(keep_float=["layer3", "layer46"])
    unchanged = StandInTrials({"layer3": 5, "layer46": 5})
    assert (unchanged.search(last_recipe=last), list(unchanged.tried)[1]) == (last, last)
    assert len(unchanged.probed) <= 3
    assert StandInTrials({"layer3": 5}).search(last_recipe=last).keep_float == ("layer3",)
    assert StandInTrials({"layer20": 5}).search(last_recipe=last).keep_float == ("layer20",)


def with_the_mode_weights(harms, samples_are_few=False, **options):
    runner = StandInTrials(harms, **{"other_modes": 0} | options)
    runner.modes, runner.samples_are_few = (*ALL_MODES, "weights"), samples_are_few
    return runner


def test_a_few_float_layers_are_preferred_to_the_mode_weights_and_many_are_not_searched_for():
    assert with_the_mode_weights({"layer9": 5}).search() == Recipe(keep_float=["layer9"])
    runner = with_the_mode_weights({f"layer{number}": 0.5 for number in range(50)})
    assert runner.search() == Recipe(mode="weights")
    assert max(len(recipe.keep_float) for recipe in runner.tried) <= 6


def test_on_too_few_samples_the_model_that_changes_least_is_kept_and_no_layers_are_chosen_by_chance():
    assert with_the_mode_weights({}, samples_are_few=True).search() == Recipe(mode="weights")
    assert with_the_mode_weights({}, samples_are_few=True).search(float_layers=False) == Recipe()
    barely_moved = with_the_mode_weights({f"layer{number}": 0 for number in range(50)}, samples_are_few=True)
    assert barely_moved.search() == Recipe()
    unlucky = with_the_mode_weights({"layer9": 5}, samples_are_few=True, other_modes=1.5)
    assert unlucky.search() is None
    assert not any(recipe.keep_float for recipe in unlucky.tried)


def test_layers_are_not_added_beyond_the_limit_on_size():
    runner = StandInTrials({f"layer{number}": 0.03 for number in range(50)}, max_size=5400)
    runner.search(int16_layers=False)
    assert sum(trial.broken_limit is not None for trial in runner.tried.values() if trial.recipe.keep_float) == 1
