"""Fitting a dataset's arrays to a model's inputs. Nothing is cast or reshaped silently."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.documents.tensor import Tensor, format_shape, pair_tensors, shapes_fit
from airflow_plugin.core.runtimes.quantization import quantize
from airflow_plugin.core.wording.errors import InputError, quoted


class Feed:
    def __init__(
        self,
        inputs: Sequence[Tensor],
        offered: Sequence[Tensor],
        input_map: Mapping[str, str] | None = None,
        argument: str = "dataset",
    ) -> None:
        self._inputs, self._argument = inputs, argument
        pairs = pair_tensors(inputs, offered, lambda a, b: _batched(a, b.shape) is not None, input_map, "input_map")
        if missing := [tensor.name for tensor in inputs if tensor.name not in pairs]:
            raise InputError(
                f"{argument} has {quoted(t.name for t in offered)}, and nothing tells which feeds the model's "
                f"{quoted(missing)}; name the arrays after the inputs, or set input_map"
            )
        self.names = {name: tensor.name for name, tensor in pairs.items()}
        self.batched = {t.name: self._check(t, pairs[t.name].dtype, pairs[t.name].shape) for t in inputs}
        """For each input, whether samples stack along its first axis, or one sample is the whole tensor."""

    def convert(self, arrays: Arrays) -> Arrays:
        """The samples by input name and in the inputs' types, still along axis 0."""
        converted = {}
        for tensor in self._inputs:
            array = arrays[self.names[tensor.name]]
            self._check(tensor, array.dtype.name, array.shape[1:])
            converted[tensor.name] = np.ascontiguousarray(self._cast(tensor, array))
        return converted

    def _check(self, tensor: Tensor, dtype: str, shape: tuple[int, ...] | None) -> bool:
        have = f'{self._argument} has "{self.names[tensor.name]}"'
        if (batched := _batched(tensor, shape)) is None:
            assert shape is not None and tensor.shape is not None
            raise InputError(
                f'{have} {format_shape(shape)}, but the model wants "{tensor.name}" '
                f"{format_shape(tensor.shape[1:])}; {_shape_remedy(shape, tensor.shape[1:])}"
            )
        if remedy := _type_remedy(dtype, tensor):
            raise InputError(f'{have} as {dtype}, but the model wants "{tensor.name}" as {tensor.dtype}; {remedy}')
        return batched

    def _cast(self, tensor: Tensor, array: Array) -> Array:
        if array.dtype == tensor.dtype:
            return array
        name = self.names[tensor.name]
        if tensor.scale:
            if np.isnan(array.min()):
                raise InputError(f'{self._argument} has NaN in "{name}", which cannot be quantised')
            return quantize(array, tensor.scale, tensor.zero_point, tensor.dtype)
        cast = array.astype(tensor.dtype)
        if array.dtype.kind != "f" and not np.array_equal(cast, array):
            raise InputError(f'{self._argument} has values in "{name}" that do not fit {tensor.dtype}')
        return cast


def _batched(tensor: Tensor, sample: tuple[int, ...] | None) -> bool | None:
    """None if the sample does not fit at all."""
    if tensor.shape != () and shapes_fit(tensor.shape and tensor.shape[1:], sample):
        return True
    if not shapes_fit(tensor.shape, sample):
        return None
    # A dynamic batch axis fits any first axis, and would hide a sample that has an axis too many.
    return None if tensor.shape and sample and tensor.shape[0] < 0 and len(sample) > 1 and sample[0] != 1 else False


def _shape_remedy(have: tuple[int, ...], want: tuple[int, ...]) -> str:
    if shapes_fit((*have, 1), want) or shapes_fit((1, *have), want):
        return "add a channel axis"
    if len(have) == 3 and shapes_fit((have[2], *have[:2]), want):
        return "the data is NHWC and the model NCHW, so prepare the dataset with layout NCHW"
    if len(have) == 3 and shapes_fit((*have[1:], have[0]), want):
        return "the data is NCHW and the model NHWC, so prepare the dataset with layout NHWC"
    if math.prod(have) == math.prod(want):
        return "prepare the dataset with that shape"
    return "prepare the dataset at the model's size"


def _type_remedy(dtype: str, tensor: Tensor) -> str | None:
    if dtype == tensor.dtype:
        return None
    is_float, wants_float = dtype.startswith("float"), tensor.dtype.startswith("float")
    if tensor.scale:
        return None if is_float else f"give float32 values, which are quantised for the model, or raw {tensor.dtype}"
    if wants_float:
        return None if is_float else "prepare the dataset with dtype float32, and the scaling that the model expects"
    if "int" in dtype and tensor.dtype in ("int32", "int64", "bool"):
        return None
    return f"the model does not say how to convert them, so store the data as {tensor.dtype}"
