"""Every spec that has a command, by the command's name and in the order of the pipeline."""

from airflow_plugin.core.options.spec import Spec
from airflow_plugin.core.stages.baseline.spec import BaselineSpec
from airflow_plugin.core.stages.compare.spec import CompareSpec
from airflow_plugin.core.stages.compile.spec import CompileSpec
from airflow_plugin.core.stages.dataset.spec import DatasetSpec, FittedDatasetSpec
from airflow_plugin.core.stages.evaluate.spec import EvaluateSpec
from airflow_plugin.core.stages.export.spec import ExportSpec
from airflow_plugin.core.stages.gate.spec import GateSpec
from airflow_plugin.core.stages.join.spec import JoinSpec
from airflow_plugin.core.stages.load_test.spec import LoadTestSpec
from airflow_plugin.core.stages.log_to_mlflow.spec import MlflowSpec
from airflow_plugin.core.stages.promote.spec import PromoteSpec
from airflow_plugin.core.stages.prune.spec import PruneSpec
from airflow_plugin.core.stages.quantize.spec import QuantizeSpec
from airflow_plugin.core.stages.record.spec import RecordSpec
from airflow_plugin.core.stages.repair.spec import RepairSpec
from airflow_plugin.core.stages.sample.spec import SampleSpec
from airflow_plugin.core.stages.serve.spec import ServeSpec

_IN_ORDER: tuple[type[Spec], ...] = (
    DatasetSpec,
    SampleSpec,
    ExportSpec,
    QuantizeSpec,
    RepairSpec,
    RecordSpec,
    JoinSpec,
    EvaluateSpec,
    BaselineSpec,
    ServeSpec,
    LoadTestSpec,
    CompileSpec,
    GateSpec,
    CompareSpec,
    PromoteSpec,
    MlflowSpec,
    PruneSpec,
)
SPECS = {spec.COMMAND: spec for spec in _IN_ORDER}


def stored_spec_class(command: str) -> type[Spec]:
    """Return the class of the arguments in a manifest, which are those that the stage itself was given."""
    return FittedDatasetSpec if command == DatasetSpec.COMMAND else SPECS[command]
