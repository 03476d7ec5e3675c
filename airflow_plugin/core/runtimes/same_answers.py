"""Comparing an exported model with its source on a few samples. A converter that goes wrong rarely says so."""

import numpy as np

from airflow_plugin.core.data.blocks import Array, Arrays, Block, single_samples
from airflow_plugin.core.data.source import Source, describe_arrays
from airflow_plugin.core.runtimes.batching import one_at_a_time
from airflow_plugin.core.runtimes.feeding import Feed
from airflow_plugin.core.runtimes.runtime import Runtime
from airflow_plugin.core.wording.errors import InputError

SAMPLES_COMPARED = 4
_MAX_RELATIVE_ERROR = 0.01
"""Rounding in float32 gives about 0.00001, and a model that computes in float16 about 0.001."""
_NEGLIGIBLE_ERROR = 1e-5
_REPEATS = 12
"""Enough to tell a random source, even one that only tosses a coin."""


class CannotCompareError(Exception):
    """Nothing can be said of the export, for the reason in the message."""


def find_difference(source: Runtime, exported: Runtime, samples: Source) -> str | None:
    """Say how the exported model's answers differ from the source's, or return None if they do not."""
    for sample in single_samples(samples.head(SAMPLES_COMPARED)):
        try:
            expected, actual = _answers(source, sample), _answers(exported, sample)
        except InputError as error:
            raise CannotCompareError(str(error)) from None
        if difference := _first_difference(expected, actual):
            if any(_first_difference(expected, _answers(source, sample)) for _ in range(_REPEATS)):
                raise CannotCompareError(
                    "the source answers the same input differently each time. "
                    "If it has random layers that were saved in training mode, give the .keras file instead"
                )
            return difference
    return None


def _answers(runtime: Runtime, sample: Block) -> Arrays:
    feed = Feed(runtime.inputs, describe_arrays(sample))
    return one_at_a_time(runtime, feed.has_batch_axis).run(runtime, feed.convert(sample.arrays))[0]


def _first_difference(expected: Arrays, actual: Arrays) -> str | None:
    """Compare the float outputs. Integer ones, such as the indices of a sort, may rightly differ at a tie."""
    for name, values in expected.items():
        if values.dtype.kind != "f":
            continue
        # Converters rename outputs that have no names of their own, so such a one may be any of its size.
        partners = [actual[name]] if name in actual and not name.startswith("output_") else list(actual.values())
        errors = [_relative_error(values, partner) for partner in partners if partner.size == values.size]
        if not errors:
            return f'it lacks the output "{name}" of {list(values.shape[1:])}'
        if min(errors) > _MAX_RELATIVE_ERROR:
            return f'its output "{name}" is off by {min(errors):.0%}'
    return None


def _relative_error(expected: Array, actual: Array) -> float:
    expected, actual = (array.astype(np.float64).ravel() for array in (expected, actual))
    is_finite = np.isfinite(expected)
    errors = np.nan_to_num(actual[is_finite] - expected[is_finite], nan=np.inf, posinf=np.inf, neginf=np.inf)
    if np.abs(errors).max(initial=0) <= _NEGLIGIBLE_ERROR:
        return 0
    return float(np.linalg.norm(errors) / max(float(np.linalg.norm(expected[is_finite])), _NEGLIGIBLE_ERROR))
