"""Which of a task's arguments came from whoever triggered the run.

In `source="{{ params.data }}"`, the path is the author's while the run keeps the default of `data`, and the
trigger's once the run overrides it. `core.execution.untrusted` limits what such an argument may name.
"""

import itertools
import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from airflow.sdk import XComArg
from airflow.sdk.definitions.param import DagParam

from airflow_plugin.core.wording.errors import InputError, quoted

_JINJA_CODE = re.compile(r"\{[{%].*?[}%]\}", re.DOTALL)
_JUST_A_PARAM = re.compile(r"""\{\{\s*params(?:\.(\w+)|\[["'](\w+)["']\])\s*\}\}""")
_SET_BY_THE_TRIGGER = re.compile(r"\b(conf|run_id|note|partition_key|triggering_asset_events)\b")
_USE_OF_PARAMS = re.compile(
    r"""\bparams\b(?:
          \.get\(\s*["'](\w+)                   # params.get("name")
        | \.(?!items\b|values\b|get\b)(\w+)     # params.name
        | \[\s*["'](\w+)["']\s*\]               # params["name"]
    )?                                          # Any other use has no name, and may read them all.
    """,
    re.VERBOSE,
)


def refuse_unknown_params(conf: Mapping[str, Any], dag: Any) -> None:
    """Refuse a misspelt key in the run's configuration. Airflow accepts it, and the run would pass on the default."""
    if not dag.params:
        return
    declared = list(dag.params)
    for task in dag.tasks:
        declared += [key for key in task.params or () if key not in declared]
    for key in conf:
        if key not in declared:
            similar = get_close_matches(key, declared, 1)
            hint = f'did you mean "{similar[0]}"?' if similar else f"it has {quoted(declared, 40)}"
            raise InputError(f'the run sets "{key}", which is no parameter of this DAG; {hint}')


def untrusted_arguments(
    task: Any, as_written: Mapping[str, Any], rendered: Mapping[str, Any], conf: Mapping[str, Any], is_mapped: bool
) -> set[str]:
    """Return the names of the task's arguments whose values the trigger may have chosen."""
    overridden = {key: value for key, value in conf.items() if not _is_the_default(key, value, task)}
    names = {name for name in rendered if came_from_the_run(as_written[name], rendered[name], overridden, is_mapped)}
    if str(rendered.get("pipeline")).startswith(f"{task.dag_id}."):  # These pipelines are this DAG's own.
        names.discard("pipeline")
    return names


def authors_values(task: Any, as_written: Mapping[str, Any]) -> dict[str, Any]:
    """Return the author's default for each argument that is just one parameter, where that default is known."""
    values = {}
    for name, written in as_written.items():
        template = _JUST_A_PARAM.fullmatch(written) if isinstance(written, str) else None
        key = written._name if isinstance(written, DagParam) else template and (template[1] or template[2])
        if key and (param := _authors_param(key, task)):
            values[name] = param.value
    return values


def _authors_param(key: str, task: Any) -> Any:
    """Return the Param with the author's default, or None if that is lost.

    Airflow writes the run's value into the task's copy of the Param. Where the task has no copy, it overwrites the
    DAG's own, and the default can no longer be known.
    """
    if key not in task.dag.params or key not in task.params:
        return None
    dag_param = task.dag.params.get_param(key)
    return None if task.params.get_param(key) is dag_param else dag_param


def _is_the_default(key: str, value: Any, task: Any) -> bool:
    """Tell whether the run only repeats the author's default, as the trigger form does for every field."""
    param = _authors_param(key, task)
    return param is not None and bool(param.value == value)


def came_from_the_run(as_written: Any, rendered: Any, overridden: Mapping[str, Any], is_mapped: bool) -> bool:
    """Judge one argument, from the form that it has in the DAG's file and the value that it got."""
    if isinstance(as_written, XComArg) and _is_from_quantgate(as_written):
        return False  # That task has checked its own arguments.
    parts = list(_leaves(as_written))
    if any(_reads_the_run(part, overridden) for part in parts):
        return True
    # A mapped task has lost the written form of the values that it was expanded with.
    is_computed = is_mapped or any(map(_is_computed, parts))
    return is_computed and _holds_text_of(rendered, overridden)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple | set):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _jinja_code(part: Any) -> str:
    if isinstance(part, DagParam | XComArg) or callable(part):
        return ""
    return " ".join(_JINJA_CODE.findall(str(part)))


def _reads_the_run(part: Any, overridden: Mapping[str, Any]) -> bool:
    """Tell whether the part visibly reads an overridden parameter, or anything else that the trigger sets."""
    if isinstance(part, DagParam):
        return part._name in overridden
    code = _jinja_code(part)
    if _SET_BY_THE_TRIGGER.search(code):
        return True
    names = {"".join(groups) for groups in _USE_OF_PARAMS.findall(code)}
    may_read_all = "" in names
    return bool(overridden) if may_read_all else not names.isdisjoint(overridden)


def _is_computed(part: Any) -> bool:
    """Tell whether the part gets its value at run time, by a way that cannot be followed from here."""
    if isinstance(part, XComArg):
        return not _is_from_quantgate(part)
    return callable(part) or bool(_jinja_code(part))


def _holds_text_of(rendered: Any, overridden: Mapping[str, Any]) -> bool:
    """Look for a parameter's text, which is the only trace that it leaves after passing through another task."""
    texts = [leaf.strip() for leaf in _leaves(overridden) if isinstance(leaf, str) and leaf.strip()]
    rendered_texts = [str(leaf) for leaf in _leaves(rendered)]
    return any(text in rendered_text for text, rendered_text in itertools.product(texts, rendered_texts))


def _is_from_quantgate(output: XComArg) -> bool:
    # A mapped task is not an instance of its operator's class, but names it.
    classes = [getattr(task, "operator_class", type(task)) for task, _ in output.iter_references()]
    return all(isinstance(operator_class, type) and hasattr(operator_class, "SPEC") for operator_class in classes)
