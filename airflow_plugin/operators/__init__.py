"""One operator for each stage, which takes the arguments of its spec. docs/reference/arguments.md describes them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from airflow.sdk import Asset, AssetAlias

from airflow_plugin.airflow_names import AirflowSkipException
from airflow_plugin.core.documents.history import promoted_asset_name
from airflow_plugin.core.options.models import QuantizingSpec
from airflow_plugin.core.options.spec import Spec
from airflow_plugin.core.stages.baseline.spec import BaselineSpec
from airflow_plugin.core.stages.compare.spec import CompareSpec
from airflow_plugin.core.stages.compile.spec import CompileSpec
from airflow_plugin.core.stages.dataset.spec import DatasetSpec
from airflow_plugin.core.stages.evaluate.spec import EvaluateSpec
from airflow_plugin.core.stages.export.spec import ExportSpec
from airflow_plugin.core.stages.gate.spec import GateSpec
from airflow_plugin.core.stages.join.spec import JoinSpec
from airflow_plugin.core.stages.load_test.spec import LoadTestSpec
from airflow_plugin.core.stages.log_to_mlflow.spec import MlflowSpec
from airflow_plugin.core.stages.preflight.spec import PreflightSpec
from airflow_plugin.core.stages.promote.spec import PromoteSpec
from airflow_plugin.core.stages.prune.spec import PruneSpec
from airflow_plugin.core.stages.quantize.spec import QuantizeSpec
from airflow_plugin.core.stages.record.spec import RecordSpec
from airflow_plugin.core.stages.repair.spec import RepairSpec, RepairSwitch
from airflow_plugin.core.stages.rollback.spec import RollbackSpec
from airflow_plugin.core.stages.sample.spec import SampleSpec
from airflow_plugin.core.stages.serve.spec import ServeSpec
from airflow_plugin.core.stages.speed.spec import SpeedSpec
from airflow_plugin.core.stages.stop.spec import StopSpec
from airflow_plugin.operators.base import StageOperator

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_plugin.core.base.settings import Settings
    from airflow_plugin.core.execution.invocation import Result

_PROMOTIONS = AssetAlias("quantgate.promotions")
"""An alias, since an asset among the outlets would get an event on every success."""


class PrepareDatasetOperator(StageOperator):
    SPEC = DatasetSpec


class SampleCalibrationOperator(StageOperator):
    SPEC = SampleSpec


class ExportModelOperator(StageOperator):
    SPEC = ExportSpec


class PreflightOperator(StageOperator):
    SPEC = PreflightSpec


class QuantizeModelOperator(StageOperator):
    SPEC = QuantizeSpec


class CompileForNpuOperator(StageOperator):
    SPEC = CompileSpec


class RecordOutputsOperator(StageOperator):
    SPEC = RecordSpec


class JoinRecordingsOperator(StageOperator):
    SPEC = JoinSpec


class EvaluateQuantizationOperator(StageOperator):
    SPEC = EvaluateSpec


class CompareWithPromotedOperator(StageOperator):
    """Compare the candidate with the last promoted model. Returns None if there is no other such model."""

    SPEC = BaselineSpec


class MeasureSpeedOperator(StageOperator):
    SPEC = SpeedSpec


class LoadTestOperator(StageOperator):
    SPEC = LoadTestSpec


class StopServerOperator(StageOperator):
    SPEC = StopSpec


class QualityGateOperator(StageOperator):
    SPEC = GateSpec


class CompareVerdictsOperator(StageOperator):
    SPEC = CompareSpec


class PruneStoreOperator(StageOperator):
    SPEC = PruneSpec


class RepairQuantizationOperator(StageOperator):
    SPEC = RepairSpec

    def _spec_from(self, given: Mapping[str, Any]) -> Spec:
        if RepairSwitch.build({"enabled": given.get("enabled")}).enabled:
            return RepairSpec.build(given)
        return QuantizeSpec.build({name: value for name, value in given.items() if name in QuantizingSpec.model_fields})


class StartServerOperator(StageOperator):
    """Start a server for a model, wait until it answers, and return its endpoint."""

    SPEC = ServeSpec

    def _defaults(self, settings: "Settings") -> dict[str, Any]:
        return {} if self._as_written["repository"] else {"conn_id": settings.serving_conn_id}

    def _finish(self, result: "Result", context: "Context") -> Any:
        return {name: value for name, value in result.summary.items() if name != "notes"}


class _PublishingOperator(StageOperator):
    def _set_up(self) -> None:
        self.outlets = [*self.outlets, _PROMOTIONS]

    def _finish(self, result: "Result", context: "Context") -> Any:
        if result.summary.get("published", True):
            asset = Asset(promoted_asset_name(result.summary["pipeline"]))
            context["outlet_events"][_PROMOTIONS].add(asset, extra=result.summary)
        return result.summary["location"]


class PromoteModelOperator(_PublishingOperator):
    """Publish a model that passed as the pipeline's next version, and return the standing version's folder."""

    SPEC = PromoteSpec


class RollBackModelOperator(_PublishingOperator):
    """Publish an earlier promoted model again, as the newest version, and return that version's folder."""

    SPEC = RollbackSpec

    def _set_up(self) -> None:
        super()._set_up()
        self.retries = 0  # A second try would go back one more version.


class LogToMlflowOperator(StageOperator):
    """Log a verdict's figures, report and model to an MLflow run, and return that run's id."""

    SPEC = MlflowSpec

    def _set_up(self) -> None:
        # A teardown runs after a failed gate too, and neither its failure nor its success decides the run's state.
        self.as_teardown()

    def _spec_from(self, given: Mapping[str, Any]) -> Spec:
        if "verdict" not in given:
            raise AirflowSkipException("the gate gave no verdict, so there is nothing to log")
        return super()._spec_from(given)

    def _finish(self, result: "Result", context: "Context") -> Any:
        return result.summary["mlflow_run_id"]


_SUBCLASSES = (*StageOperator.__subclasses__(), *_PublishingOperator.__subclasses__())
OPERATORS = {kind.SPEC: kind for kind in _SUBCLASSES if kind is not _PublishingOperator}
