"""Publish a model as its pipeline's next version, once it is certain that this very model passed."""

from airflow_plugin.core.documents.model import ModelFacts
from airflow_plugin.core.documents.promotion import PromoteSummary, Promotion
from airflow_plugin.core.documents.verdict import Verdict
from airflow_plugin.core.execution.invocation import Invocation, Result
from airflow_plugin.core.history.promotions import Ledger
from airflow_plugin.core.specs.keeping import PromoteSpec
from airflow_plugin.core.wording.errors import InputError


def perform(spec: PromoteSpec, invocation: Invocation) -> Result:
    store = invocation.store
    verdict_artifact = store.open_in_this_store(spec.verdict, argument="verdict", kind="verdict")
    model_artifact = store.open_in_this_store(spec.model, argument="model", kind="model")
    # A local copy is verified against its manifest, so a verdict that was edited by hand promotes nothing.
    with store.local_copy(verdict_artifact) as verdict_folder, store.local_copy(model_artifact) as model_folder:
        verdict, model_facts = Verdict.read_from(verdict_folder), ModelFacts.read_from(model_folder)
    if not verdict.accepted:
        raise InputError(
            f"only a model that passed can be promoted, and the verdict is {verdict.verdict}: {verdict.reason}"
        )
    judged_digest = verdict.provenance.candidate
    if judged_digest != model_facts.digest:
        raise InputError(f"the verdict is not about the model {model_artifact.uri}; evaluate and gate that very model")
    pipeline = spec.pipeline or verdict.pipeline
    if not pipeline:
        raise InputError("pipeline is required, since the verdict has none")

    ledger = Ledger(store, pipeline)
    requested = Promotion(
        version=0,  # The ledger gives it its number.
        date=verdict.date,
        model_digest=model_facts.digest,
        model=str(model_artifact.path_in_store),
        verdict=str(verdict_artifact.path_in_store),
        run_id=invocation.airflow_run.run_id,
    )
    current, why_not_published = ledger.promote(requested)
    summary = PromoteSummary(
        pipeline=pipeline,
        published=why_not_published is None,
        reason=why_not_published,
        version=current.version,
        location=ledger.version_folder(current).uri,
        model_digest=current.model_digest,
        date=current.date,
    )
    return Result(summary.to_json())
