"""Publish an earlier promoted model again, as its pipeline's newest version."""

from airflow_plugin.core.documents.base import Summary
from airflow_plugin.core.documents.history import Promotion
from airflow_plugin.core.execution.invocation import Invocation, Result
from airflow_plugin.core.history.promotions import Ledger
from airflow_plugin.core.stages.rollback.spec import RollbackSpec


class RollbackSummary(Summary):
    version: int
    restores: int | None
    location: str
    pipeline: str
    model_digest: str


def summarise_rollback(ledger: Ledger, pipeline: str, entry: Promotion) -> RollbackSummary:
    return RollbackSummary(
        version=entry.version,
        restores=entry.restores,
        location=ledger.version_folder(entry).uri,
        pipeline=pipeline,
        model_digest=entry.model_digest,
    )


def perform(spec: RollbackSpec, invocation: Invocation) -> Result:
    ledger = Ledger(invocation.store, spec.pipeline, invocation)
    entry = ledger.roll_back(spec.to_version, spec.reason)
    return Result(summarise_rollback(ledger, spec.pipeline, entry).to_json())
