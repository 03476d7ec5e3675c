"""Operators that make datasets."""

from typing import Any

from airflow_plugin.core.stages.dataset.spec import DatasetSpec
from airflow_plugin.core.stages.sample.spec import SampleSpec
from airflow_plugin.operators.base import Arg, StageOperator


class PrepareDatasetOperator(StageOperator):
    """Prepare a dataset: read a source once, preprocess it and store it."""

    SPEC = DatasetSpec
    template_fields = tuple(SPEC.model_fields)

    def __init__(
        self,
        *,
        source: Arg[str] = None,
        synthetic: Arg[str] = None,
        model: Arg[str] = None,
        count: Arg[int] = None,
        seed: Arg[int] = None,
        split: Arg[str] = None,
        tuning_share: Arg[float] = None,
        group_by: Arg[str] = None,
        value_range: Arg[list[float]] = None,
        like: Arg[str] = None,
        classes: Arg[str] = None,
        labels: Arg[str] = None,
        label_map: Arg[dict[str, int]] = None,
        metadata: Arg[str] = None,
        columns: Arg[list[str]] = None,
        features: Arg[list[str]] = None,
        preprocess: Arg[str] = None,
        label_offset: Arg[int] = None,
        sample_rate: Arg[int] = None,
        image_feature: Arg[str] = None,
        label_feature: Arg[str] = None,
        skip_bad_images: Arg[bool] = None,
        preset: Arg[str] = None,
        image_size: Arg[int | tuple[int, int]] = None,
        fit: Arg[str] = None,
        pad_value: Arg[int] = None,
        channel_order: Arg[str] = None,
        resize: Arg[int] = None,
        channels: Arg[int] = None,
        divide_by: Arg[float] = None,
        mean: Arg[list[float]] = None,
        std: Arg[list[float]] = None,
        layout: Arg[str] = None,
        dtype: Arg[str] = None,
        shape: Arg[list[int]] = None,
        workers: Arg[int] = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._keep(locals())


class SampleCalibrationOperator(StageOperator):
    """Pick a seeded, stable calibration set from a pool."""

    SPEC = SampleSpec
    template_fields = tuple(SPEC.model_fields)

    def __init__(
        self,
        *,
        dataset: Arg[str],
        count: Arg[int],
        allow_fewer: Arg[bool] = None,
        seed: Arg[int] = None,
        strategy: Arg[str] = None,
        exclude: Arg[str] = None,
        like: Arg[str] = None,
        classes: Arg[str] = None,
        labels: Arg[str] = None,
        label_map: Arg[dict[str, int]] = None,
        metadata: Arg[str] = None,
        columns: Arg[list[str]] = None,
        features: Arg[list[str]] = None,
        preprocess: Arg[str] = None,
        label_offset: Arg[int] = None,
        sample_rate: Arg[int] = None,
        image_feature: Arg[str] = None,
        label_feature: Arg[str] = None,
        skip_bad_images: Arg[bool] = None,
        preset: Arg[str] = None,
        image_size: Arg[int | tuple[int, int]] = None,
        fit: Arg[str] = None,
        pad_value: Arg[int] = None,
        channel_order: Arg[str] = None,
        resize: Arg[int] = None,
        channels: Arg[int] = None,
        divide_by: Arg[float] = None,
        mean: Arg[list[float]] = None,
        std: Arg[list[float]] = None,
        layout: Arg[str] = None,
        dtype: Arg[str] = None,
        shape: Arg[list[int]] = None,
        workers: Arg[int] = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._keep(locals())
