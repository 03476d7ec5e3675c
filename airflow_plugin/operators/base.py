"""What every operator does: build its spec after templating, perform it, and publish the result.

Airflow imports this module whenever it parses a DAG, so what only a running task needs is imported in the methods.
"""

import contextlib
import dataclasses
import datetime
import os
from collections.abc import Mapping, Sequence
from inspect import Parameter, Signature, signature
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, TypeVar

from airflow.sdk import BaseOperator, XComArg
from airflow.sdk.definitions.param import DagParam

from airflow_plugin.airflow_names import AirflowFailException
from airflow_plugin.core.base.errors import InputError, QuantgateError, from_os_error, with_argument_names
from airflow_plugin.core.base.values import strict_json
from airflow_plugin.core.base.wording import spelt_for_python
from airflow_plugin.core.options.models import TargetSpec
from airflow_plugin.core.options.spec import Role, Spec, value_type
from airflow_plugin.core.store.mlflow_models import is_mlflow_uri
from airflow_plugin.links import ResultLink
from airflow_plugin.operators import trust
from airflow_plugin.operators.parameters import as_text_field, refuse_beyond_its_bounds, storable

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_plugin.core.base.settings import Settings
    from airflow_plugin.core.documents.endpoint import Credentials
    from airflow_plugin.core.execution.invocation import AirflowRun, Invocation, Result
    from airflow_plugin.core.execution.launcher import Launcher
    from airflow_plugin.core.history.dag_results import TaskTry
    from airflow_plugin.core.store.store import Store

_T = TypeVar("_T")
Arg: TypeAlias = _T | str | XComArg | DagParam | None
"""A value, a Jinja template, another task's output or a DAG parameter. None takes the default."""
_STOPPED = "Stopped: Airflow ended the task, as it does when one is cleared, is marked as failed or runs out of time."


class StageOperator(BaseOperator):
    """Returns the artifact's URI, and pushes its summary as the XCom `summary`.

    :param python: The interpreter that runs the stage, in place of the setting of that name. It is not templated.
    :param reuse: None reuses a derived result unless it ran your code. True reuses that too, and False nothing.
    :param allow_unknown_params: Accept keys in the run's configuration that the DAG does not declare.
    :param trusted_arguments: Arguments that count as the author's, although a task of yours computes them.
    """

    SPEC: ClassVar[type[Spec]]
    operator_extra_links = (ResultLink(),)
    ui_color = "#dcebff"

    def __init__(
        self,
        *,
        python: "str | os.PathLike[str] | None" = None,
        reuse: bool | None = None,
        allow_unknown_params: bool = False,
        trusted_arguments: Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.python = python
        self.reuse = reuse
        self.allow_unknown_params = allow_unknown_params
        self.trusted_arguments = trusted_arguments
        self._launcher: Launcher | None = None
        self._named_inputs: dict[str, str] = {}
        self._result: Result | None = None
        self._was_stopped = False
        self.names_in_messages: Mapping[str, str] = {}
        """What the DAG's author calls some arguments, where a task group passes them on under other names."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Give a class that names a spec its constructor. `default_args` and `expand` go by a real signature."""
        super().__init_subclass__(**kwargs)
        if "SPEC" not in vars(cls):
            return
        fields = cls.SPEC.fields_in_order()

        def __init__(self: StageOperator, **kwargs: Any) -> None:
            as_written = {name: kwargs.pop(name, None) for name in fields}
            super(cls, self).__init__(**kwargs)
            self._keep(as_written)
            self._set_up()

        own = [
            Parameter(name, Parameter.KEYWORD_ONLY, default=Parameter.empty if field.is_required() else None)
            for name, field in fields.items()
        ]
        first, last = signature(__init__).parameters.values()
        __init__.__signature__ = Signature([first, *own, last])  # type: ignore[attr-defined]
        cls.__init__ = __init__  # type: ignore[method-assign]
        cls.__doc__, cls.template_fields = cls.__doc__ or cls.SPEC.__doc__, tuple(fields)

    def _set_up(self) -> None:
        """Finish the task's construction."""

    def _keep(self, as_written: dict[str, Any]) -> None:
        """Store the constructor's arguments. Airflow renders the attributes, and leaves the copy as it is."""
        self._as_written = as_written
        for name, value in self._as_written.items():
            setattr(self, name, storable(value))
        for key in self._parameters_for_fractions().values() if self.get_dag() else ():
            as_text_field(self.dag, key)

    def _parameters_for_fractions(self) -> dict[str, str]:
        names, fields = trust.parameter_names(self._as_written), self.SPEC.model_fields
        return {name: key for name, key in names.items() if value_type(fields[name].annotation) in (float, float | str)}

    def execute(self, context: "Context") -> Any:
        try:
            spec, result = self._perform(context)
        except (QuantgateError, OSError) as error:
            failure = from_os_error(error) if isinstance(error, OSError) else error
            failure = QuantgateError(_STOPPED) if self._was_stopped else failure
            message = spelt_for_python(str(failure))
            self._store_failure(context, message)
            message = with_argument_names(message, self.names_in_messages)
            self.log.error("%s", message)
            # Bad input stays bad, so it fails the task with no retry.
            error_class = AirflowFailException if isinstance(failure, InputError) else QuantgateError
            raise error_class(message) from None
        self._result = result
        self._log_result(spec, result)
        if self.do_xcom_push:
            context["ti"].xcom_push("summary", strict_json(result.summary))
        if reason := spec.failure_message(result.summary):
            if self.do_xcom_push:  # A failed task returns nothing, and a notifier may still want the report.
                context["ti"].xcom_push("return_value", result.uri)
            raise AirflowFailException(reason)
        return self._finish(result, context)

    def on_kill(self) -> None:
        self._was_stopped = True
        if self._launcher:
            self._launcher.kill()

    def get_openlineage_facets_on_complete(self, task_instance: Any) -> Any:
        """Tell Airflow's OpenLineage provider what the task read and wrote. It asks after a failure too."""
        from airflow_plugin.operators.lineage import lineage_of

        return lineage_of(self._named_inputs, self._result)

    def _finish(self, result: "Result", context: "Context") -> Any:
        """Return the task's value."""
        return result.uri

    def _defaults(self, settings: "Settings") -> dict[str, Any]:
        """Return the arguments that the deployment's settings supply."""
        return {}

    def _spec_from(self, given: Mapping[str, Any]) -> Spec:
        return self.SPEC.build(given)

    def _perform(self, context: "Context") -> tuple[Spec, "Result"]:
        from airflow_plugin.configuration import configured_store
        from airflow_plugin.core.execution.invocation import Invocation
        from airflow_plugin.core.execution.reporter import Reporter
        from airflow_plugin.core.execution.untrusted import refuse_untrusted
        from airflow_plugin.core.history.dag_results import DagResults

        run = context["dag_run"]
        attempt = self._describe_try(context)
        if not self.allow_unknown_params:
            trust.refuse_unknown_params(run.conf or {}, self.dag)
        store = configured_store(trust.authors_interpreter(self, run.conf or {}))
        dag_results = DagResults(store, self.dag_id)
        dag_results.forget(attempt)

        rendered = {name: _fetched(getattr(self, name)) for name in self.SPEC.model_fields}
        untrusted = trust.untrusted_arguments(self, self._as_written, rendered, run.conf or {})
        untrusted -= set(self.trusted_arguments)
        airflow_run = describe_run(self, run, attempt.map_index)
        spec = self._build_spec(rendered, store, airflow_run)
        for name, key in self._parameters_for_fractions().items():
            refuse_beyond_its_bounds(self, key, getattr(spec, name, None) if rendered[name] else None)
        refuse_untrusted(spec, untrusted, store)  # A run must not choose which connection is read.

        self._named_inputs = spec.inputs()
        invocation = Invocation(
            store,
            Reporter(lambda note: self.log.info(spelt_for_python(note)), self.log.debug),
            reuse=self.reuse,
            untrusted=untrusted,
            authors_values=trust.authors_values(self, {name: self._as_written[name] for name in untrusted}),
            credentials=_credentials_for(spec),
            airflow_run=airflow_run,
            is_in_python=True,
        )
        result = self._run(spec, invocation)
        result = dataclasses.replace(result, summary=spelt_for_python(result.summary))
        dag_results.add(attempt, spec.COMMAND, result, from_the_run=self._deciding_parameters(spec, untrusted))
        return spec, result

    def _run(self, spec: Spec, invocation: "Invocation") -> "Result":
        from airflow_plugin.core.stages.performing import perform

        self._launcher = invocation.launcher
        try:
            return perform(spec, invocation)
        finally:
            self._launcher = None

    def _deciding_parameters(self, spec: Spec, untrusted: set[str]) -> dict[str, str]:
        """Return the form's name for each argument that the run set, and that can change the stage's result."""
        deciding = (untrusted & type(spec).model_fields.keys()) - set(spec.arguments_with(Role.TUNING))
        if getattr(spec, "ignore", None) is None:  # The run named only the codes of other stages.
            deciding.discard("ignore")
        in_the_form = trust.parameter_names(self._as_written)
        return {name: in_the_form.get(name, name) for name in sorted(deciding)}

    def _describe_try(self, context: "Context") -> "TaskTry":
        from airflow_plugin.core.history.dag_results import TaskTry

        instance = context["ti"]
        map_index = -1 if instance.map_index is None else instance.map_index
        return TaskTry(context["dag_run"].run_id, self.task_id, map_index, instance.try_number)

    def _store_failure(self, context: "Context", message: str) -> None:
        """Keep the message for the run's page, with the names that the DAG's form gives the arguments."""
        from airflow_plugin.configuration import configured_store
        from airflow_plugin.core.execution.invocation import Result
        from airflow_plugin.core.history.dag_results import DagResults

        message = with_argument_names(message, {**self.names_in_messages, **trust.parameter_names(self._as_written)})
        with contextlib.suppress(QuantgateError, OSError):  # The store itself may be what failed.
            results = DagResults(configured_store(), self.dag_id)
            results.add(self._describe_try(context), self.SPEC.COMMAND, Result({}), error=message)

    def _build_spec(self, rendered: Mapping[str, Any], store: "Store", airflow_run: "AirflowRun") -> Spec:
        given = {name: value for name, value in rendered.items() if value is not None}
        spec = self._spec_from(self._defaults(store.settings) | given)
        return _with_full_paths(spec, store.settings.roots[0], airflow_run.date)

    def _log_result(self, spec: Spec, result: "Result") -> None:
        from airflow_plugin.core.report.text import summary_rows

        for label, text in summary_rows(spec.COMMAND, result.summary):
            self.log.info("%s: %s", label, text)
        if result.uri:
            self.log.info("%s %s", "reused" if result.reused else "stored", result.uri)


def describe_run(task: Any, run: Any, map_index: int) -> "AirflowRun":
    from airflow_plugin.core.execution.invocation import AirflowRun

    moment = run.logical_date or run.run_after  # A run from the command line or an asset has no logical date.
    date = moment.astimezone(task.dag.timezone).date()
    return AirflowRun(
        task.dag_id,
        run.run_id,
        date,
        run.run_type == "backfill",
        task.task_id,
        map_index,
        getattr(run, "triggering_user_name", None),
    )


def _fetched(value: Any) -> Any:
    """Get a mapped task's outputs in one request. Iterating over them logs an error at their end."""
    return value[:] if isinstance(value, Sequence) else value


def _with_full_paths(spec: Spec, root: str, date: datetime.date | None) -> Spec:
    """Put the run's date in place of `{date}`, and relative paths under the root."""

    def full_path(path: str) -> str:
        path = path.strip().replace("{date}", str(date))  # A path that is pasted into a form often ends in a space.
        return (
            path
            if path.startswith(("/", "~")) or "://" in path or is_mlflow_uri(path)
            else f"{root.rstrip('/')}/{path}"
        )

    paths = {
        name: list(map(full_path, value)) if isinstance(value, list) else full_path(value)
        for name, value in spec.path_arguments().items()
    }
    return spec.model_copy(update=paths)


def _credentials_for(spec: Spec) -> "Credentials":
    """Read the connection that the spec names, itself or through its endpoint."""
    from airflow_plugin.core.documents.endpoint import Credentials
    from airflow_plugin.hooks import TensorFlowServingHook, ssh_login

    if isinstance(spec, TargetSpec) and spec.connection_id:
        return Credentials(ssh=ssh_login(spec.connection_id))
    conn_id = getattr(spec, "conn_id", None)
    endpoint = getattr(spec, "endpoint", None)
    if endpoint and not conn_id:
        conn_id = endpoint.conn_id
    return TensorFlowServingHook(conn_id)._credentials() if conn_id else Credentials()
