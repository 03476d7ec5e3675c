"""Running a program from `torch.export`. Loading one unpickles it, and so runs code."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.ao.quantization.fx._decomposed  # Registers the operators that INT8 programs use.
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree

from airflow_plugin.core.backends.runtime import ModelError, Runtime, RuntimeOptions, ThreadSafeRuntime
from airflow_plugin.core.backends.torch import graph as torch_graph
from airflow_plugin.core.base.errors import InputError, first_line
from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.documents.model import Structure
from airflow_plugin.core.documents.recording import Layer
from airflow_plugin.core.documents.tensor import Tensor

warnings.filterwarnings("ignore", "The given (NumPy array|buffer) is not writable")

_VALUES_IN_EVAL_MODE = {"train": False, "training": False, "use_input_stats": False, "dropout_p": 0.0}
"""By the name of the operator's argument."""


def load_program(path: Path) -> Any:
    logging.getLogger("torch.export").setLevel(logging.ERROR)
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except Exception as error:
        raise InputError(f"PyTorch cannot load the .pt2: {first_line(error)}") from None


def eval_module(program: Any) -> Any:
    """Return the program as a module in eval mode. `.eval()` raises on it, since the mode is fixed in the graph."""
    module = program.module(check_guards=False)
    for node in module.graph.nodes:
        schema = getattr(node.target, "_schema", None)  # Only PyTorch's own operators have one.
        for place, argument in enumerate(schema.arguments if schema else []):
            if argument.name not in _VALUES_IN_EVAL_MODE or _lacks_running_statistics(node):
                continue
            if place < len(node.args):
                node.update_arg(place, _VALUES_IN_EVAL_MODE[argument.name])
            elif argument.name in node.kwargs:
                node.update_kwarg(argument.name, _VALUES_IN_EVAL_MODE[argument.name])
    module.recompile()
    return module


def _lacks_running_statistics(node: Any) -> bool:
    """Such a normalisation uses its input's own in either mode."""
    is_normalisation = any(kind in str(node.target) for kind in ("batch_norm", "instance_norm"))
    return is_normalisation and not isinstance(node.args[3], torch.fx.Node)


def with_weights_dequantized(module: Any) -> Any:
    """Change a module that simulates INT8 so that it turns its weights into float once, and not in every call."""
    for node in torch_graph.weight_dequantizations(module.graph):
        arguments = torch.fx.node.map_arg(node.args, lambda stored: attrgetter(stored.target)(module))
        setattr(module, node.name, node.target(*arguments, **node.kwargs))
        node.op, node.target, node.args, node.kwargs = "get_attr", node.name, (), {}
    module.recompile()
    return module


def user_inputs(program: Any) -> list[Any]:
    """Return the graph's node for each leaf of the arguments. A constant argument has its value instead."""
    nodes = {node.name: node for node in program.graph.nodes if node.op == "placeholder"}
    specs = [spec.arg for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
    return [getattr(spec, "value", nodes.get(spec.name)) for spec in specs]


def call_arguments(program: Any, tensors: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Put named tensors into the positional and keyword arguments that the program is called with."""
    leaves = [tensors[leaf.name] if isinstance(leaf, torch.fx.Node) else leaf for leaf in user_inputs(program)]
    positional, keywords = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
    return positional, keywords


def _describe(name: str, value: Any) -> Tensor:
    shape = tuple(size if isinstance(size, int) else -1 for size in value.shape)
    return Tensor(name=name, dtype=str(value.dtype).removeprefix("torch."), shape=shape)


def _output_names(program: Any) -> list[str]:
    """Name the outputs by a dict's keys, or output_0 and so on, with dots between the levels of nested ones."""
    layout = program.call_spec.out_spec
    names = []
    for path, _ in pytree.tree_leaves_with_path(pytree.tree_unflatten([0] * layout.num_leaves, layout)):
        steps = list(map(_step_name, path)) or [0]
        prefix = "output_" if isinstance(steps[0], int) else ""
        names.append(prefix + ".".join(map(str, steps)))
    return names


def _step_name(step: Any) -> Any:
    """Return a dict's key, a named tuple's field or a list's index."""
    return next((getattr(step, attribute) for attribute in ("key", "name", "idx") if hasattr(step, attribute)), 0)


def _describe_inputs(program: Any) -> list[Tensor]:
    return [_describe(leaf.name, leaf.meta["val"]) for leaf in user_inputs(program) if isinstance(leaf, torch.fx.Node)]


@contextlib.contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AssertionError, IndexError, ValueError, TypeError) as error:
        raise ModelError(f"PyTorch cannot run the model: {first_line(error)}") from None


class ModuleRuntime(Runtime):
    """A user's module as PyTorch itself runs it, under the names of the program that was exported from it."""

    def __init__(self, module: Any, program: Any) -> None:
        self._module, self._program = module, program
        self.inputs, self.outputs = _describe_inputs(program), []

    def run(self, inputs: Arrays) -> Arrays:
        tensors = {name: torch.from_numpy(np.array(array)) for name, array in inputs.items()}
        with _explaining_failure(), torch.inference_mode():
            positional, keywords = call_arguments(self._program, tensors)
            leaves = pytree.tree_leaves(self._module(*positional, **keywords))
            named = zip(_output_names(self._program), leaves, strict=False)
            return {name: np.array(leaf.numpy()) for name, leaf in named if isinstance(leaf, torch.Tensor)}


class TorchRuntime(ThreadSafeRuntime):
    def __init__(self, path: Path, options: RuntimeOptions) -> None:
        if options.signature not in (None, "serving_default"):
            raise InputError("a .pt2 has no signatures; leave signature out")
        torch.set_num_threads(options.threads)
        super().__init__(path, options)
        self.program = load_program(path)
        self._module = eval_module(self.program)
        self._quick_module = self._module
        if torch_graph.weight_dequantizations(self._module.graph):  # The graph as it was stored is kept to describe it.
            self._quick_module = with_weights_dequantized(eval_module(self.program))
        buffers = {*self._module.buffers(), *self._quick_module.buffers()}
        self._buffers = [(buffer, buffer.clone()) for buffer in buffers]
        self.inputs = _describe_inputs(self.program)
        input_names = {tensor.name for tensor in self.inputs}
        self._channels_last = torch_graph.channels_last_inputs(self.program.graph) & input_names
        results = self.program.graph.output_node().args[0][-self.program.call_spec.out_spec.num_leaves :]
        self._output_places = {}
        self.outputs = []
        for place, (name, node) in enumerate(zip(_output_names(self.program), results, strict=True)):
            if isinstance(node, torch.fx.Node) and isinstance(node.meta.get("val"), torch.Tensor):
                self._output_places[name] = place
                self.outputs.append(_describe(name, node.meta["val"]))
                if free_unbacked_symbols(node.meta["val"].shape[:1]):  # Its first size depends on values.
                    self.outputs_without_batch_axis |= {name}

    def reset(self) -> None:
        for buffer, initial in self._buffers:
            buffer.copy_(initial)

    def _arguments(self, inputs: Arrays) -> tuple[tuple[Any, ...], dict[str, Any]]:
        # Copies, since a model may change its inputs in place.
        tensors = {name: torch.from_numpy(np.array(array)) for name, array in inputs.items()}
        for name in self._channels_last:
            if tensors[name].dim() == 4:
                tensors[name] = tensors[name].contiguous(memory_format=torch.channels_last)
        return call_arguments(self.program, tensors)

    def run(self, inputs: Arrays) -> Arrays:
        with _explaining_failure(), torch.inference_mode():
            positional, keywords = self._arguments(inputs)
            leaves = pytree.tree_leaves(self._quick_module(*positional, **keywords))
            return {name: np.array(leaves[place].numpy(), order="C") for name, place in self._output_places.items()}

    def structure(self) -> Structure:
        return torch_graph.structure(self._module.graph)

    def trace(self, inputs: Arrays) -> Iterator[tuple[Layer, Array]]:
        chains = {chain[-1]: chain for chain in torch_graph.chains(self._module.graph)}
        traced: list[tuple[Layer, Array]] = []

        class Tracer(torch.fx.Interpreter):  # type: ignore[misc]
            def run_node(self, node: Any) -> Any:
                result = super().run_node(node)
                if node in chains and isinstance(result, torch.Tensor) and result.is_floating_point():
                    values = np.array((result.movedim(1, -1) if result.dim() > 3 else result).float().numpy())
                    traced.append((torch_graph.describe_layer(chains[node], values.shape[1:]), values))
                return result

        with torch.inference_mode():
            leaves = pytree.tree_leaves(self._arguments(inputs))
            Tracer(self._module).run(*leaves, enable_io_processing=False)
        return iter(traced)
