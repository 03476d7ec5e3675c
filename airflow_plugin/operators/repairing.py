"""The operator that repairs a model."""

import datetime
from collections.abc import Mapping
from typing import Any

from airflow_plugin.core.options.models import QuantizingSpec
from airflow_plugin.core.options.spec import Spec
from airflow_plugin.core.stages.quantize.spec import QuantizeSpec
from airflow_plugin.core.stages.repair.spec import RepairSpec, RepairSwitch
from airflow_plugin.operators.base import Arg, StageOperator


class RepairQuantizationOperator(StageOperator):
    """Search for the cheapest quantised model that stays within the gate's budgets."""

    SPEC = RepairSpec
    template_fields = tuple(SPEC.model_fields)

    def __init__(
        self,
        *,
        model: Arg[str],
        calibration: Arg[str],
        dataset: Arg[str],
        enabled: Arg[bool] = None,
        integer_only: Arg[bool] = None,
        allow_int16: Arg[bool] = None,
        max_trials: Arg[int] = None,
        max_seconds: Arg[float] = None,
        fail_if_rejected: Arg[bool] = None,
        mode: Arg[str] = None,
        interface: Arg[str] = None,
        keep_float: Arg[list[str]] = None,
        per_channel: Arg[bool] = None,
        format: Arg[str] = None,
        signature: Arg[str] = None,
        input_map: Arg[dict[str, str]] = None,
        weights: Arg[str] = None,
        kernels: Arg[str] = None,
        provider: Arg[str] = None,
        delegate: Arg[str] = None,
        delegate_options: Arg[dict[str, str]] = None,
        task: Arg[str] = None,
        scores_output: Arg[str] = None,
        threshold: Arg[float] = None,
        decoder: Arg[str] = None,
        group_by: Arg[str] = None,
        slice_by: Arg[list[str]] = None,
        metric: Arg[str] = None,
        limits: Arg[str] = None,
        max_accuracy_drop: Arg[float] = None,
        min_relative_accuracy: Arg[float] = None,
        max_drop: Arg[dict[str, float]] = None,
        max_relative_drop: Arg[dict[str, float]] = None,
        max_slice_drop: Arg[float] = None,
        max_class_drop: Arg[float] = None,
        max_metric_drop: Arg[float] = None,
        confidence: Arg[float] = None,
        fail_on: Arg[list[str]] = None,
        ignore: Arg[list[str]] = None,
        min_reference_accuracy: Arg[float] = None,
        min_agreement: Arg[float] = None,
        max_absolute_error: Arg[float | dict[str, float]] = None,
        max_mean_absolute_error: Arg[float | dict[str, float]] = None,
        min_sqnr_db: Arg[float | dict[str, float]] = None,
        min_cosine: Arg[float | dict[str, float]] = None,
        max_size_bytes: Arg[int] = None,
        max_size_ratio: Arg[float] = None,
        max_float_operators: Arg[int] = None,
        pipeline: Arg[str] = None,
        date: Arg[datetime.date] = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._keep(locals())

    def _spec_from(self, given: Mapping[str, Any]) -> Spec:
        if RepairSwitch.build({"enabled": given.get("enabled")}).enabled:
            return RepairSpec.build(given)
        return QuantizeSpec.build({name: value for name, value in given.items() if name in QuantizingSpec.model_fields})
