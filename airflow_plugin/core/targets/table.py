"""Choosing the target that the argument `target` names."""

from airflow_plugin.core.base.errors import QuantgateError
from airflow_plugin.core.documents.endpoint import Credentials
from airflow_plugin.core.documents.target import TFLITE_MICRO
from airflow_plugin.core.job import Job
from airflow_plugin.core.options.models import TargetSpec
from airflow_plugin.core.targets.target import Target


def connect(spec: TargetSpec, credentials: Credentials) -> Target:
    """Each kind is imported only when it is asked for, since each needs an extra."""
    if spec.target is None:
        return Target()
    if spec.target == TFLITE_MICRO:
        from airflow_plugin.core.targets.tflite_micro import TfliteMicro

        return TfliteMicro()
    from airflow_plugin.core.targets.ssh import SshDevice

    return SshDevice(spec, credentials.ssh)


def open_target(spec: TargetSpec, job: Job) -> Target:
    """Return the very target for which the job's key was computed."""
    target = connect(spec, job.credentials)
    if target.identity != job.target_identity:
        with target:
            raise QuantgateError(f"{spec.target} is another device than a moment ago, or has other software; try again")
    return target
