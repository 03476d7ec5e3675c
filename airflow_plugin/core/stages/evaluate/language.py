"""`evaluate` for language models, which it runs itself."""

from airflow_plugin.core.backends.table import find_model
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.data.text.documents import read_documents
from airflow_plugin.core.documents.evaluation import Evaluation
from airflow_plugin.core.job import Job
from airflow_plugin.core.language.evaluating import Reading, Side, evaluate_language_models
from airflow_plugin.core.language.packaging import facts_of
from airflow_plugin.core.language.quantizing import describe_calibration_text
from airflow_plugin.core.stages.evaluate.spec import EvaluateSpec

_NOT_FOR_THEM = ("metric", "scores_output", "output_map", "unlabelled", "to_label", "labelled", "on_host")


def evaluate_models_on_text(spec: EvaluateSpec, job: Job) -> Evaluation:
    if given := [name for name in _NOT_FOR_THEM if getattr(spec, name)]:
        raise InputError(f"{given[0]} does not apply to a language model; leave it out")
    if (dataset := job.inputs.get("dataset")) is None or dataset.manifest:
        raise InputError("dataset must be the texts or chats themselves, since each model brings its own tokenizer")
    reference, candidate = (
        Side(find_model(item), facts_of(item, job)) for item in map(job.inputs.__getitem__, ("reference", "candidate"))
    )
    calibration = (
        describe_calibration_text(job.inputs["calibration"], job) if spec.calibration else candidate.facts.calibration
    )
    reading = Reading(
        read_documents(dataset.path, job.note),
        dataset.origin.digest,
        spec,
        spec.max_tokens,
        calibration,
        counts_copies="identical_samples" in (spec.ignore or ()),
        counts_calibration="calibration_overlap" in (spec.ignore or ()),
    )
    return evaluate_language_models(reference, candidate, reading, job)
