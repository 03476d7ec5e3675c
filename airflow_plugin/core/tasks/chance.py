"""Telling a reference that knows nothing, against which any candidate would look fine."""

from airflow_plugin.core.documents.metric import Metric
from airflow_plugin.core.tasks.ranking import AUC
from airflow_plugin.core.wording.numbers import show

_STANDARD_ERRORS = 3
_SHARE_OF_THE_WAY_TO_PERFECT = 0.02


def is_near_chance(metric: Metric) -> bool:
    if metric.chance is None or metric.reference is None:
        return False
    perfect, sign = (1, 1) if metric.higher_is_better else (0, -1)
    margin = max(
        _STANDARD_ERRORS * (metric.reference_error or 0), _SHARE_OF_THE_WAY_TO_PERFECT * abs(perfect - metric.chance)
    )
    return sign * (metric.reference - metric.chance) <= margin


def describe_chance(metric: Metric) -> str:
    value, chance = show(metric.reference, metric.unit), show(metric.chance, metric.unit)
    sentence = f"The reference's {metric.title} of {value} is not clearly better than chance ({chance})."
    is_inverted = metric.name == AUC.label.name and not is_near_chance(
        metric.model_copy(update={"reference": 1 - (metric.reference or 0)})
    )
    return sentence + (
        " It is far below, as if the positive and the negative class were swapped." if is_inverted else ""
    )
