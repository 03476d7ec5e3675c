"""A command's options, made from its spec."""

import argparse
import shlex
import typing
from collections.abc import Mapping
from typing import Any

from pydantic.fields import FieldInfo

from airflow_plugin.core.base.wording import flag_of
from airflow_plugin.core.options.spec import Role, Spec, value_type

_IN_AIRFLOW_ONLY = ("conn_id", "endpoint", "lease_seconds", "enabled", "already_quantized")
"""Connections and endpoints come from Airflow, and a server in the foreground lives as long as its command. Only a
DAG needs to turn a step off, or to be sure of a file that nobody looks at."""

_SHORT_NAMES = {"duration_seconds": "--duration"}


def option_of(argument: str) -> str | None:
    """Return the option that sets a spec's argument, or None if the command line has none."""
    if argument in _IN_AIRFLOW_ONLY:
        return None
    return _SHORT_NAMES.get(argument, flag_of(argument))


def help_of(field: FieldInfo) -> str:
    if field.is_required() or field.default is None or field.default is False:
        return str(field.description)
    if field.default is True:
        return f"{field.description} Default: on."
    default = f"{field.default:g}" if isinstance(field.default, float) else field.default
    return f"{field.description} Default: {default}."


def add_options(parser: argparse._ActionsContainer, fields: Mapping[str, FieldInfo]) -> None:
    for name, field in fields.items():
        if option := option_of(name):
            help_text = help_of(field).replace("%", "%%")
            parser.add_argument(option, dest=name, help=help_text, required=field.is_required(), **_syntax(name, field))


def add_python_option(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--python", metavar="PATH", help="The interpreter that runs the stages. Default: this one.")


def add_reuse_option(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--reuse",
        action=argparse.BooleanOptionalAction,
        help="Reuse even a result that ran your code, or reuse nothing.",
    )


def add_verbose_option(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--verbose", action="store_true", help="Show what the libraries print.")


def _syntax(name: str, field: FieldInfo) -> dict[str, Any]:
    """Return how argparse should read the option. Values stay text, for the spec to validate."""
    kind = value_type(field.annotation)
    origin = typing.get_origin(kind)
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction if field.default else "store_true", "default": None}
    if origin is typing.Literal:
        choices = typing.get_args(kind)
        return {"metavar": "|".join(choices) if len(choices) < 7 else "NAME"}
    if Role.INPUT in field.metadata:
        return {"metavar": "PATH", "nargs": "+" if origin is list else None}
    if name == "command":
        return {"metavar": "'PROGRAM ARGUMENTS'", "type": shlex.split}
    if origin in (list, dict):
        return {"metavar": "A,B" if origin is list else "A=B", "nargs": "+", "action": "extend"}
    return {"metavar": {int: "N", float: "X"}.get(kind, "TEXT")}


def values_from(arguments: argparse.Namespace, fields: Mapping[str, FieldInfo]) -> dict[str, Any]:
    values = {}
    for name, field in fields.items():
        value = getattr(arguments, name, None)
        # `--keep-float a,b c` names three layers, but a comma in a path or a command is part of it.
        may_hold_commas = name == "command" or Role.INPUT in field.metadata
        values[name] = ",".join(value) if isinstance(value, list) and not may_hold_commas else value
    return values


def spec_from(arguments: argparse.Namespace, spec_class: type[Spec]) -> Spec:
    return spec_class.build(values_from(arguments, spec_class.model_fields))
