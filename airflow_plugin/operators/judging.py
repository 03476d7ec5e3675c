"""Operators that compare models, decide, and keep the store."""

import datetime
from typing import TYPE_CHECKING, Any

from airflow.sdk import Asset, AssetAlias

from airflow_plugin.core.stages.baseline.spec import BaselineSpec
from airflow_plugin.core.stages.compare.spec import CompareSpec
from airflow_plugin.core.stages.evaluate.spec import EvaluateSpec
from airflow_plugin.core.stages.gate.spec import GateSpec
from airflow_plugin.core.stages.promote.spec import PromoteSpec
from airflow_plugin.core.stages.prune.spec import PruneSpec
from airflow_plugin.core.stages.rollback.spec import RollbackSpec
from airflow_plugin.operators.base import Arg, StageOperator

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_plugin.core.execution.invocation import Result

_PROMOTIONS = AssetAlias("quantgate.promotions")


class EvaluateQuantizationOperator(StageOperator):
    """Compare a candidate's recording with a reference's."""

    SPEC = EvaluateSpec
    template_fields = tuple(SPEC.model_fields)

    def __init__(
        self,
        *,
        reference: Arg[str],
        candidate: Arg[str],
        dataset: Arg[str] = None,
        calibration: Arg[str] = None,
        output_map: Arg[dict[str, str]] = None,
        task: Arg[str] = None,
        scores_output: Arg[str] = None,
        threshold: Arg[float] = None,
        decoder: Arg[str] = None,
        group_by: Arg[str] = None,
        slice_by: Arg[list[str]] = None,
        metric: Arg[str] = None,
        ignore: Arg[list[str]] = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._keep(locals())


class CompareWithPromotedOperator(StageOperator):
    """Compare the candidate with the last promoted model. Returns None if there is no other such model."""

    SPEC = BaselineSpec
    template_fields = tuple(SPEC.model_fields)

    def __init__(
        self,
        *,
        candidate: Arg[str],
        dataset: Arg[str],
        task: Arg[str] = None,
        scores_output: Arg[str] = None,
        threshold: Arg[float] = None,
        decoder: Arg[str] = None,
        group_by: Arg[str] = None,
        slice_by: Arg[list[str]] = None,
        metric: Arg[str] = None,
        delegate: Arg[str] = None,
        delegate_options: Arg[dict[str, str]] = None,
        pipeline: Arg[str] = None,
        date: Arg[datetime.date] = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._keep(locals())


class QualityGateOperator(StageOperator):
    """Decide whether the candidate may ship, and write the report."""

    SPEC = GateSpec
    template_fields = tuple(SPEC.model_fields)

    def __init__(
        self,
        *,
        evaluation: Arg[str] = None,
        load_test: Arg[str] = None,
        compilation: Arg[str] = None,
        baseline_evaluation: Arg[str] = None,
        limits: Arg[str] = None,
        max_accuracy_drop: Arg[float] = None,
        min_relative_accuracy: Arg[float] = None,
        max_drop: Arg[dict[str, float]] = None,
        max_relative_drop: Arg[dict[str, float]] = None,
        max_slice_drop: Arg[float] = None,
        max_class_drop: Arg[float] = None,
        max_baseline_drop: Arg[float] = None,
        max_metric_drop: Arg[float] = None,
        confidence: Arg[float] = None,
        allow_inconclusive: Arg[bool] = None,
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
        max_p50_ms: Arg[float] = None,
        max_p99_ms: Arg[float] = None,
        min_samples_per_second: Arg[float] = None,
        max_error_rate: Arg[float] = None,
        max_latency_ratio: Arg[float] = None,
        min_throughput_ratio: Arg[float] = None,
        max_npu_cycles: Arg[int] = None,
        max_sram_kib: Arg[float] = None,
        max_flash_kib: Arg[float] = None,
        max_cpu_operators: Arg[int] = None,
        fail_if_rejected: Arg[bool] = None,
        pipeline: Arg[str] = None,
        date: Arg[datetime.date] = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._keep(locals())


class CompareVerdictsOperator(StageOperator):
    """Put several verdicts in one table and chart, and name the smallest model that passes."""

    SPEC = CompareSpec
    template_fields = tuple(SPEC.model_fields)

    def __init__(self, *, verdicts: Arg[list[str]], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._keep(locals())


class PromoteModelOperator(StageOperator):
    """Publish a model that passed as the pipeline's next version, and return the standing version's folder."""

    SPEC = PromoteSpec
    template_fields = tuple(SPEC.model_fields)

    def __init__(
        self,
        *,
        model: Arg[str],
        verdict: Arg[str],
        pipeline: Arg[str] = None,
        allow_looser_gate: Arg[bool] = None,
        reinstate: Arg[bool] = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._keep(locals())
        # An alias, since an asset among the outlets would get an event on every success.
        self.outlets = [*self.outlets, _PROMOTIONS]

    def _finish(self, result: "Result", context: "Context") -> Any:
        if result.summary["published"]:
            _announce_version(result, context)
        return result.summary["location"]


class RollBackModelOperator(StageOperator):
    """Publish an earlier promoted model again, as the newest version, and return that version's folder."""

    SPEC = RollbackSpec
    template_fields = tuple(SPEC.model_fields)

    def __init__(self, *, pipeline: Arg[str], to_version: Arg[int] = None, **kwargs: Any) -> None:
        kwargs["retries"] = 0  # A second try would go back one more version.
        super().__init__(**kwargs)
        self._keep(locals())
        self.outlets = [*self.outlets, _PROMOTIONS]

    def _finish(self, result: "Result", context: "Context") -> Any:
        _announce_version(result, context)
        return result.summary["location"]


def _announce_version(result: "Result", context: "Context") -> None:
    asset = Asset(f"quantgate.promoted.{result.summary['pipeline']}")
    context["outlet_events"][_PROMOTIONS].add(asset, extra=result.summary)


class PruneStoreOperator(StageOperator):
    """Remove old artifacts that no promoted or retained result needs."""

    SPEC = PruneSpec
    template_fields = tuple(SPEC.model_fields)

    def __init__(
        self, *, older_than_days: Arg[float], grace_hours: Arg[float] = None, dry_run: Arg[bool] = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self._keep(locals())
