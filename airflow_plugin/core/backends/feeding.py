"""Feeding a dataset's samples to a model: pairing, quantising and batching them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from airflow_plugin.core.backends.pooling import Pooler
from airflow_plugin.core.backends.runtime import ModelError, Runtime
from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.base.wording import option
from airflow_plugin.core.data.blocks import Array, Arrays, join_arrays, row_count
from airflow_plugin.core.data.tensor_matching import match_tensors, may_be_a_column, refuse_text_inputs
from airflow_plugin.core.documents.tensor import Tensor, format_shape, shapes_fit


def quantize_values(values: Array, scale: float, zero_point: int, dtype: str) -> Array:
    """Round to the nearest step, and clip to the type."""
    steps = np.divide(values, np.float32(scale), dtype=np.float32)
    np.rint(steps, out=steps)
    steps += zero_point
    return np.clip(steps, np.iinfo(dtype).min, np.iinfo(dtype).max, out=steps).astype(dtype)


def dequantize(values: Array, scale: float | None, zero_point: int) -> Array:
    """Turn integers into the real values that they stand for. With no scale, they are real values already."""
    if scale is None:
        return values
    result = values.astype(np.float32)
    result -= zero_point
    result *= np.float32(scale)
    return result


class Feed:
    """Knows which array feeds each input, and refuses one of the wrong shape or type with the remedy."""

    def __init__(
        self,
        inputs: Sequence[Tensor],
        offered: Sequence[Tensor],
        input_map: Mapping[str, str] | None = None,
        argument: str = "dataset",
    ) -> None:
        """`offered` describes the dataset's arrays, and `argument` names the dataset in errors."""
        refuse_text_inputs(inputs)
        self._inputs, self._argument = inputs, argument
        sources = match_tensors(inputs, offered, _could_feed, input_map, "input_map")
        if len(sources) < len(inputs):
            likely = [array for array in offered if array in sources.values() or not may_be_a_column(array)]
            sources = match_tensors(inputs, likely, _could_feed, input_map, "input_map")
        if missing := [tensor.name for tensor in inputs if tensor.name not in sources]:
            remedy = "name the arrays after the inputs, or set input_map"
            if len(offered) < len(inputs):
                remedy = f"give an array for each input, in an .npz or from {option('preprocess', 'module:function')}"
            raise InputError(
                f"{argument} has {quoted(array.name for array in offered)}, and nothing tells which feeds the model's "
                f"{quoted(missing)}; {remedy}"
            )
        self.array_names = {name: array.name for name, array in sources.items()}
        """The name of the array that feeds each input."""
        self.has_batch_axis: dict[str, bool] = {}
        for tensor in inputs:
            array = sources[tensor.name]
            self._check(tensor, array.dtype, array.shape)
            self.has_batch_axis[tensor.name] = _fits_as_a_row(tensor, array.shape)

    def convert(self, arrays: Arrays) -> Arrays:
        """Return the samples by input name and in the inputs' types, still along axis 0."""
        converted = {}
        for tensor in self._inputs:
            array = arrays[self.array_names[tensor.name]]
            self._check(tensor, array.dtype.name, array.shape[1:])
            converted[tensor.name] = np.ascontiguousarray(self._cast(tensor, array))
        return converted

    def _check(self, tensor: Tensor, dtype: str, sample_shape: tuple[int, ...] | None) -> None:
        subject = f'{self._argument} has "{self.array_names[tensor.name]}"'
        if not (_fits_as_a_row(tensor, sample_shape) or _fits_as_a_whole(tensor, sample_shape)):
            assert sample_shape is not None and tensor.sample_shape is not None
            raise InputError(
                f'{subject} {format_shape(sample_shape)}, but the model wants "{tensor.name}" '
                f"{format_shape(tensor.sample_shape)}; {_shape_remedy(sample_shape, tensor.sample_shape)}"
            )
        if remedy := _type_remedy(dtype, tensor):
            raise InputError(f'{subject} as {dtype}, but the model wants "{tensor.name}" as {tensor.dtype}; {remedy}')

    def _cast(self, tensor: Tensor, array: Array) -> Array:
        if array.dtype == tensor.dtype:
            return array
        name = self.array_names[tensor.name]
        if tensor.scale:
            if np.isnan(array.min()):
                raise InputError(f'{self._argument} has NaN in "{name}", which cannot be quantised')
            return quantize_values(array, tensor.scale, tensor.zero_point, tensor.dtype)
        converted = array.astype(tensor.dtype)
        if array.dtype.kind != "f" and not np.array_equal(converted, array):
            raise InputError(f'{self._argument} has values in "{name}" that do not fit {tensor.dtype}')
        return converted


def _could_feed(tensor: Tensor, array: Tensor) -> bool:
    return _fits_as_a_row(tensor, array.shape) or _fits_as_a_whole(tensor, array.shape)


def _fits_as_a_row(tensor: Tensor, sample_shape: tuple[int, ...] | None) -> bool:
    return tensor.shape != () and shapes_fit(tensor.sample_shape, sample_shape)


def _fits_as_a_whole(tensor: Tensor, sample_shape: tuple[int, ...] | None) -> bool:
    """Tell whether one sample can be the entire input, as for a model with no batch axis."""
    if not shapes_fit(tensor.shape, sample_shape):
        return False
    if not (tensor.shape and sample_shape):
        return True
    # A dynamic batch axis fits any first axis, and would hide a sample that has an axis too many.
    return not (tensor.shape[0] < 0 and len(sample_shape) > 1 and sample_shape[0] != 1)


def _shape_remedy(given: tuple[int, ...], required: tuple[int, ...]) -> str:
    if shapes_fit((*given, 1), required) or shapes_fit((1, *given), required):
        return "add a channel axis"
    if len(given) == 3 and shapes_fit((given[2], *given[:2]), required):
        return "the data is NHWC and the model NCHW, so prepare the dataset with layout NCHW"
    if len(given) == 3 and shapes_fit((*given[1:], given[0]), required):
        return "the data is NCHW and the model NHWC, so prepare the dataset with layout NHWC"
    if sorted(given) == sorted(required):
        return "the axes are in another order, so transpose the samples"
    if math.prod(given) == math.prod(required):
        return "prepare the dataset with that shape"
    if len(given) == len(required) == 1:
        return (
            "prepare the dataset at the model's size. For a table, name the model's columns with "
            f"{option('features', 'A,B')}, or those that are only to slice by with {option('columns', 'C')}"
        )
    return "prepare the dataset at the model's size"


def _type_remedy(dtype: str, tensor: Tensor) -> str | None:
    """Return what to do about data of this type, or None if the input can take it."""
    if dtype == tensor.dtype:
        return None
    is_float = dtype.startswith("float")
    if tensor.scale:
        return None if is_float else f"give float32 values, which are quantised for the model, or raw {tensor.dtype}"
    if tensor.dtype.startswith("float"):
        return None if is_float else "prepare the dataset with dtype float32, and the scaling that the model expects"
    if "int" in dtype and tensor.dtype in ("int32", "int64", "bool"):
        return None
    return f"the model does not say how to convert them, so store the data as {tensor.dtype}"


@dataclass(frozen=True)
class Batching:
    """How samples are put into a model's calls."""

    has_batch_axis: dict[str, bool]
    """For each input, whether samples stack along its first axis. Otherwise one sample is the whole tensor."""
    rows: int = 1
    """Rows in each call."""
    samples: int = 1
    """Distinct samples in each call. Copies of the last one fill the other rows, as a fixed batch size needs."""
    fills_the_last: bool = True
    """Whether even the last call has `rows`. Otherwise it has only the samples that are left."""
    pooler: Pooler | None = None

    def of_size(self, size: int) -> "Batching":
        return replace(self, rows=size, samples=size)

    def call_inputs(self, inputs: Arrays, start: int) -> Arrays:
        """Return the inputs of the one call that begins with sample `start`."""
        call = {}
        for name, array in inputs.items():
            if not self.has_batch_axis[name]:
                call[name] = np.asarray(array[start])
                continue
            rows = array[start : start + self.samples]
            if len(rows) < self.rows and self.fills_the_last:
                rows = np.concatenate([rows, rows[-1:].repeat(self.rows - len(rows), axis=0)])
            call[name] = rows
        return call

    def run(self, runtime: Runtime, inputs: Arrays) -> list[Arrays]:
        """Return the samples' outputs in order, in one group for each stretch of equal shapes."""
        count = row_count(inputs)
        starts, calls = range(0, count, self.samples), []
        given = [self.call_inputs(inputs, start) for start in starts]
        for start, call, outputs in zip(starts, given, runtime.run_each(given), strict=True):
            outputs = self.pooler.pooled(outputs, call) if self.pooler else outputs
            real_rows = min(self.samples, count - start)
            calls.append({name: self._by_sample(runtime, name, array, real_rows) for name, array in outputs.items()})
        return [join_arrays(list(stretch)) for _, stretch in groupby(calls, _sample_shapes)]

    def _by_sample(self, runtime: Runtime, name: str, output: Array, real_rows: int) -> Array:
        """Return the output with one row for each real sample, and none for the padding."""
        rows = self.rows if self.fills_the_last else real_rows
        if output.shape[:1] == (rows,) and name not in runtime.outputs_without_batch_axis:
            return output[:real_rows] if self.rows > 1 else output
        if self.samples == 1:  # The output has no batch axis, so all of it belongs to this sample.
            return output[np.newaxis]
        raise ModelError(f'the output "{name}" has no row for each sample')


def _sample_shapes(outputs: Arrays) -> list[tuple[int, ...]]:
    return [array.shape[1:] for array in outputs.values()]


def one_at_a_time(runtime: Runtime, has_batch_axis: dict[str, bool]) -> Batching:
    """Return the batching that runs one sample in each call, padded to the model's fixed batch size."""
    return Batching(has_batch_axis, runtime.fixed_batch if all(has_batch_axis.values()) else 1)
