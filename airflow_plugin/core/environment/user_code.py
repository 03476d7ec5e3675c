"""Functions that a DAG's author names as `module:function`."""

import importlib
import os
import re
import traceback
from collections.abc import Callable
from functools import reduce
from typing import Any

from airflow_plugin.core.wording.errors import InputError, first_line


def names_function(text: str) -> bool:
    """Tell whether `text` is `module:function` rather than a path."""
    return bool(re.fullmatch(r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*", text)) and not os.path.exists(text)


def load_function(name: str) -> Callable[..., Any]:
    """Import the function. What it raises is reported as bad input, with the line that raised."""
    module, _, attribute = name.partition(":")
    try:
        function: Any = reduce(getattr, attribute.split("."), importlib.import_module(module))
    except Exception as error:
        raise InputError(
            f'cannot import "{name}": {first_line(error)}; put the module in the DAG folder or on PYTHONPATH'
        ) from error

    def call(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise InputError(
                f'"{name}" raised {type(error).__name__} at {frame.filename}:{frame.lineno}: {first_line(error)}'
            ) from error

    return call
