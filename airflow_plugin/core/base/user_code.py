"""Functions that a DAG's author names as `module:function`."""

import importlib
import os
import re
import sys
import traceback
from collections.abc import Callable
from functools import reduce
from typing import Any

from airflow_plugin.core.base.errors import InputError, first_line


def names_function(text: str) -> bool:
    """Tell whether `text` is `module:function` rather than a path."""
    return bool(re.fullmatch(r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*", text)) and not os.path.exists(text)


def load_function(name: str) -> Callable[..., Any]:
    """Import the function. What it raises is reported as bad input, with the last line in its own file."""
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
            frames = traceback.extract_tb(error.__traceback__)
            own_frames = [frame for frame in frames if frame.filename == getattr(sys.modules[module], "__file__", None)]
            frame = (own_frames or frames)[-1]
            raise InputError(
                f'"{name}" raised {type(error).__name__} at {frame.filename}:{frame.lineno}: {first_line(error)}'
            ) from error

    return call
