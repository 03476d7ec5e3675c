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
    if typing.get_origin(annotation) is Annotated:
        annotation = typing.get_args(annotation)[0]
    return annotation


def parse_argument(name: str, value: Any, annotation: Any) -> Any:
    """Bring a value close enough to the argument's type for pydantic to validate it. None means "not given"."""
    target_type = value_type(annotation)
    is_airflow_object_storage_path = hasattr(value, "protocol")
    if isinstance(value, os.PathLike) or is_airflow_object_storage_path:
        return str(value)
    if isinstance(value, str):
        return _parse_text(value, target_type)
    if isinstance(value, bool) and target_type in (int, float):
        raise InputError(f"{name} is {value}, but a number is needed")
    if typing.get_origin(target_type) is list:
        if isinstance(value, int | float):
            return [value]
        if hasattr(value, "__iter__") and not isinstance(value, Mapping):
            return list(value)
    return value


def _parse_text(value: str, target_type: Any) -> Any:
    """Read JSON, a Python literal as Jinja renders it, `a,b` for a list, or `a=b,c=d` for a map."""
    text = value.strip()
    container_type = typing.get_origin(target_type)
    if text in ("", "None"):
        return None
    is_structured = container_type in (list, dict) or (
        isinstance(target_type, type) and issubclass(target_type, BaseModel)
    )
    if is_structured and text[0] in "[({":
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError):
                return parse(text)
    items = [item.strip() for item in text.split(",")]
    if container_type is dict and all("=" in item for item in items):
        pairs = [item.split("=", 1) for item in items]
        return {key.strip(): entry.strip() for key, entry in pairs}
    if container_type is list:
        return items
    return value  # Plain text keeps its spaces, which can be part of a path or a name.
