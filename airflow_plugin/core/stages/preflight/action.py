"""Run the preflight with the limits of the team's file among its arguments."""

from airflow_plugin.core.execution.invocation import Invocation, Result
from airflow_plugin.core.execution.runner import run_stage
from airflow_plugin.core.stages.gate.limits_file import read_limits, with_limits
from airflow_plugin.core.stages.preflight.spec import PreflightSpec


def perform(spec: PreflightSpec, invocation: Invocation) -> Result:
    return run_stage(with_limits(spec, read_limits(spec.limits, invocation.store), spec.task), invocation)
