"""Put several verdicts side by side, and name the smallest model that passes."""

from collections import Counter
from collections.abc import Iterator

from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.base.values import Json
from airflow_plugin.core.documents.comparison import ComparedModel, Comparison, ComparisonSummary
from airflow_plugin.core.documents.evaluation import Finding
from airflow_plugin.core.documents.model import Calibration, ModelFacts, Recipe
from airflow_plugin.core.documents.verdict import REPORT_FILE, Verdict
from airflow_plugin.core.job import Job
from airflow_plugin.core.stages.compare.spec import CompareSpec
from airflow_plugin.core.stages.gate.page import comparison_page
from airflow_plugin.core.stages.gate.spec import GateSpec
from airflow_plugin.core.store.inputs import LocalInput


def run(spec: CompareSpec, job: Job) -> ComparisonSummary:
    verdicts = [(item, item.read_document(Verdict)) for item in job.inputs.values()]
    models = sorted((_describe(item, verdict) for item, verdict in verdicts), key=_size_then_quality)
    if len({verdict.provenance.data for _, verdict in verdicts}) > 1:
        raise InputError("the verdicts rest on different evaluation data, so they cannot be compared")
    if len({verdict.evaluation.task for _, verdict in verdicts if verdict.evaluation}) > 1:
        raise InputError("the verdicts are of different tasks, so they cannot be compared")
    if len({verdict.provenance.reference for _, verdict in verdicts}) > 1:
        raise InputError(
            "the verdicts are about different float models, so a small drop does not show the better model"
        )
    _make_names_distinct(models)
    warnings = list(_different_limits([verdict for _, verdict in verdicts]))
    comparison = Comparison(smallest_passing=None, warnings=warnings, models=models)
    if winner := comparison.winner:
        comparison.smallest_passing = winner.name
        comparison.warnings += winner.warnings
    comparison.write_into(job.output)
    (job.output / REPORT_FILE).write_text(comparison_page(comparison), encoding="utf-8")
    return ComparisonSummary(**dict(comparison))


def _different_limits(verdicts: list[Verdict]) -> Iterator[Finding]:
    limits = [_limits_of(verdict) for verdict in verdicts]
    names = sorted({name for own in limits for name in own})
    if different := [name for name in names if any(own.get(name) != limits[0].get(name) for own in limits)]:
        yield Finding(
            code="different_budgets",
            title="The models were judged against different budgets",
            evidence=f"Their verdicts differ in {quoted(different)}, "
            "so one that passes may be worse than one that fails.",
            next_step="Gate every model with the same limits, and compare again.",
        )


def _limits_of(verdict: Verdict) -> Json:
    """Return the gate's arguments that the verdict was given, with the budget as it came out."""
    given = {name: value for name, value in verdict.provenance.settings.items() if name in GateSpec.model_fields}
    return given | {"max_accuracy_drop": verdict.figures.budget}


def _describe(item: LocalInput, verdict: Verdict) -> ComparedModel:
    evaluation = verdict.evaluation
    if evaluation is None or evaluation.candidate is None:
        raise InputError(f"{item.argument}: this verdict has no evaluation of a model, so it has no size to compare")
    return ComparedModel(
        name=_name_by_settings(evaluation.candidate, evaluation.calibration),
        uri=item.origin.uri,
        model_digest=evaluation.candidate.digest,
        model_file=verdict.origins.stored_candidate,
        verdict=verdict.verdict,
        accepted=verdict.accepted,
        reason=verdict.reason,
        warnings=verdict.warnings,
        synthetic=bool(verdict.synthetic),
        figures=verdict.figures,
    )


def _name_by_settings(model: ModelFacts, calibration: Calibration | None) -> str:
    """Return a name such as "int8, 200 samples, with logits in float"."""
    settings = model.settings
    if "mode" not in settings:
        return "as given"
    recipe = model.recipe or Recipe(**{name: settings[name] for name in settings.keys() & Recipe.model_fields.keys()})
    mode, *details = recipe.phrases()
    interface = [] if settings.get("interface", "float32") == "float32" else [f"{settings['interface']} interface"]
    return ", ".join([mode, *([f"{calibration.count:,} samples"] if calibration else []), *details, *interface])


def _make_names_distinct(models: list[ComparedModel]) -> None:
    """Tell those with the same settings apart by their files, and several verdicts of one file by their places."""
    digests, rows = [model.model_digest[:8] for model in models], [f"row {row + 1}" for row in range(len(models))]
    for distinctions in (digests, rows):
        uses = Counter(model.name for model in models)
        for model, distinction in zip(models, distinctions, strict=True):
            if uses[model.name] > 1:
                model.name += f" ({distinction})"


def _size_then_quality(model: ComparedModel) -> tuple[float, float, float]:
    figures = model.figures
    return figures.size_bytes or 0, figures.drop or 0, -(figures.sqnr_db or 0)
