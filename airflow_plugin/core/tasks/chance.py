"""Telling a reference that knows nothing, against which any candidate would look fine."""

from airflow_plugin.core.documents.metric import Metric
from airflow_plugin.core.wording.numbers import show

_STANDARD_ERRORS = 3
_LEAST_SHARE_OF_THE_WAY_TO_PERFECT, _CLEAR_SHARE_OF_THE_WAY = 0.02, 0.25
_CLEAR_SHARE_OF_CHANCE = 0.5


def is_near_chance(metric: Metric) -> bool:
    if metric.chance is None or metric.reference is None:
        return False
    perfect, sign = (1, 1) if metric.higher_is_better else (0, -1)
    way = abs(perfect - metric.chance)
    margin = max(_STANDARD_ERRORS * (metric.reference_error or 0), _LEAST_SHARE_OF_THE_WAY_TO_PERFECT * way)
    if metric.unit == "share":  # A model with the wrong preprocessing often keeps a little of its skill.
        margin = max(margin, min(_CLEAR_SHARE_OF_CHANCE * metric.chance, _CLEAR_SHARE_OF_THE_WAY * way))
    return sign * (metric.reference - metric.chance) <= margin


def describe_chance(metric: Metric) -> str:
    value, chance = show(metric.reference, metric.unit), show(metric.chance, metric.unit)
    sentence = f"The reference's {metric.title} of {value} is not clearly better than chance ({chance})."
    is_inverted = metric.name == "auc" and not is_near_chance(
        metric.model_copy(update={"reference": 1 - (metric.reference or 0)})
    )
    return sentence + (
        " It is far below, as if the positive and the negative class were swapped." if is_inverted else ""
    )
