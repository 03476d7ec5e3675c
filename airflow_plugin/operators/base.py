"""What every operator does: build its spec after templating, run it, and publish the result."""

import datetime
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, TypeVar

from airflow.sdk import BaseOperator, XComArg
from airflow.sdk.definitions.param import DagParam
from airflow.sdk.exceptions import AirflowFailException

from airflow_plugin.core.environment.user_code import names_function
from airflow_plugin.core.specs.base import Role, Spec
from airflow_plugin.core.wording.errors import InputError, QuantgateError, from_os_error
from airflow_plugin.links import ResultLink
from airflow_plugin.operators import trust

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_plugin.core.environment.settings import Settings
    from airflow_plugin.core.execution.runner import Result, Runner

_T = TypeVar("_T")
Arg: TypeAlias = _T | str | XComArg | DagParam | None
"""A value, a Jinja template, another task's output or a DAG parameter. None takes the default."""


class StageOperator(BaseOperator):
    """Returns the artifact's URI, and pushes its summary as the XCom `summary`.

    :param reuse: None reuses a derived result unless it ran your code. True reuses that too, and False nothing.
    :param allow_unknown_params: Accept keys in the run's configuration that the DAG does not declare.
    """

    SPEC: ClassVar[type[Spec]]
    operator_extra_links = (ResultLink(),)
    ui_color = "#dcebff"

    def __init__(self, *, reuse: bool | None = None, allow_unknown_params: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.reuse = reuse
        self.allow_unknown_params = allow_unknown_params
        self._runner: Runner | None = None

    def _keep(self, arguments: Mapping[str, Any]) -> None:
        """Store the constructor's arguments, given as its `locals()`."""
        self._written = {name: arguments[name] for name in self.SPEC.model_fields}
        for name, value in self._written.items():
            setattr(self, name, value)

    def execute(self, context: "Context") -> Any:
        from airflow_plugin.core.documents.base import plain
        from airflow_plugin.core.report.text import summary_rows

        try:
            spec, result = self._perform(context)
        except (QuantgateError, OSError) as error:
            failure = from_os_error(error) if isinstance(error, OSError) else error
            self.log.error("%s", failure)
            kind = AirflowFailException if isinstance(failure, InputError) else QuantgateError
            raise kind(str(failure)) from None
        for name, text in summary_rows(spec.COMMAND, result.summary):
            self.log.info("%s: %s", name, text)
        if result.uri:
            self.log.info("%s %s", "reused" if result.reused else "stored", result.uri)
        if self.do_xcom_push:
            context["ti"].xcom_push("summary", plain(result.summary))
        if reason := spec.rejection(result.summary):
            if self.do_xcom_push:  # A failed task returns nothing, and a notifier may still want the report.
                context["ti"].xcom_push("return_value", result.uri)
            raise AirflowFailException(reason)
        return self._finish(result, context)

    def on_kill(self) -> None:
        if self._runner:
            self._runner.kill()

    def _finish(self, result: "Result", context: "Context") -> Any:
        return result.uri

    def _defaults(self, settings: "Settings") -> dict[str, Any]:
        """Arguments that the deployment's settings supply."""
        return {}

    def _perform(self, context: "Context") -> tuple[Spec, "Result"]:
        from airflow_plugin.configuration import configured_store
        from airflow_plugin.core.actions.table import perform
        from airflow_plugin.core.execution.reporter import Reporter
        from airflow_plugin.core.execution.runner import Runner
        from airflow_plugin.core.history.dag_results import AirflowTaskResult, DagResults
        from airflow_plugin.core.history.nights import AirflowRun
        from airflow_plugin.hooks import TensorFlowServingHook

        run, index = context["dag_run"], context["ti"].map_index
        index = -1 if index is None else index
        conf = run.conf or {}
        if not self.allow_unknown_params:
            trust.refuse_unknown_params(conf, self.dag)
        store = configured_store()
        records = DagResults(store, self.dag_id)
        records.forget(run.run_id, self.task_id, index)
        # A run from the command line or from an asset has no logical date.
        date = (run.logical_date or run.run_after).astimezone(self.dag.timezone).date()
        values = {name: _fetched(getattr(self, name)) for name in self.SPEC.model_fields}
        overridden = trust.overridden_params(conf, self)
        untrusted = {
            n for n, value in values.items() if trust.came_from_the_run(self._written[n], value, overridden, index >= 0)
        }
        if str(values.get("pipeline")).startswith(f"{self.dag_id}."):  # These names are this DAG's own.
            untrusted.discard("pipeline")
        given = {name: value for name, value in values.items() if value is not None}
        spec = _located(self.SPEC.build(self._defaults(store.settings) | given), store.settings.roots[0], date)
        runner = Runner(store, Reporter(self.log.info, self.log.debug), self.reuse, untrusted)
        runner.check_trust(spec)
        if conn_id := getattr(spec, "conn_id", None) or getattr(getattr(spec, "endpoint", None), "conn_id", None):
            runner.credentials = TensorFlowServingHook(conn_id)._credentials()
        self._runner = runner
        try:
            result = perform(spec, runner, AirflowRun(self.dag_id, run.run_id, date, run.run_type == "backfill"))
        finally:
            self._runner = None
        record = AirflowTaskResult(
            task_id=self.task_id,
            map_index=index,
            command=spec.COMMAND,
            artifact=result.artifact and result.artifact.path_in_store,
            reused=result.reused,
            summary=result.summary,
        )
        records.add(run.run_id, record)
        return spec, result


def _fetched(value: Any) -> Any:
    """A mapped task's outputs in one request. Iterating over them logs an error at their end."""
    return value[:] if isinstance(value, Sequence) else value


def _located(spec: Spec, root: str, date: datetime.date) -> Spec:
    """The spec with the run's date in its paths, and with relative paths under the first root."""

    def locate(path: str) -> str:
        path = path.replace("{date}", date.isoformat())
        return path if path.startswith(("/", "~")) or "://" in path else f"{root.rstrip('/')}/{path}"

    paths = {}
    for name in spec.arguments_with(Role.INPUT):
        if (value := getattr(spec, name)) is not None and not (name == "model" and names_function(value)):
            paths[name] = list(map(locate, value)) if isinstance(value, list) else locate(value)
    return spec.model_copy(update=paths)
