"""Taking back a night's pass when any task that leads to its gate starts again, whoever's operator it is."""

from typing import Any

from airflow.listeners import hookimpl

_GATE_COMMAND = "gate"


@hookimpl
def on_task_instance_running(previous_state: Any, task_instance: Any) -> None:
    """Airflow calls this in the process of every task of every DAG, so it imports nothing until it finds a gate."""
    task = task_instance.task
    gates = {other.task_id for other in (task, *task.get_flat_relatives(upstream=False)) if _is_a_gate(other)}
    if not gates:
        return
    from airflow_plugin.configuration import configured_store
    from airflow_plugin.core.history.dag_results import begin_night_again
    from airflow_plugin.operators.base import describe_run

    map_index = -1 if task_instance.map_index is None else task_instance.map_index
    run = task_instance.get_template_context()["dag_run"]
    begin_night_again(configured_store(), describe_run(task, run, map_index), gates)


def _is_a_gate(task: Any) -> bool:
    operator_class = getattr(task, "operator_class", type(task))  # A mapped task is no instance of its class.
    return getattr(getattr(operator_class, "SPEC", None), "COMMAND", None) == _GATE_COMMAND
