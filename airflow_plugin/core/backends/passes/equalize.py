"""Give a tensor's channels the same range, so that one scale serves them all. The weights around it make up for it.

This is cross-layer equalisation (arXiv 1906.04721), by the activations' ranges and not the weights'.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from airflow_plugin.core.backends.calibration import CalibrationSet
from airflow_plugin.core.backends.passes.graph import (
    EditableGraph,
    Operation,
    Shape,
    along,
    by_channel,
    over_the_median,
)
from airflow_plugin.core.data.blocks import Array

_SAMPLES = 500
_WORTH_EQUALIZING = 2
"""A tensor is left alone unless its widest channel has this many times the range of its median one."""
_MOST_WIDENED = 8
"""A channel that seldom fires may reach further on other data, so none counts as narrower than the median by more."""
_SATURATES_AT = {"sigmoid": 6.0, "hard_sigmoid": 3.0, "hard_swish": 3.0}
_IMAGE_RANK = 4
_MIXING = ("join", "other")
_SHARE_OF_A_CEILING = 0.8
"""Below a ceiling, a channel is widened no further than this, which leaves room for larger values in other data."""


@dataclass(eq=False)
class _Group:
    """Tensors that must carry the same factors, with the steps that put those on and take them off."""

    axes: dict[str, int]
    """Each tensor's channel axis."""
    writers: list[Operation] = field(default_factory=list)
    readers: list[Operation] = field(default_factory=list)
    shifts: list[Operation] = field(default_factory=list)
    gates: list[Operation] = field(default_factory=list)
    capped: list[Operation] = field(default_factory=list)
    is_fixed: bool = False


def equalize(graph: EditableGraph, samples: CalibrationSet) -> bool:
    """Return whether anything was changed."""
    known = [step for step in graph.steps if step.kind not in _MIXING]
    names = {name for step in known for name in (*step.inputs, *step.outputs)}
    if not names:
        return False
    shapes = {name: values.shape for name, values in next(graph.values(names, samples)).items()}
    groups = [group for group in _find_groups(graph, shapes) if group.readers and not group.is_fixed]
    floors = dict(_floors(graph))
    written = {
        step.outputs[0]: group.axes[step.outputs[0]] for group in groups for step in group.writers + group.capped
    }
    floored = {name: group.axes[name] for group in groups for name in floors.keys() & group.axes.keys()}
    ends, has_changed = _ends(graph, written | floored, floors, samples), False
    peaks = {name: np.abs(pairs).max(axis=0) for name, pairs in ends.items()}
    for group in groups:
        if (factors := _factors(graph, group, peaks)) is None:
            continue
        has_changed = True
        _apply(graph, group, factors, shapes)
        for name in floors.keys() & group.axes.keys():
            graph.hints.range_limits[name] = min(0, float(np.min(ends[name][0] * factors))), math.inf
    return has_changed


def _find_groups(graph: EditableGraph, shapes: Mapping[str, Shape]) -> list[_Group]:
    groups: dict[str, _Group] = {}
    for step in graph.steps:
        taken = _inputs_that_may_carry_factors(step, groups, shapes, graph.image_channel_axis)
        for name in set(step.inputs) & groups.keys() - set(taken):
            groups[name].is_fixed = True
        if step.kind == "weighted":
            if taken:
                groups[taken[0]].readers.append(step)
            if step.output_axis is not None and step.channel_axis is not None and not step.clips:
                axis = step.channel_axis % len(shapes[output := step.outputs[0]])
                groups[output] = _Group({output: axis}, writers=[step], capped=[step] if step.ceiling else [])
        elif taken:
            group = _merged(groups, taken)
            if step.kind in _SATURATES_AT:
                group.gates.append(step)
            if step.ceiling:
                group.capped.append(step)
            if step.kind == "shift":
                group.shifts.append(step)
            if step.kind not in ("sigmoid", "hard_sigmoid"):
                axis_after = _axis_after(step, taken[0], group.axes[taken[0]], shapes)
                assert axis_after is not None
                group.axes[step.outputs[0]], groups[step.outputs[0]] = axis_after, group
    for name in graph.interface & groups.keys():
        groups[name].is_fixed = True
    return list(dict.fromkeys(groups.values()))


def _inputs_that_may_carry_factors(
    step: Operation, groups: Mapping[str, _Group], shapes: Mapping[str, Shape], image_channel_axis: int
) -> list[str]:
    axes = {name: groups[name].axes[name] for name in step.inputs if name in groups}
    if step.kind in _MIXING or not axes or (step.clips and step.kind != "weighted"):
        return []
    first, axis = next(iter(axes.items()))
    rank = len(shapes[first])
    if step.channel_axis is not None and step.channel_axis % rank != axis:
        return []
    if step.kind == "weighted":
        return [first] if step.input_axis is not None else []
    if step.kind in _SATURATES_AT:
        return [first] if (rank, axis) == (_IMAGE_RANK, image_channel_axis) else []
    axes_after = {_axis_after(step, name, axis, shapes) for name, axis in axes.items()}
    if step.kind == "sum":
        return (
            list(axes) if len(axes) == len(set(step.inputs)) and len(axes_after) == 1 and None not in axes_after else []
        )
    is_a_square = len(step.inputs) > len(set(step.inputs))
    return [first] if not is_a_square and _axis_after(step, first, axis, shapes) is not None else []


def _axis_after(step: Operation, name: str, axis: int, shapes: Mapping[str, Shape]) -> int | None:
    """Return where the channels of this input are in the step's output, or None if it mixes them."""
    before, after = shapes[name], shapes[step.outputs[0]]
    reduced = {each % len(before) for each in step.reduced}
    if step.kind == "reshape":
        inner = math.prod(before[axis + 1 :])
        places = [place for place in range(len(after)) if math.prod(after[place + 1 :]) == inner]
    elif step.order is not None:
        places = [[each % len(before) for each in step.order].index(axis)]
    elif axis in reduced:
        return None
    elif len(after) < len(before):
        places = [axis - sum(each < axis for each in reduced)]
    else:
        places = [axis + len(after) - len(before)]
    return next((place for place in places if after[place] == before[axis]), None)


def _merged(groups: dict[str, _Group], names: list[str]) -> _Group:
    group, *others = dict.fromkeys(groups[name] for name in names)
    for other in others:
        group.axes |= other.axes
        for part in ("writers", "readers", "shifts", "gates", "capped"):
            getattr(group, part).extend(getattr(other, part))
        group.is_fixed |= other.is_fixed
        groups.update(dict.fromkeys(other.axes, group))
    return group


def _floors(graph: EditableGraph) -> Iterator[tuple[str, float]]:
    """Yield each tensor that only a ReLU or a swish reads, with the value below which that gives 0."""
    readers = defaultdict(list)
    for step in graph.steps:
        for name in step.inputs:
            readers[name].append(step)
    for name, (gate, *others) in readers.items():
        is_gated = len(others) == 1 and others[0].kind == "product" and gate.outputs[0] in others[0].inputs
        if gate.kind in _SATURATES_AT and (not others if gate.kind == "hard_swish" else is_gated):
            yield name, -_SATURATES_AT[gate.kind]
        elif gate.kind == "relu" and not others:
            yield name, 0


def _ends(
    graph: EditableGraph, axes: Mapping[str, int], floors: Mapping[str, float], samples: CalibrationSet
) -> dict[str, Array]:
    """Return the lowest value that matters, and the highest, in each channel of each tensor: [2, channels]."""
    ends: dict[str, Array] = {}
    for tensors in graph.values(axes, samples.some(_SAMPLES)) if axes else ():
        for name, values in tensors.items():
            others = tuple(axis for axis in range(values.ndim) if axis != axes[name])
            lowest, highest = ends.get(name, (0, 0))
            lowest = np.minimum(lowest, np.maximum(values.min(axis=others), floors.get(name, -np.inf)))
            ends[name] = np.array([lowest, np.maximum(highest, values.max(axis=others))])
    return ends


def _factors(graph: EditableGraph, group: _Group, peaks: Mapping[str, Array]) -> Array | None:
    widths = _widths([peaks[step.outputs[0]] for step in group.writers])
    if widths is None or widths.max() < _WORTH_EQUALIZING:
        return None
    widths = np.maximum(widths, 1 / _MOST_WIDENED)
    # A depthwise layer takes any factors for nothing. In any other, all of an output's weights share one scale.
    dense = [step for step in group.readers if not step.is_depthwise]
    weights = _widths(
        [np.abs(by_channel(graph.read(step, step.constant), step.input_axis or 0)).max(axis=1) for step in dense]
    )
    if weights is not None:  # The activations and the weights each take half of the spread.
        widths = np.sqrt(widths / np.maximum(weights, 1 / widths.max()))
    factors = np.minimum(1 / widths, _MOST_WIDENED)
    if group.capped:  # A channel that reaches a ceiling must keep its scale, and the others must stay below it.
        shares = np.max([peaks[step.outputs[0]] / (step.ceiling or 1) for step in group.capped], axis=0)
        room = _SHARE_OF_A_CEILING / np.maximum(shares, np.finfo(np.float32).eps)
        factors = np.maximum(1, np.minimum(factors / factors[shares.argmax()], room))
    return np.asarray(factors, np.float32) if np.ptp(factors) else None


def _widths(peaks: list[Array]) -> Array | None:
    """Each tensor gets scales of its own, so a channel's width counts relative to that tensor's median channel."""
    if not peaks or not all(np.isfinite(each).all() for each in peaks):
        return None
    return np.asarray(np.max(list(map(over_the_median, peaks)), axis=0))


def _apply(graph: EditableGraph, group: _Group, factors: Array, shapes: Mapping[str, Shape]) -> None:
    for step in group.writers:
        assert step.output_axis is not None
        graph.scale(step, step.constant, step.output_axis, factors)
        if step.bias is not None:
            graph.scale(step, step.bias, -1, factors)
    for step in group.readers:
        assert step.input_axis is not None
        graph.scale(step, step.constant, step.input_axis, 1 / factors)
    for step in group.shifts:
        output = step.outputs[0]
        by_axis = along(factors, group.axes[output], len(shapes[output]))
        graph.write(step, step.constant, graph.read(step, step.constant) * by_axis)
    for step in group.gates:
        product = graph.multiply_gates_input(step, 1 / factors)
        if step.kind == "sigmoid":
            graph.hints.range_limits[product] = -_SATURATES_AT["sigmoid"], _SATURATES_AT["sigmoid"]
