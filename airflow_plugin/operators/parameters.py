"""A DAG's parameters, in a form that every supported Airflow can store, and that its trigger form reads rightly."""

import operator
from typing import Any

from airflow.sdk.definitions.param import DagParam

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.options.limits import amount_of

_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}


class _StorableDagParam(DagParam):
    def __repr__(self) -> str:
        """Airflow stores the arguments of `.partial()` as their text, and a DagParam's holds its address in memory.

        Every parse would then give a new version of the DAG.
        """
        return f"DagParam({self._name!r})"

    def serialize(self) -> dict[str, Any]:
        """Airflow 3.1 cannot send the marker of a missing default, and then drops the DAG with no import error."""
        return {"dag_id": self.current_dag.dag_id, "name": self._name}


def storable(value: Any) -> Any:
    if not isinstance(value, DagParam):
        return value
    parameter = _StorableDagParam(value.current_dag, value._name)
    parameter._default = value._default
    return parameter


def as_text_field(dag: Any, key: str) -> None:
    """Have the trigger form pass on what is typed into a parameter for a fraction, and still let programs send numbers.

    Airflow's fields for a number, and for one of several types, rewrite their text at each key, so that 0.005 becomes
    5. A parameter that lists examples gets the field of its first type, which for text is a plain one.
    """
    for params in (dag.params, *(task.params for task in dag.tasks)):  # Each task has a copy, which validates a run.
        if key in params and not {"enum", "const"} & (schema := params.get_param(key).schema).keys():
            types = schema.get("type", ["null"])
            may_be_empty = ["null"] * ("null" in types)
            schema.update(type=[*may_be_empty, "string", "number"], examples=schema.get("examples", []))


def refuse_beyond_its_bounds(task: Any, key: str, value: float | str | None) -> None:
    """A schema's bounds do not apply to text, so hold the number that was typed to them."""
    schema = task.params.get_param(key).schema if value is not None and key in task.params else {}
    for bound, holds in _BOUNDS.items():
        if value is not None and bound in schema:
            number = amount_of(value) if isinstance(value, str) else value
            if not holds(number, schema[bound]):
                raise InputError(f"{key} is {number:g}, but the DAG gives it the {bound} {schema[bound]:g}")
