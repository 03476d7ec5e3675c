"""Deciding which of the candidate's outputs goes with each of the reference's, and reading both as real values."""

from collections.abc import Collection
from typing import NamedTuple

from airflow_plugin.core.data.blocks import Array, Arrays, Block
from airflow_plugin.core.data.tensor_matching import match_tensors
from airflow_plugin.core.documents.tensor import Tensor, format_shape, shapes_fit
from airflow_plugin.core.runtimes.quantization import dequantize
from airflow_plugin.core.wording.errors import InputError, quoted


class OutputPair(NamedTuple):
    reference: Tensor
    candidate: Tensor


def pair_outputs(
    reference: list[Tensor], candidate: list[Tensor], output_map: dict[str, str] | None
) -> list[OutputPair]:
    partners = match_tensors(
        reference, candidate, lambda one, other: shapes_fit(one.shape, other.shape), output_map, "output_map"
    )
    if missing := [tensor.name for tensor in reference if tensor.name not in partners]:
        raise InputError(
            f"the reference's outputs {quoted(missing)} have no clear partner among the candidate's "
            f"{quoted(tensor.name for tensor in candidate)}; set output_map, as REFERENCE=CANDIDATE"
        )
    return [_on_one_scale(OutputPair(tensor, partners[tensor.name])) for tensor in reference]


def _on_one_scale(pair: OutputPair) -> OutputPair:
    """Give an output that is integers with no scale, as a device writes them, its partner's scale, or refuse it."""
    if _is_raw(pair.reference) == _is_raw(pair.candidate):
        return pair
    raw, other = pair if _is_raw(pair.reference) else reversed(pair)
    if other.dtype == raw.dtype:  # The other side is taken for a recording of the same model.
        return OutputPair(*(other.model_copy(update={"name": side.name}) for side in pair))
    if other.scale or other.dtype.startswith("float"):
        raise InputError(
            f'"{raw.name}" is raw {raw.dtype} with no scale, and its partner is not; '
            "give the recording's URI, or outputs that were written with --dequantize"
        )
    return pair  # The other side is plain integers too, such as class numbers.


def _is_raw(tensor: Tensor) -> bool:
    return tensor.dtype in ("int8", "uint8", "int16") and tensor.scale is None


def real_values(
    pairs: list[OutputPair], reference: Block, candidate: Block, any_shape: Collection[str] = ()
) -> tuple[Arrays, Arrays]:
    """Return both blocks' outputs dequantised, and both under the reference's names.

    Only those in `any_shape` may differ in shape between the two.
    """
    reference_values, candidate_values = {}, {}
    for pair in pairs:
        name = pair.reference.name
        reference_values[name] = _dequantized(reference, pair.reference)
        candidate_values[name] = _dequantized(candidate, pair.candidate)
        reference_shape, candidate_shape = reference_values[name].shape[1:], candidate_values[name].shape[1:]
        if name not in any_shape and reference_shape != candidate_shape:
            raise InputError(
                f'each sample of "{name}" is {format_shape(reference_shape)} in reference, but '
                f"{format_shape(candidate_shape)} in candidate; nothing is broadcast, so store both in one shape"
            )
    return reference_values, candidate_values


def _dequantized(block: Block, tensor: Tensor) -> Array:
    return dequantize(block.arrays[tensor.name], tensor.scale, tensor.zero_point)
