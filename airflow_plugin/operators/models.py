"""Operators that make models."""

from typing import Any

from airflow_plugin.core.stages.compile.spec import CompileSpec
from airflow_plugin.core.stages.export.spec import ExportSpec
from airflow_plugin.core.stages.quantize.spec import QuantizeSpec
from airflow_plugin.operators.base import Arg, StageOperator


class ExportModelOperator(StageOperator):
    """Export a model in TensorFlow Serving's layout, and prove that it runs."""

    SPEC = ExportSpec
    template_fields = tuple(SPEC.model_fields)

    def __init__(
        self,
        *,
        model: Arg[str],
        format: Arg[str],
        batch_size: Arg[int] = None,
        signature: Arg[str] = None,
        dataset: Arg[str] = None,
        weights: Arg[str] = None,
        command: Arg[list[str]] = None,
        ignore: Arg[list[str]] = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._keep(locals())


class QuantizeModelOperator(StageOperator):
    """Quantise a model after training."""

    SPEC = QuantizeSpec
    template_fields = tuple(SPEC.model_fields)

    def __init__(
        self,
        *,
        model: Arg[str],
        calibration: Arg[str] = None,
        mode: Arg[str] = None,
        interface: Arg[str] = None,
        keep_float: Arg[list[str]] = None,
        per_channel: Arg[bool] = None,
        format: Arg[str] = None,
        signature: Arg[str] = None,
        input_map: Arg[dict[str, str]] = None,
        weights: Arg[str] = None,
        recipe: Arg[str] = None,
        already_quantized: Arg[bool] = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._keep(locals())


class CompileForNpuOperator(StageOperator):
    """Compile an INT8 model to TOSA, and estimate its cost on an Arm Ethos-U."""

    SPEC = CompileSpec
    template_fields = tuple(SPEC.model_fields)

    def __init__(
        self,
        *,
        model: Arg[str],
        calibration: Arg[str] = None,
        weights: Arg[str] = None,
        accelerator: Arg[str] = None,
        system_config: Arg[str] = None,
        memory_mode: Arg[str] = None,
        vela_config: Arg[str] = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._keep(locals())
