"""Time two models, unless this very machine has timed them on these samples. Their ratio hardly depends on the hour."""

from airflow_plugin.core.documents.target import TFLITE_MICRO
from airflow_plugin.core.execution.invocation import Invocation, Result
from airflow_plugin.core.execution.runner import run_stage
from airflow_plugin.core.stages.speed.spec import SpeedSpec


def perform(spec: SpeedSpec, invocation: Invocation) -> Result:
    if spec.target == TFLITE_MICRO:
        invocation.reporter.note(
            "the model is not timed, since this machine's speed says nothing of a microcontroller's"
        )
        return Result({"timed": False})
    # A device's own times are held to limits, so they are measured each night.
    return run_stage(spec, invocation, circumstances=None if spec.target else {})
