"""Wording TensorFlow's failures. It raises many types, each with pages of text, for a model that it cannot handle."""

import contextlib
import io
import re
import warnings
from collections.abc import Iterator

import tensorflow as tf

from airflow_plugin.core.base.errors import InputError, QuantgateError, first_line, quoted

_LOOP_REMEDY = (
    "it has a loop, such as an LSTM's or a GRU's, which LiteRT takes only if it was saved at a fixed batch size. "
    "Give the .keras or .h5 file in place of a SavedModel, or save the model again with batch_size=1 in its Input, "
    "or with unroll=True in its recurrent layers"
)


@contextlib.contextmanager
def explaining(action: str) -> Iterator[None]:
    """Turn a failure within the block into one line."""
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    except (QuantgateError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, tf.errors.ResourceExhaustedError) or getattr(error, "errno", None):
            raise QuantgateError(f"cannot {action}: {first_line(error)}") from None
        raise InputError(f"cannot {action}: {_cause(error)}") from None


def _cause(error: Exception) -> str:
    if names := sorted(set(re.findall(r"'tf\.(\w+)' op is neither a custom op nor a flex op", str(error)))):
        return f"LiteRT has no built-in operator for {quoted(names)}"
    if "TensorList" in str(error):
        return _LOOP_REMEDY
    # The converter puts a long trace of locations before what went wrong.
    after_locations = re.search(r"error: loc\(.*\): (.+)", str(error))
    return after_locations[1][:400] if after_locations else first_line(error)
