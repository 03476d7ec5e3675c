"""Fitting a dataset's arrays to a model's inputs. Nothing is reshaped, or cast with a loss, in silence."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.data.tensor_matching import match_tensors, may_be_a_column, refuse_text_inputs
from airflow_plugin.core.documents.tensor import Tensor, format_shape, shapes_fit
from airflow_plugin.core.runtimes.quantization import quantize_values
from airflow_plugin.core.wording.errors import InputError, quoted
from airflow_plugin.core.wording.options import option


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
