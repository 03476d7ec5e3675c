"""Reading an argument in the loose forms that Jinja, Airflow's form and the command line give it."""

import ast
import contextlib
import json
import os
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel

from airflow_plugin.core.wording.errors import InputError


def value_type(annotation: Any) -> Any:
    """Return an argument's type without its `| None` and its constraints."""
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        annotation = next(option for option in typing.get_args(annotation) if option is not type(None))
    return typing.get_args(annotation)[0] if typing.get_origin(annotation) is Annotated else annotation


def parse_argument(name: str, value: Any, annotation: Any) -> Any:
    """Bring a value close enough to the argument's type for pydantic to validate it. None means "not given"."""
    wanted = value_type(annotation)
    if isinstance(value, os.PathLike) or hasattr(value, "protocol"):  # The latter is Airflow's ObjectStoragePath.
        return str(value)
    if isinstance(value, str):
        return _parse_text(value, wanted)
    if isinstance(value, bool) and wanted in (int, float):
        raise InputError(f"{name} is {value}, but a number is needed")
    if typing.get_origin(wanted) is list:
        if isinstance(value, int | float):
            return [value]
        if hasattr(value, "__iter__") and not isinstance(value, Mapping):
            return list(value)
    return value


def _parse_text(value: str, wanted: Any) -> Any:
    """Read JSON, a Python literal as Jinja renders it, `a,b` for a list, or `a=b,c=d` for a map."""
    text, container = value.strip(), typing.get_origin(wanted)
    if text in ("", "None"):
        return None
    is_structured = container in (list, dict) or (isinstance(wanted, type) and issubclass(wanted, BaseModel))
    if is_structured and text[0] in "[({":
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError):
                return parse(text)
    items = [item.strip() for item in text.split(",")]
    if container is dict and all("=" in item for item in items):
        pairs = [item.split("=", 1) for item in items]
        return {key.strip(): entry.strip() for key, entry in pairs}
    return items if container is list else value
