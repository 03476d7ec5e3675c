"""Which of a task's arguments came from whoever triggered the run."""

import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from airflow.sdk import XComArg
from airflow.sdk.definitions.param import DagParam

from airflow_plugin.core.wording.errors import InputError, quoted

_SET_BY_THE_TRIGGER = re.compile(r"\b(conf|run_id|note|partition_key|triggering_asset_events)\b")
_PARAM = re.compile(r"""\bparams\b(?:\.get\(\s*["'](\w+)|\.(?!items\b|values\b|get\b)(\w+)|\[\s*["'](\w+)["']\s*\])?""")


def refuse_unknown_params(conf: Mapping[str, Any], dag: Any) -> None:
    """Airflow accepts a misspelt key, and the run would then pass on the default."""
    declared = list(dict.fromkeys(key for owner in (dag, *dag.tasks) for key in owner.params or ()))
    for key in conf:
        if dag.params and key not in declared:
            close = get_close_matches(key, declared, 1)
            hint = f'did you mean "{close[0]}"?' if close else f"it has {quoted(declared, 40)}"
            raise InputError(f'the run sets "{key}", which is no parameter of this DAG; {hint}')


def overridden_params(conf: Mapping[str, Any], task: Any) -> dict[str, Any]:
    """The run's values that differ from the author's defaults. The trigger form sends the defaults too.

    Airflow writes the run's values into the task's copy of each Param, or, where it has none, into the DAG's.
    """
    dag_params = task.dag.params

    def is_default(key: str) -> bool:
        copied = (
            key in dag_params and key in task.params and task.params.get_param(key) is not dag_params.get_param(key)
        )
        return copied and bool(dag_params.get_param(key).value == conf[key])

    return {key: value for key, value in conf.items() if not is_default(key)}


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple | set):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def came_from_the_run(written: Any, rendered: Any, overridden: Mapping[str, Any], mapped: bool) -> bool:
    """`written` is the argument as the DAG's file has it. A mapped task has lost that for expanded values."""
    computed = mapped
    for leaf in _leaves(written):
        if isinstance(leaf, DagParam):
            if leaf._name in overridden:
                return True
        elif isinstance(leaf, XComArg):
            if not all(_is_ours(operator) for operator, _ in leaf.iter_references()):
                computed = True
            elif leaf is written:
                return False
        elif callable(leaf):
            computed = True
        elif code := " ".join(re.findall(r"\{[{%].*?[}%]\}", str(leaf), re.DOTALL)):
            names = ["".join(groups) for groups in _PARAM.findall(code)]
            if _SET_BY_THE_TRIGGER.search(code) or any(name in overridden if name else overridden for name in names):
                return True
            computed = True
    # Through another task, a parameter can only be recognised by its text.
    texts = [leaf.strip() for leaf in _leaves(overridden) if isinstance(leaf, str) and leaf.strip()]
    return computed and any(text in str(leaf) for leaf in _leaves(rendered) for text in texts)


def _is_ours(operator: Any) -> bool:
    kind = getattr(operator, "operator_class", type(operator))
    return isinstance(kind, type) and hasattr(kind, "SPEC")
