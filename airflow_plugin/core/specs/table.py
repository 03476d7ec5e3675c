"""Every spec that has a command, by the command's name and in the order of the pipeline."""

from airflow_plugin.core.specs.base import Spec
from airflow_plugin.core.specs.data import DatasetSpec, SampleSpec
from airflow_plugin.core.specs.judging import BaselineSpec, CompareSpec, EvaluateSpec, GateSpec
from airflow_plugin.core.specs.keeping import PromoteSpec, PruneSpec
from airflow_plugin.core.specs.models import CompileSpec, ExportSpec, QuantizeSpec
from airflow_plugin.core.specs.recording import JoinSpec, RecordSpec
from airflow_plugin.core.specs.repairing import RepairSpec
from airflow_plugin.core.specs.serving import LoadTestSpec, ServeSpec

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
    PruneSpec,
)
SPECS = {spec.COMMAND: spec for spec in _IN_ORDER}
