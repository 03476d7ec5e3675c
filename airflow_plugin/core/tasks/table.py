"""Every task, and choosing the one that judges a model."""

from dataclasses import replace
from importlib import import_module

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.wording import option
from airflow_plugin.core.documents.dataset import SPEECH
from airflow_plugin.core.documents.evaluation import Evaluation
from airflow_plugin.core.options.scoring import MAIN_METRICS
from airflow_plugin.core.tasks.anomaly import Anomaly
from airflow_plugin.core.tasks.class_scores import why_no_classifier
from airflow_plugin.core.tasks.classification import Classification
from airflow_plugin.core.tasks.detection import Detection
from airflow_plugin.core.tasks.embedding import Embedding
from airflow_plugin.core.tasks.language_model import NextToken
from airflow_plugin.core.tasks.segmentation import Segmentation
from airflow_plugin.core.tasks.task import MisfitError, Task, TaskSetting

TASKS: dict[str, type[Task]] = {
    name: next(
        found for found in vars(import_module(f"{__package__}.{name}")).values() if getattr(found, "name", None) == name
    )
    for name in MAIN_METRICS
    if name != NextToken.name
}
"""Those that judge recordings."""
_TASKS_OF_ULTRALYTICS = {
    **dict.fromkeys(("detect", "segment", "pose", "obb"), Detection.name),
    "semantic": Segmentation.name,
}


def choose_task(setting: TaskSetting) -> Task | None:
    """Return the task that the user named, or else classification. None leaves a model to its output errors."""
    if name := setting.spec.task or (Detection.name if setting.spec.decoder else _task_of_the_model(setting)):
        try:
            return TASKS.get(name, NextToken)(setting)
        except MisfitError as misfit:
            raise type(misfit)(f"the task {name} does not fit: {misfit}. {advise_on_tasks(setting, name)}") from None
    reason = why_no_classifier(setting)
    if reason is None:
        try:
            return Classification(setting)
        except MisfitError as misfit:
            reason = str(misfit)
    elif (setting.target or _fits(Anomaly, setting)) and not setting.spec.metric:
        raise InputError(f"this is no classifier: {reason}. {advise_on_tasks(setting, Classification.name)}")
    if setting.labels is not None or _fitting_tasks(setting, Classification.name):
        setting.note(f"there is no accuracy: {reason}. {advise_on_tasks(setting, Classification.name)}")
    return None


def _task_of_the_model(setting: TaskSetting) -> str | None:
    """Return the task that the model's own file names, if the data has the labels that it needs."""
    read_for = setting.dataset.description.task if setting.dataset else None
    if read_for and (setting.target or read_for == SPEECH):
        return read_for
    is_for_text = setting.dataset is not None and setting.dataset.description.text is not None
    names = {tensor.name for tensor in setting.reference.description.tensors}
    if setting.is_pooled or (is_for_text and names == {"last_hidden_state"} and not setting.spec.metric):
        return Embedding.name
    if (card := setting.card) is None:
        return None
    if card.is_from_ultralytics:
        return _TASKS_OF_ULTRALYTICS.get(card.task) if setting.target else None
    has_labels = setting.target is not None or setting.labels is not None
    needs_none = card.task in (Embedding.name, "binary", "multilabel", SPEECH)
    return card.task if card.task in TASKS and (has_labels or needs_none) else None


def advise_on_tasks(setting: TaskSetting, unfitting: str) -> str:
    names = _fitting_tasks(setting, unfitting)
    if not names:
        return "No other task fits these labels and outputs."
    others = f", or else {' or '.join(names[1:])}" if names[1:] else ""
    return f"What would fit is {option('task', names[0])}{others}."


def _fitting_tasks(setting: TaskSetting, unfitting: str) -> list[str]:
    return [name for name, task in TASKS.items() if name != unfitting and _fits(task, setting)]


def _fits(task: type[Task], setting: TaskSetting) -> bool:
    try:
        task(replace(setting, note=lambda text: None))
    except InputError:
        return False
    return True


def task_of(evaluation: Evaluation | None) -> type[Task]:
    """Return the task that made an evaluation. With none, messages speak of a classifier's metric."""
    if evaluation is None:
        return Classification
    if evaluation.task == NextToken.name:
        return NextToken
    if evaluation.task not in TASKS:
        raise InputError(
            f'the evaluation is of the task "{evaluation.task}", which this release lacks; upgrade Quantgate'
        )
    return TASKS[evaluation.task]
