"""Inputs for one call of a model: to prove that it runs, to warm a server up, or to trace it."""

from collections.abc import Callable

from airflow_plugin.core.data.blocks import Arrays
from airflow_plugin.core.data.opening import open_dataset
from airflow_plugin.core.data.source import Source
from airflow_plugin.core.data.synthetic import SyntheticSource, sample_tensors
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.runtimes.batching import one_at_a_time
from airflow_plugin.core.runtimes.feeding import Feed
from airflow_plugin.core.runtimes.runtime import ModelError, Runtime
from airflow_plugin.core.wording.errors import InputError

_LIKELY_SIZE = 64
_INDEX_TYPES = ("int32", "int64")


def example_inputs(runtime: Runtime, job: Job) -> Arrays | None:
    """Take the first sample of the stage's dataset, or make one up. None if the inputs' size or content is open."""
    if "dataset" not in job.inputs:
        return made_up_inputs(runtime)
    return _first_call(runtime, open_dataset(job.inputs["dataset"], job.note, runtime.inputs, runtime.card))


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
    return _first_call(
        runtime, SyntheticSource(sample_tensors(with_likely_sizes(runtime.inputs)), 1, value_range=(0, 1))
    )


def made_up_inputs(runtime: Runtime) -> Arrays | None:
    try:
        tensors = sample_tensors(runtime.inputs)
    except InputError:
        return None
    return _first_call(runtime, SyntheticSource(tensors, 1, value_range=(0, 1)))


def answers_made_up_inputs(runtime: Runtime, inputs: Arrays, note: Callable[[str], None]) -> bool:
    """Run the model on them. A failure is raised, unless a made-up integer, such as an index, can be its cause."""
    try:
        runtime.run(inputs)
    except ModelError as error:
        if lacks_variables(error) or not any(array.dtype.name in _INDEX_TYPES for array in inputs.values()):
            raise
        note(f"the model was not shown to run, since it refuses made-up integers: {error}")
        return False
    return True


def lacks_variables(error: ModelError) -> bool:
    """Tell the one failure that shows a broken model whatever it was fed."""
    return "lacks its variables" in str(error)


def _first_call(runtime: Runtime, source: Source) -> Arrays:
    feed = Feed(runtime.inputs, source.description.tensors)
    return one_at_a_time(runtime, feed.has_batch_axis).call_inputs(feed.convert(source.first_sample().arrays), 0)
