"""Building and measuring the models that the search asks for: each only once, and within its trials and its time."""

import tempfile
from functools import cached_property
from pathlib import Path

from airflow_plugin.core.data.blocks import Arrays
from airflow_plugin.core.documents.recipe import Recipe
from airflow_plugin.core.documents.repair import Trial
from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.formats.model_format import ModelFile, Quantizer
from airflow_plugin.core.quantizing.float_model import refuse_if_nothing_is_quantized
from airflow_plugin.core.repair.effects import WORST_EFFECT, effect_on_outputs
from airflow_plugin.core.repair.journal import Journal
from airflow_plugin.core.repair.margins import checks_of_quality, judge_trial
from airflow_plugin.core.repair.tuning import TuningData
from airflow_plugin.core.specs.repairing import RepairSpec
from airflow_plugin.core.wording.errors import InputError
from airflow_plugin.core.wording.numbers import show
from airflow_plugin.core.wording.options import option


class SearchSpentError(Exception):
    """The search has used up its trials or its time. The message says which, and how to allow more."""


class Bench:
    def __init__(self, quantizer: Quantizer, tuning: TuningData, spec: RepairSpec, job: Job) -> None:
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

    def layers(self) -> dict[str, int]:
        return self._quantizer.layers()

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
            evaluation = self._tuning.evaluate(self.model(recipe))
            assert evaluation.candidate
            evaluation.candidate.settings = {"keep_float": recipe.keep_float}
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

    def effect(self, recipe: Recipe) -> float:
        """Measure on a few samples how far the recipe moves the outputs."""
        key = recipe.model_dump_json()
        if key not in self._entries.effects:
            self._stop_if_spent(is_trial=False)
            self._entries.effects[key] = self._probe(recipe)
            self._journal.save()
        return self._entries.effects[key]

    def refuse_what_no_recipe_can_mend(self) -> None:
        checks = checks_of_quality(self._gate, self._tuning.evaluate_float_model())
        if failed := [check for check in checks if check.status == "fail"]:
            raise InputError(f"dataset: even the float model fails on it, so no repair can pass. {failed[0].detail}")

    def _probe(self, recipe: Recipe) -> float:
        try:
            with tempfile.TemporaryDirectory(dir=self._job.scratch) as folder:
                outputs = self._tuning.probe(self._quantizer.preview(recipe, Path(folder), self._tuning.options))
        except InputError:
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
