"""Storing the model that a search chose, and saying why it was chosen."""

from airflow_plugin.core.documents.model import ModelFacts, RecipeFile
from airflow_plugin.core.documents.repair import Trial
from airflow_plugin.core.job import Job


def store_with_recipe(facts: ModelFacts, chosen: Trial, plain: Trial, fingerprints: str, job: Job) -> None:
    facts.recipe = None if chosen is plain else chosen.recipe
    facts.tuning_fingerprints = fingerprints
    facts.write_into(job.output)
    RecipeFile(recipe=chosen.recipe, tuning_fingerprints=facts.tuning_fingerprints).write_into(job.output)


def reason_for(found: Trial | None, chosen: Trial, plain: Trial, job: Job) -> str:
    if found is None:
        why_not = chosen.broken_limit or chosen.outcome
        margin = "" if chosen.broken_limit or (chosen.budget_used or 0) <= 1 else " A margin must be left too."
        return f"Nothing that was tried fits. The closest is {chosen.recipe}. {why_not}{margin}"
    if not chosen.passes_gate:
        job.note("the tuning samples are too few to show that the model is within its budget; more would be safer")
    verdict = "The model needs no repair" if chosen is plain else f"The model is repaired as {chosen.recipe}"
    return f"{verdict}. {chosen.outcome}"
