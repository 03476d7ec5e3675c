"""Example inputs for a model, and whether two models give the same answers to them."""

from collections.abc import Callable

import numpy as np

from airflow_plugin.core.backends.feeding import Feed, one_at_a_time
from airflow_plugin.core.backends.runtime import MissingVariablesError, ModelError, Runtime
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.data.blocks import Array, Arrays, Block, single_samples
from airflow_plugin.core.data.opening import open_dataset
from airflow_plugin.core.data.source import Source, describe_arrays
from airflow_plugin.core.data.sources.synthetic import SyntheticSource, sample_tensors
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.job import Job

_LIKELY_SIZE = 64
_INDEX_TYPES = ("int32", "int64")
SAMPLES_COMPARED = 4
_MAX_RELATIVE_ERROR = 0.01
"""Rounding in float32 gives about 0.00001, and a model that computes in float16 about 0.001."""
_NEGLIGIBLE_ERROR = 1e-5
_REPEATS = 12
"""Enough to tell a random source, even one that only tosses a coin."""


def example_inputs(runtime: Runtime, job: Job) -> Arrays | None:
    """Take the first sample of the stage's dataset, or make one up. None if the inputs' size or content is open."""
    if "dataset" not in job.inputs:
        return made_up_inputs(runtime)
    return first_call(runtime, open_dataset(job.inputs["dataset"], job.note, runtime.inputs, runtime.card))


def example_samples(runtime: Runtime, count: int, job: Job) -> Source:
    """Return the stage's dataset, or else made-up samples."""
    if "dataset" in job.inputs:
        return open_dataset(job.inputs["dataset"], job.note, runtime.inputs, runtime.card)
    return SyntheticSource(sample_tensors(with_likely_sizes(runtime.inputs)), count, value_range=(0, 1))


def with_likely_sizes(inputs: list[Tensor]) -> list[Tensor]:
    """Put a guess in place of each size that is open, other than the batch's."""

    def guessed(shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:1], *(_LIKELY_SIZE if size < 0 else size for size in shape[1:]))

    return [tensor.model_copy(update={"shape": guessed(tensor.shape)}) if tensor.shape else tensor for tensor in inputs]


def likely_inputs(runtime: Runtime) -> Arrays:
    return first_call(
        runtime, SyntheticSource(sample_tensors(with_likely_sizes(runtime.inputs)), 1, value_range=(0, 1))
    )


def made_up_inputs(runtime: Runtime) -> Arrays | None:
    try:
        tensors = sample_tensors(runtime.inputs)
    except InputError:
        return None
    return first_call(runtime, SyntheticSource(tensors, 1, value_range=(0, 1)))


def answers_made_up_inputs(runtime: Runtime, inputs: Arrays, note: Callable[[str], None]) -> bool:
    """Run the model on them. A failure is raised, unless a made-up integer, such as an index, can be its cause."""
    try:
        runtime.run(inputs)
    except ModelError as error:
        if isinstance(error, MissingVariablesError) or not any(
            array.dtype.name in _INDEX_TYPES for array in inputs.values()
        ):
            raise
        note(f"the model was not shown to run, since it refuses made-up integers: {error}")
        return False
    return True


def first_call(runtime: Runtime, source: Source, input_map: dict[str, str] | None = None) -> Arrays:
    feed = Feed(runtime.inputs, source.description.tensors, input_map)
    return one_at_a_time(runtime, feed.has_batch_axis).call_inputs(feed.convert(source.first_sample().arrays), 0)


class CannotCompareError(Exception):
    """Nothing can be said of the export, for the reason in the message."""


def find_difference(source: Runtime, exported: Runtime, samples: Source) -> str | None:
    """Say how the exported model's answers differ from the source's, or return None if they do not."""
    for sample in single_samples(samples.head(SAMPLES_COMPARED)):
        try:
            expected, actual = _answers(source, sample), _answers(exported, sample)
        except InputError as error:
            raise CannotCompareError(str(error)) from None
        if difference := first_difference(expected, actual):
            if any(first_difference(expected, _answers(source, sample)) for _ in range(_REPEATS)):
                raise CannotCompareError(
                    "the source answers the same input differently each time. "
                    "If it has random layers that were saved in training mode, give the .keras file instead"
                )
            return difference
    return None


def _answers(runtime: Runtime, sample: Block) -> Arrays:
    feed = Feed(runtime.inputs, describe_arrays(sample))
    return one_at_a_time(runtime, feed.has_batch_axis).run(runtime, feed.convert(sample.arrays))[0]


def first_difference(expected: Arrays, actual: Arrays) -> str | None:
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
