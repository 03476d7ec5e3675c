"""Prepare a dataset for a stored model by that model's inputs alone, so that new weights do not prepare it again."""

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.wording import option
from airflow_plugin.core.documents.dataset import TOKENIZER_FILE
from airflow_plugin.core.documents.model import LANGUAGE_MODEL, ModelFacts
from airflow_plugin.core.execution.invocation import Invocation, Result
from airflow_plugin.core.execution.runner import run_stage
from airflow_plugin.core.stages.dataset.spec import DatasetSpec, FittedDatasetSpec
from airflow_plugin.core.store.inputs import stored_model
from airflow_plugin.core.store.listing import EXTRA_ASSETS

_TOKENIZER = f"1/{EXTRA_ASSETS}/{TOKENIZER_FILE}"


class TextIsNotPreparedError(InputError):
    """The model is a language model, which reads its text as it is."""


def perform(spec: DatasetSpec, invocation: Invocation) -> Result:
    if spec.source and spec.model and (model := stored_model(spec.model, invocation.store)):
        facts = model.read_document(ModelFacts)
        if facts.is_a_language_model:
            raise TextIsNotPreparedError(
                f"this is a language model, whose text is not prepared; add {option('task', LANGUAGE_MODEL)}"
            )
        fitted: dict[str, object] = {"model": None, "model_inputs": facts.inputs, "model_card": facts.card}
        if facts.card and _TOKENIZER in model.manifest.files:
            fitted["tokenizer"] = spec.tokenizer or (model.location / _TOKENIZER).uri
        spec = FittedDatasetSpec.build(spec.to_json() | fitted)
    return run_stage(spec, invocation)
