"""Operators that make recordings."""

from typing import Any

from airflow_plugin.core.stages.join.spec import JoinSpec
from airflow_plugin.core.stages.record.spec import RecordSpec
from airflow_plugin.operators.base import Arg, StageOperator


class RecordOutputsOperator(StageOperator):
    """Run a dataset through a model and store the outputs."""

    SPEC = RecordSpec
    template_fields = tuple(SPEC.model_fields)

    def __init__(
        self,
        *,
        model: Arg[str] = None,
        dataset: Arg[str],
        endpoint: Arg[dict[str, Any]] = None,
        workers: Arg[int] = None,
        threads: Arg[int] = None,
        batch_size: Arg[int] = None,
        kernels: Arg[str] = None,
        provider: Arg[str] = None,
        delegate: Arg[str] = None,
        delegate_options: Arg[dict[str, str]] = None,
        signature: Arg[str] = None,
        input_map: Arg[dict[str, str]] = None,
        weights: Arg[str] = None,
        dequantize: Arg[bool] = None,
        layer_samples: Arg[int] = None,
        ignore: Arg[list[str]] = None,
        shard_count: Arg[int] = None,
        shard_index: Arg[int] = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._keep(locals())


class JoinRecordingsOperator(StageOperator):
    """Join the shards of a recording, without copying them."""

    SPEC = JoinSpec
    template_fields = tuple(SPEC.model_fields)

    def __init__(self, *, shards: Arg[list[str]], dequantize: Arg[bool] = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._keep(locals())
