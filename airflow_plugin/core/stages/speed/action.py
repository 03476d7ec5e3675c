"""Time two models, unless this very machine has timed them on these samples. Their ratio hardly depends on the hour."""

from airflow_plugin.core.execution.invocation import Invocation, Result
from airflow_plugin.core.execution.runner import run_stage
from airflow_plugin.core.stages.speed.spec import SpeedSpec


def perform(spec: SpeedSpec, invocation: Invocation) -> Result:
    return run_stage(spec, invocation, circumstances={})
