"""Finding the operators by which a SavedModel reaches outside itself: to files, to Python or to the network."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tensorflow.python.saved_model import loader_impl

from airflow_plugin.core.backends.tflite.converter_errors import explaining

_REACHES_OUTSIDE = re.compile(
    r"File(?!name)|Reader|Dataset|PyFunc|Print|Debug|SummaryWriter|Rpc|Dump|ImmutableConst|LoadAndRemap|VocabRemap"
    r"|RecordInput|Snapshot.+|CallTpu|HostCompute"
)
_SAVES = re.compile(r"^Save|MergeV2Checkpoints")
_RESTORES = re.compile(r"^Restore")


def operators_with_effects(saved_model: Path) -> set[str]:
    """Every SavedModel can save and restore its variables, so those operators count only where more can reach them."""
    with explaining("read the SavedModel"):
        meta_graphs = loader_impl.parse_saved_model(str(saved_model)).meta_graphs
    found: set[str] = set()
    for meta_graph in meta_graphs:
        graph = _Graph(meta_graph.graph_def)
        called = graph.operators_behind(_entry_tensors(meta_graph), meta_graph.object_graph_def.concrete_functions)
        loading = graph.operators_behind([meta_graph.saver_def.restore_op_name], [])
        found |= set(filter(_REACHES_OUTSIDE.search, graph.all_operators()))
        found |= {*filter(_SAVES.search, called | loading), *filter(_RESTORES.search, called)}
    return found


def _entry_tensors(meta_graph: Any) -> Iterator[str]:
    """Yield what a call or the loader runs, other than the restoring of the variables."""
    for signature in meta_graph.signature_def.values():
        for output in signature.outputs.values():
            yield from re.findall(r'name: "(.*)"', str(output))  # A sparse or composite output names several.
    for name, collection in meta_graph.collection_def.items():
        if "init" in name or "main_op" in name:
            yield from collection.node_list.value


class _Graph:
    def __init__(self, graph_def: Any) -> None:
        self._nodes = {node.name: node for node in graph_def.node}
        self._functions = {function.signature.name: function.node_def for function in graph_def.library.function}

    def all_operators(self) -> set[str]:
        bodies = [self._nodes.values(), *self._functions.values()]
        return {node.op for body in bodies for node in body} - set(self._functions)

    def operators_behind(self, tensors: Iterable[str], functions: Iterable[str]) -> set[str]:
        """Return the operators that computing these tensors and calling these functions can run."""
        waiting_tensors, waiting_functions = list(tensors), list(functions)
        nodes: dict[str, Any] = {}
        while waiting_tensors:
            name = waiting_tensors.pop().lstrip("^").partition(":")[0]
            if name in self._nodes and name not in nodes:
                nodes[name] = self._nodes[name]
                waiting_tensors += nodes[name].input
        operators = {node.op for node in nodes.values()}
        waiting_functions += _functions_called_by(nodes.values())
        seen = set()
        while waiting_functions:
            if (name := waiting_functions.pop()) in self._functions and name not in seen:
                seen.add(name)
                operators |= {node.op for node in self._functions[name]}
                waiting_functions += _functions_called_by(self._functions[name])
        return operators


def _functions_called_by(nodes: Iterable[Any]) -> Iterator[str]:
    for node in nodes:
        yield node.op
        for attribute in node.attr.values():
            yield from (function.name for function in (attribute.func, *attribute.list.func))
