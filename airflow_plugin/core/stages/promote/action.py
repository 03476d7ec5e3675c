"""Publish a model as its pipeline's next version, once it is certain that this very model passed."""

from airflow_plugin.core.base.errors import InputError, first_sentence
from airflow_plugin.core.documents.base import Summary
from airflow_plugin.core.documents.history import Promotion
from airflow_plugin.core.documents.model import ModelFacts
from airflow_plugin.core.documents.verdict import Verdict
from airflow_plugin.core.execution.invocation import Invocation, Result
from airflow_plugin.core.history.dag_results import DagResults
from airflow_plugin.core.history.nights import refuse_future_date
from airflow_plugin.core.history.promotions import Ledger
from airflow_plugin.core.stages.gate.rules.promoted import by_stored_results
from airflow_plugin.core.stages.gate.spec import GateSpec
from airflow_plugin.core.stages.promote.spec import PromoteSpec


class PromoteSummary(Summary):
    pipeline: str
    published: bool
    reason: str | None
    """Why nothing was published. The other fields then describe the version that stays, if there is one."""
    version: int | None = None
    location: str | None = None
    model_digest: str | None = None
    date: str | None = None
    target: str | None = None
    """Where that version was last judged, if not on the worker's own runtime."""


def perform(spec: PromoteSpec, invocation: Invocation) -> Result:
    store = invocation.store
    verdict_artifact = store.open_in_this_store(spec.verdict, argument="verdict", kind="verdict")
    model_artifact = store.open_in_this_store(spec.model, argument="model", kind="model")
    # A local copy is verified against its manifest, so a verdict that was edited by hand promotes nothing.
    with store.local_copy(verdict_artifact) as verdict_folder, store.local_copy(model_artifact) as model_folder:
        verdict, model_facts = Verdict.read_from(verdict_folder), ModelFacts.read_from(model_folder)
    _check_verdict(verdict, model_facts, model_artifact.uri)
    pipeline = spec.pipeline or verdict.pipeline
    if not pipeline:
        raise InputError("pipeline is required, since the verdict has none")

    ledger = Ledger(store, pipeline, invocation)
    if dag_id := invocation.airflow_run.dag_id:  # It may be another than the gate's.
        DagResults(store, dag_id).add_pipeline(pipeline)
    if verdict.not_promotable and not spec.allow_looser_gate:
        return _result(pipeline, ledger, ledger.latest(), verdict.not_promotable)
    requested = Promotion(
        version=0,  # The ledger gives it its number.
        date=verdict.date,
        model_digest=model_facts.digest,
        float_digests=verdict.float_digests,
        model=str(model_artifact.path_in_store),
        verdict=str(verdict_artifact.path_in_store),
        run_id=invocation.airflow_run.run_id,
        target=verdict.provenance.target,
    )
    up_to = invocation.airflow_run.last_visible_date(verdict.night)

    def check_baseline(last: Promotion | None) -> None:
        _refuse_a_stale_comparison(verdict, ledger.latest(up_to))
        _refuse_a_worse_model(verdict, GateSpec.build(verdict_artifact.manifest.spec), last, ledger)

    current, why_not_published = ledger.promote(requested, check_baseline, bool(spec.reinstate))
    return _result(pipeline, ledger, current, why_not_published)


def _check_verdict(verdict: Verdict, model: ModelFacts, model_uri: str) -> None:
    if not verdict.accepted:
        raise InputError(f"only a model that passed can be promoted, and the verdict is {verdict.verdict}")
    if verdict.provenance.candidate != model.digest:
        raise InputError(f"the verdict is not about the model {model_uri}; evaluate and gate that very model")
    refuse_future_date("the verdict's date", verdict.date)


def _refuse_a_stale_comparison(verdict: Verdict, standing: Promotion | None) -> None:
    """Refuse a verdict whose budget against the promoted model was held to another model than stands now."""
    if standing is None or verdict.provenance.settings.get("max_baseline_drop") is None:
        return
    baseline = verdict.baseline_evaluation
    compared_with = verdict.promoted.model_digest if verdict.promoted else None  # By plain files, or stored results.
    if baseline and baseline.reference:
        compared_with = baseline.reference.digest
    if standing.model_digest not in (compared_with, verdict.provenance.candidate):
        raise InputError(
            f"version {standing.version} is promoted now, and the verdict's max_baseline_drop was not checked "
            "against it; compare with the promoted model and gate again"
        )


def _refuse_a_worse_model(verdict: Verdict, limits: GateSpec, last: Promotion | None, ledger: Ledger) -> None:
    """The gate could not hold the model to a version that came after it, or to one of another pipeline."""
    was_held_to_it = verdict.promoted and last and verdict.promoted.model_digest == last.model_digest
    if last is None or verdict.evaluation is None or was_held_to_it or limits.ignores("max_baseline_drop"):
        return
    for check in by_stored_results(limits, verdict.evaluation, ledger.own_night(last)):
        if check.status == "fail":
            raise InputError(
                f"the verdict was not held to version {last.version}, so gate again. {first_sentence(check.detail)}"
            )


def _result(pipeline: str, ledger: Ledger, current: Promotion | None, why_not_published: str | None) -> Result:
    summary = PromoteSummary(pipeline=pipeline, published=why_not_published is None, reason=why_not_published)
    if current:
        summary.version, summary.location = current.version, ledger.version_folder(current).uri
        summary.model_digest, summary.date = current.model_digest, current.date
        summary.target = current.target.name if current.target else None
    return Result(summary.to_json())
