"""What must hold for a small drop to mean anything. Whatever shows the comparison to be unsound fails it."""

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.wording import option, show
from airflow_plugin.core.documents.check import MISFIT_LABELS, OTHER_TEXT, Check
from airflow_plugin.core.documents.evaluation import Evaluation, Finding
from airflow_plugin.core.metrics.intervals import (
    describe_chance,
    drop_interval,
    has_interval,
    is_near_chance,
    share_interval,
)
from airflow_plugin.core.stages.gate.rules.budgets import (
    MIN_SAMPLES_FOR_A_MEAN,
    all_budgets,
    like_the_default,
    main_metric,
)
from airflow_plugin.core.stages.gate.rules.case import Case, Figure, Outcomes, check_limits, if_meant
from airflow_plugin.core.stages.gate.rules.outputs import ERROR_LIMITS, describe_agreement_interval
from airflow_plugin.core.stages.gate.spec import DEFAULT_MAX_ACCURACY_DROP
from airflow_plugin.core.tasks.table import task_of

_GIVE_EACH_SIDE = "Give the float model as the reference, and the quantised one as the candidate."
_HIGHEST_AGREEMENT_TO_SHOW = 0.99
"""No number of samples shows an agreement of 100%, so a stricter limit is held to this one."""
_REPEATED_BELOW_DISTINCT_SHARE = 0.5


def _unsound(code: str, title: str, problem: str) -> Check:
    return Check.of_condition(code, title, problem, if_meant("ignore", code))


def same_samples(case: Case) -> Outcomes:
    evaluation = case.evaluation
    if evaluation and evaluation.different_samples:
        problem = f"The two models were recorded on different data: {evaluation.different_samples:,} samples differ."
        yield _unsound("different_data", "Both models were recorded on the same samples", problem)
    elif evaluation:
        yield from (finding for finding in evaluation.findings if finding.code == "different_data")


def two_models(case: Case) -> Outcomes:
    if (evaluation := case.evaluation) is None:
        return
    reference, candidate, title = evaluation.reference, evaluation.candidate, "The two sides are different models"
    if reference and candidate:
        if reference.digest == candidate.digest:
            yield _unsound("same_recording", title, f"Both sides were recorded from one model file. {_GIVE_EACH_SIDE}")
    elif evaluation.identical_outputs:
        evidence = "Every output is the same on both sides, to the last bit."
        # Class numbers can survive quantisation, and a device should give just what its model gave here.
        if evaluation.are_whole_numbers or evaluation.only_reference_is_quantized:
            yield Finding(
                code="same_recording",
                title="The candidate may be compared with itself",
                evidence=evidence,
                next_step=_GIVE_EACH_SIDE,
            )
        else:
            yield _unsound("same_recording", title, f"{evidence} {_GIVE_EACH_SIDE}")


def right_sides(case: Case) -> Outcomes:
    if (evaluation := case.evaluation) is None:
        return
    reference, candidate, title = evaluation.reference, evaluation.candidate, "The reference is the float model"
    gain = _gain_beyond_the_budget(case, evaluation)
    doubt = gain or (
        evaluation.only_reference_is_quantized and "The reference is quantised, and the candidate may not be."
    )
    if reference and candidate and reference.structure.quantized and reference.structure.mode != "float16":
        if reference.digest != candidate.digest:
            yield _unsound(
                "swapped_models",
                title,
                f"The reference is quantised itself, so what that lost cannot show. {_GIVE_EACH_SIDE}",
            )
    elif gain and not (reference and candidate and candidate.structure.quantized):
        yield _unsound("swapped_models", title, f"{gain} The two seem to be swapped.")
    elif doubt:
        yield Finding(
            code="swapped_models",
            title="The reference may not be the candidate's float model",
            evidence=doubt,
            next_step=_GIVE_EACH_SIDE,
        )


def _gain_beyond_the_budget(case: Case, evaluation: Evaluation) -> str | None:
    metric = evaluation.main_metric
    if metric and metric.drops and has_interval(metric.drops):
        gain = -drop_interval(metric.drops, case.limits.confidence).upper
        if gain > like_the_default("", metric, DEFAULT_MAX_ACCURACY_DROP, evaluation).allowed:
            amount = show(gain, metric.drop_unit)
            return f"The candidate's {metric.title} is better than the reference's, by at least {amount}."
    return None


def same_text(case: Case) -> Outcomes:
    if case.evaluation and case.evaluation.language:
        title = "The candidate has the reference's tokenizer, start and end tokens, and chat template"
        found = [finding for finding in case.evaluation.findings if finding.code in OTHER_TEXT]
        yield from (_unsound(finding.code, title, f"{finding.title}. {finding.evidence}") for finding in found)
        if not (found or case.evaluation.language.borrows_tokenizer):
            yield Check.of_condition("different_tokenizer", title, None)


def real_samples(case: Case) -> Outcomes:
    if case.evaluation and case.evaluation.synthetic:
        problem = "The models were compared on synthetic data, which says nothing of how they do on real samples."
        yield _unsound("synthetic_data", "The samples are real", problem)


def unseen_samples(case: Case) -> Outcomes:
    if case.evaluation and case.evaluation.only_calibration_samples:
        problem = f"The candidate was calibrated on all {case.evaluation.total:,} samples, which flatters it."
        yield _unsound("calibration_overlap", "Some samples were not calibrated on", problem)


def labels_fit(case: Case) -> Outcomes:
    for finding in case.evaluation.findings if case.evaluation else ():
        if finding.code in MISFIT_LABELS - {"labels_out_of_range"}:
            yield _unsound(finding.code, "The labels are the model's", f"{finding.title}. {finding.evidence}")
    if case.evaluation and case.evaluation.accuracy and (count := case.evaluation.accuracy.labels_out_of_range):
        yield Check.of_limit("labels_in_range", "The number of labels beyond the model's classes", count, 0, "count")


def reference_quality(case: Case) -> Outcomes:
    limits, main = case.limits, main_metric(case.evaluation)
    if limits.min_reference_accuracy is not None and not main.higher_is_better:
        raise InputError(f"min_reference_accuracy cannot apply to the {main.title}, which is an error; leave it out")
    figure = Figure("min_reference_accuracy", f"The reference's {main.title}", main.reference, main.unit)
    yield from check_limits(limits, [figure])
    with_chance = (
        [found for found in case.evaluation.measurements if found.chance is not None] if case.evaluation else []
    )
    if with_chance and limits.min_reference_accuracy is None:
        problem = next(
            (f"{describe_chance(found)} No drop could show." for found in with_chance if is_near_chance(found)), None
        )
        way_on = f"If the model is truly that weak, add {option('ignore', 'reference_near_chance')}."
        yield Check.of_condition(
            "reference_near_chance", "The reference is clearly better than chance", problem, way_on
        )


def unlabelled_samples(case: Case) -> Outcomes:
    if (unlabelled := case.evaluation.unlabelled_data if case.evaluation else None) is None:
        return
    if unlabelled.has_one_answer:
        problem = "The reference gives every sample the same answer, so no drop could show. Check the preprocessing."
        yield _unsound("reference_near_chance", "The reference tells the samples apart", problem)
    if unlabelled.are_unlike:
        yield Finding(
            code="different_sources",
            title="The unlabelled samples are not pooled with the labelled ones",
            evidence=f"{(unlabelled.why_unused or '').capitalize()}.",
            next_step="Check that both are prepared alike. To judge on the unlabelled ones alone, leave dataset out.",
        )


def something_is_judged(case: Case) -> Outcomes:
    limits, evaluation = case.limits, case.evaluation
    if evaluation is None:
        yield Finding(
            code="speed_only",
            title="The model's answers were not judged",
            evidence="The gate was given no evaluation, so a model with random weights would pass too.",
            next_step=f"Give it {option('evaluation', 'EVALUATION')}, where EVALUATION is the result of evaluate.",
        )
        return
    if evaluation.labelled and not evaluation.metrics and limits.max_metric_drop is None:
        problem = (
            f"The data has labels, but no metric judged the model by them: name its kind with {option('task', 'TASK')}."
        )
        yield _unsound("labels_unused", "A metric judges the model by the labels", problem)
    others = ("max_metric_drop", "min_agreement", *(argument for argument, *_ in ERROR_LIMITS))
    if not all_budgets(limits, evaluation) and all(getattr(limits, argument) is None for argument in others):
        why = "No metric has a budget" if evaluation.labelled else "The data has no labels"
        problem = f"{why}, and no limit is set on the errors; set min_agreement or min_sqnr_db, for example."
        if evaluation.unlabelled_data and evaluation.unlabelled_data.why_unused:
            problem += f" Disagreements do not count, since {evaluation.unlabelled_data.why_unused}."
        yield Check.of_condition("quality_limit", "A limit on quality is set", problem)


def enough_samples(case: Case) -> Outcomes:
    """Warn where a limit that is held to a figure, and not to its interval, was met on too little evidence."""
    if (evaluation := case.evaluation) is None:
        return
    count, agreement, floor = evaluation.independent_count, evaluation.agreement, case.limits.min_agreement
    if agreement is not None and floor is not None and agreement >= floor:
        if share_interval(agreement, count, case.limits.confidence).lower < min(floor, _HIGHEST_AGREEMENT_TO_SHOW):
            yield Finding(
                code="few_samples",
                title=f"The samples are too few to show an agreement of {100 * floor:g}%",
                evidence=describe_agreement_interval(agreement, count, case.limits.confidence),
                next_step="Evaluate on more samples.",
            )
    elif count < MIN_SAMPLES_FOR_A_MEAN:
        yield Finding(
            code="few_samples",
            title=f"The verdict rests on only {count:,} of the inputs that the model may meet",
            evidence="Damage to one input in ten could easily be missed.",
            next_step="Evaluate on more samples.",
        )
    distinct = evaluation.distinct_outputs
    if distinct is not None and distinct < _REPEATED_BELOW_DISTINCT_SHARE * evaluation.count:
        yield Finding(
            code="repeated_outputs",
            title="Many samples may be copies of others",
            evidence=f"The {evaluation.count:,} samples have only {distinct:,} distinct outputs, "
            "so the figures may be less certain than they look.",
            next_step=f"Evaluate with {option('dataset', 'DATASET')}, where DATASET is what both models ran on.",
        )


def doubts_of_the_task(case: Case) -> Outcomes:
    if case.evaluation:
        yield from task_of(case.evaluation).warnings(case.evaluation)
