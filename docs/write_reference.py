"""Write reference/arguments.md from the specs and the command line. A test keeps the file current."""

import argparse
import typing
from pathlib import Path

from airflow_plugin import operators
from airflow_plugin.cli.arguments import help_of, option_of
from airflow_plugin.cli.main import build_parser
from airflow_plugin.core.base.settings import SETTING_DESCRIPTIONS
from airflow_plugin.core.check_options import OPTIONS_BY_STAGE
from airflow_plugin.core.options.spec import Role, value_type
from airflow_plugin.core.stages.table import SPECS

INTRODUCTION = """# Every operator, command and setting

Generated from the stages' specs by `make docs`.

An operator's argument `some_name` is the command's option `--some-name`, except where the table says otherwise. Every argument can be a Jinja template, another task's output or `dag.param(...)`. Lists can be written `a,b`, and maps `a=b,c=d`. An argument marked *author* never comes from a run's parameters.

An operator returns its artifact's URI, and pushes the XCom `summary`. Every operator also takes:

- `python`: the [interpreter that runs the stage](../how-to/installing.md#run-the-stages-in-another-environment). Commands have `--python`.
- `reuse`: `None` reuses a derived result unless it ran your code, `True` reuses that too, and `False` reuses nothing. Commands have `--reuse` and `--no-reuse`.
- `allow_unknown_params`: accept keys in the run's configuration that the DAG does not declare.
- `trusted_arguments`: the arguments that [count as the author's](airflow.md#what-parameters-can-do), although a task of yours computes them.

Every command takes `--store`, and `--json`, with which a stage prints `{"uri", "reused", "summary"}`. The exit status is 0 when done, 1 when the gate did not pass or the load test was invalid, 2 for bad input, and 3 for anything else.
"""


def kind_of(field):
    kind = value_type(field.annotation)
    if kind == float | str:
        return "number"
    if typing.get_origin(kind) is typing.Literal:
        return ", ".join(f"`{choice}`" for choice in typing.get_args(kind))
    names = {str: "text", int: "integer", float: "number", bool: "yes or no", dict: "map"}
    plain = names.get(typing.get_origin(kind) or kind, kind.__name__.lower())
    if Role.INPUT in field.metadata:
        plain = "paths" if plain == "list" else "path"
    return plain + (", *author*" if Role.AUTHOR in field.metadata else "")


def stage_section(operator):
    spec = operator.SPEC
    command = f" Command: `quantgate {spec.COMMAND}`." if spec.COMMAND in SPECS else ""
    lines = [
        f"## {operator.__name__}",
        "",
        operator.__doc__ + command,
        "",
        "| Argument | Kind | Meaning |",
        "|---|---|---|",
    ]
    return [*lines, *argument_rows(spec.fields_in_order(), has_command=bool(command)), ""]


def argument_rows(fields, has_command=True):
    for name, field in fields.items():
        option = option_of(name)
        usual = option == f"--{name.replace('_', '-')}" or not has_command
        note = "" if usual else f" (`{option}`)" if option else " (operator only)"
        yield f"| `{name}`{note} | {kind_of(field)} | {'Required. ' * field.is_required()}{help_of(field)} |"


def check_section():
    own, *of_stages = OPTIONS_BY_STAGE.items()
    return [
        "## check",
        "",
        "`quantgate check`, `check_model(...)` and `api.check(...)` [go from a model and data to a verdict](../how-to/checking.md). They take these arguments:",
        "",
        "| Argument | Kind | Meaning |",
        "|---|---|---|",
        *argument_rows(own[1]),
        "",
        "They also pass these arguments on to the stages, which are described below:",
        "",
        *(f"- `{stage}`: {', '.join(f'`{name}`' for name in fields)}." for stage, fields in of_stages),
        "",
    ]


def reference():
    order = [*SPECS]
    order.insert(order.index("serve") + 1, "stop")
    lines = [INTRODUCTION, *check_section()]
    for operator in sorted(operators.OPERATORS.values(), key=lambda o: order.index(o.SPEC.COMMAND)):
        lines += stage_section(operator)
    lines += ["## Other commands", "", "| Command | Purpose | Options |", "|---|---|---|"]
    for name, parser in build_parser()[1].parsers.items():
        if name not in (*SPECS, "check"):
            own = [a for a in parser._actions if a.default is not argparse.SUPPRESS]
            options = " ".join(f"`{(a.option_strings or [a.dest.upper()])[0]}`: {a.help}" for a in own)
            lines.append(f"| `{name}` | {parser.description} | {options} |")
    lines += ["", "## Settings", ""]
    lines += [
        "Each is read from `QUANTGATE_NAME`. Tasks and the web pages then look in Airflow's `[quantgate]` section, which the command does not read."
    ]
    lines += [
        "",
        "| Setting | Meaning |",
        "|---|---|",
        *(f"| `{name}` | {text} |" for name, text in SETTING_DESCRIPTIONS.items()),
    ]
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    Path(__file__).parent.joinpath("reference/arguments.md").write_text(reference())
