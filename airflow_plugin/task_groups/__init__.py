"""A whole check as one call, and the stretches from which to build another pipeline."""

from airflow_plugin.core.stages.load_test.spec import LOAD_TEST_POOL
from airflow_plugin.task_groups.checking import Checked, check_model
from airflow_plugin.task_groups.stretches import Evaluated, evaluate_models, record_in_shards, serve_and_load_test

__all__ = [
    "LOAD_TEST_POOL",
    "Checked",
    "Evaluated",
    "check_model",
    "evaluate_models",
    "record_in_shards",
    "serve_and_load_test",
]
