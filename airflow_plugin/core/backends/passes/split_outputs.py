"""Give the parts of a joined output their own ranges, by joining them only once they are real values again.

A detector's boxes reach into the hundreds, and one range for them and its scores would leave those a step or two.
"""

from airflow_plugin.core.backends.calibration import CalibrationSet
from airflow_plugin.core.backends.passes.graph import EditableGraph, Operation


def split_outputs(graph: EditableGraph, samples: CalibrationSet) -> bool:
    """Return whether any output is joined."""
    arranging: list[Operation] = []
    computed_with, ways_out = set[str](), set(graph.outputs)
    for step in reversed(graph.steps):
        only_arranges = step.kind in ("join", "reshape") or step.order is not None
        if only_arranges and not step.clips and step.outputs[0] in ways_out - computed_with:
            arranging.append(step)
            ways_out.update(step.inputs)
        else:
            computed_with.update(step.inputs)
    joined: set[str] = set()
    for step in reversed(arranging):
        if step.kind == "join" or not joined.isdisjoint(step.inputs):
            joined.update(step.outputs)
    graph.hints.joined_in_float = frozenset(joined)
    return bool(joined)
