"""Every task. An evaluation takes the first that fits, and classification fits any vector, so it stays last."""

from airflow_plugin.core.documents.evaluation import Evaluation
from airflow_plugin.core.tasks.classification import Classification
from airflow_plugin.core.tasks.task import Task, TaskSetting
from airflow_plugin.core.wording.errors import InputError

TASKS: list[type[Task]] = [Classification]


def choose_task(setting: TaskSetting) -> Task | None:
    """Return None for a model of no known kind, which is judged by its output errors alone."""
    for task in TASKS:
        if fitted := task.if_it_fits(setting):
            return fitted
    return None


def task_of(evaluation: Evaluation | None) -> type[Task]:
    """Return the task that made an evaluation. With none, messages speak of the last task's metric."""
    if evaluation is None:
        return TASKS[-1]
    for task in TASKS:
        if task.name == evaluation.task:
            return task
    raise InputError(f'the evaluation is of the task "{evaluation.task}", which this release lacks; upgrade Quantgate')
