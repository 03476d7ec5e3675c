"""The operator that copies a verdict to MLflow."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from airflow_plugin.airflow_names import AirflowSkipException
from airflow_plugin.core.options.spec import Spec
from airflow_plugin.core.stages.log_to_mlflow.spec import MlflowSpec
from airflow_plugin.operators.base import Arg, StageOperator

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_plugin.core.execution.invocation import Result


class LogToMlflowOperator(StageOperator):
    """Log a verdict's figures, report and model to an MLflow run, and return that run's id."""

    SPEC = MlflowSpec
    template_fields = tuple(SPEC.model_fields)

    def __init__(
        self, *, verdict: Arg[str], experiment: Arg[str] = None, mlflow_run_id: Arg[str] = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self._keep(locals())
        # A teardown runs after a failed gate too, and neither its failure nor its success decides the run's state.
        self.as_teardown()

    def _spec_from(self, given: Mapping[str, Any]) -> Spec:
        if "verdict" not in given:
            raise AirflowSkipException("the gate gave no verdict, so there is nothing to log")
        return super()._spec_from(given)

    def _finish(self, result: "Result", context: "Context") -> Any:
        return result.summary["mlflow_run_id"]
