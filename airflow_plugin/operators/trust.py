"""Which of a task's arguments came from whoever triggered the run.

An argument is the trigger's if it reads a parameter that the run overrides, or anything else that a trigger sets.
Once a run overrides any parameter, so is every value that the author's own code computes, since its way there cannot
be followed. `core.execution.untrusted` limits what such an argument may name.
"""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from airflow.sdk import XComArg
from airflow.sdk.definitions.param import DagParam
from jinja2 import Environment, TemplateSyntaxError, nodes

from airflow_plugin.core.base.errors import InputError, did_you_mean, quoted

_SET_BY_THE_TRIGGER = {"conf", "run_id", "note", "partition_key", "triggering_asset_events"}
_REACHING_OTHER_TASKS = {"ti", "task_instance", "task", "dag", "dag_run", "var", "inlet_events"}
_JINJA = Environment(extensions=["jinja2.ext.do", "jinja2.ext.loopcontrols"])


def refuse_unknown_params(conf: Mapping[str, Any], dag: Any) -> None:
    """Refuse a misspelt key in the run's configuration. Airflow accepts it, and the run would pass on the default."""
    if not dag.params:
        return
    declared = list(dag.params)
    for task in dag.tasks:
        declared += [key for key in task.params or () if key not in declared]
    for key in conf:
        if key not in declared:
            hint = did_you_mean(key, declared) or f"; it has {quoted(declared, 40)}"
            raise InputError(f'the run sets "{key}", which is no parameter of this DAG{hint}')


def untrusted_arguments(
    task: Any, as_written: Mapping[str, Any], rendered: Mapping[str, Any], conf: Mapping[str, Any]
) -> set[str]:
    """Return the names of the task's arguments whose values the trigger may have chosen."""
    overridden = {key: value for key, value in conf.items() if not _is_the_default(key, value, task)}
    expanded = _expanded_arguments(task)
    names = {name for name in rendered if _came_from_the_run(expanded.get(name, as_written[name]), overridden)}
    if str(rendered.get("pipeline")).startswith(f"{task.dag_id}."):  # These pipelines are this DAG's own.
        names.discard("pipeline")
    return names


def authors_interpreter(task: Any, conf: Mapping[str, Any]) -> str | None:
    """Return the task's `python`. It runs as a program, so nothing that a trigger can steer may name it."""
    if task.python is None:
        return None
    source = _expanded_arguments(task).get("python", task.python)
    overridden = {key: value for key, value in conf.items() if not _is_the_default(key, value, task)}
    if not isinstance(task.python, str | os.PathLike) or _came_from_the_run(source, overridden):
        raise InputError(
            "python is for the DAG's author to set, as a plain path; it cannot come from a run's parameters"
        )
    return os.fspath(task.python)


def parameter_names(as_written: Mapping[str, Any]) -> dict[str, str]:
    """Return the parameter's name for each argument that is just one parameter."""
    names = {}
    for name, written in as_written.items():
        if isinstance(written, DagParam):
            names[name] = written._name
        elif isinstance(written, str):
            match _parsed(written).body:
                case [nodes.Output(nodes=[nodes.Getattr() | nodes.Getitem() as only])] if key := _parameter_read_by(
                    only
                ):
                    names[name] = key
    return names


def authors_values(task: Any, as_written: Mapping[str, Any]) -> dict[str, Any]:
    """Return the author's default for each argument that is just one parameter, where that default is known."""
    params = {name: _authors_param(key, task) for name, key in parameter_names(as_written).items()}
    return {name: param.value for name, param in params.items() if param is not None}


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
    return param is not None and value in (param.value, str(param.value))  # A text field gives a number as text.


def _expanded_arguments(task: Any) -> dict[str, Any]:
    """Return what each argument of a mapped task was expanded over. The running task has only its own value of it."""
    definition = task.dag.get_task(task.task_id)
    if not hasattr(definition, "expand_input"):
        return {}
    source = definition.expand_input.value
    if isinstance(source, Mapping):
        return dict(source)
    # With `expand_kwargs`, any argument that is set may come from its source, which overrides `.partial()`.
    fixed = definition.partial_kwargs
    given = task._as_written | {"python": task.python}
    return {name: [source, fixed.get(name)] for name, value in given.items() if value is not fixed.get(name)}


def _came_from_the_run(as_written: Any, overridden: Mapping[str, Any]) -> bool:
    return any(_reads_the_run(part, overridden) or (overridden and _is_computed(part)) for part in _leaves(as_written))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple | set):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _parsed(part: Any) -> nodes.Template:
    """What only the DAG's own extensions of Jinja can parse is taken to read everything."""
    try:
        return _JINJA.parse("" if _is_set_at_run_time(part) else str(part))
    except TemplateSyntaxError:
        return _JINJA.parse("{{ dag_run.conf }}")


def _words_in(node: nodes.Node) -> list[str]:
    """Return the names and attributes that a template uses, and its texts, which may name one too."""
    found = node.find_all((nodes.Name, nodes.Getattr, nodes.Const))
    spelt = (getattr(each, field) for each in found for field in ("name", "attr", "value") if field in each.fields)
    return re.findall(r"\w+", " ".join(map(str, spelt)))


def _parameter_read_by(node: nodes.Node) -> str | None:
    """Return NAME for `params.NAME`, `params["NAME"]` and `params.get("NAME")`."""
    match node:
        case (
            nodes.Getattr(node=nodes.Name(name="params"), attr=name)
            | nodes.Getitem(node=nodes.Name(name="params"), arg=nodes.Const(value=name))
            | nodes.Call(
                node=nodes.Getattr(node=nodes.Name(name="params"), attr="get"), args=[nodes.Const(value=name), *_]
            )
        ) if not hasattr(dict, str(name)):  # A method, such as `copy`, reaches every parameter.
            return str(name)
    return None


def _reads_the_run(part: Any, overridden: Mapping[str, Any]) -> bool:
    """Tell whether the part visibly reads an overridden parameter, or anything else that the trigger sets."""
    if isinstance(part, DagParam):
        return part._name in overridden
    words = _words_in(template := _parsed(part))
    names = list(filter(None, map(_parameter_read_by, template.find_all(nodes.Node))))
    may_read_all = words.count("params") > len(names)
    return bool(_SET_BY_THE_TRIGGER.intersection(words) or (overridden if may_read_all else overridden.keys() & names))


def _is_computed(part: Any) -> bool:
    """Tell whether the part gets its value at run time, by a way that cannot be followed from here."""
    if isinstance(part, DagParam):
        return False
    if isinstance(part, XComArg):
        return not _is_from_quantgate(part)  # Such a task has checked its own arguments.
    return _is_set_at_run_time(part) or not _REACHING_OTHER_TASKS.isdisjoint(_words_in(_parsed(part)))


def _is_set_at_run_time(part: Any) -> bool:
    """Tell a function, or one of Airflow's references, such as the argument of a mapped task group."""
    return callable(part) or hasattr(part, "iter_references")


def _is_from_quantgate(output: XComArg) -> bool:
    # A mapped task is not an instance of its operator's class, but names it.
    classes = [getattr(task, "operator_class", type(task)) for task, _ in output.iter_references()]
    is_unchanged = hasattr(output, "operator")  # `.map()` passes it through the author's function.
    return is_unchanged and all(isinstance(kind, type) and hasattr(kind, "SPEC") for kind in classes)
