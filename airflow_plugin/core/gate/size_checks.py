"""Is the candidate small enough, and quantised throughout?"""

from collections.abc import Iterator

from airflow_plugin.core.documents.check import Check
from airflow_plugin.core.documents.evaluation import Evaluation
from airflow_plugin.core.gate.limits import Figure, check_limits
from airflow_plugin.core.specs.judging import GateSpec


def size_checks(spec: GateSpec, evaluation: Evaluation | None) -> Iterator[Check]:
    size_bytes = size_ratio = float_operators = None
    if evaluation and evaluation.candidate:
        model = evaluation.candidate
        size_bytes, size_ratio = model.size_bytes, evaluation.size_ratio
        if model.structure.float_operators is not None:
            float_operators = len(model.structure.float_operators)
    figures = [
        Figure("max_size_bytes", "The model's size", size_bytes, "bytes"),
        Figure("max_size_ratio", "Its size over the reference's", size_ratio, "ratio"),
        Figure("max_float_operators", "The number of float operators", float_operators, "count"),
    ]
    return check_limits(spec, figures, "the evaluation does not describe the models")
