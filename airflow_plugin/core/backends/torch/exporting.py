"""Exporting PyTorch modules as .pt2 programs."""

import contextlib
import inspect
import itertools
import pickle
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from airflow_plugin.core.backends.torch.runtime import ModuleRuntime, TorchRuntime, call_arguments, eval_module
from airflow_plugin.core.backends.torch.tools import Tool, run_tool
from airflow_plugin.core.base.errors import InputError, QuantgateError, first_line, quoted
from airflow_plugin.core.base.tools import tool_program
from airflow_plugin.core.base.user_code import load_function
from airflow_plugin.core.base.wording import option
from airflow_plugin.core.data.blocks import Arrays
from airflow_plugin.core.data.opening import open_dataset
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.job import Job
from airflow_plugin.core.store.inputs import LocalInput


@contextlib.contextmanager
def explaining_torch(action: str) -> Iterator[None]:
    """Word a failure in one line, since PyTorch raises many types for a model that it cannot handle."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (QuantgateError, MemoryError, OSError):
        raise
    except Exception as error:
        raise InputError(f"cannot {action}: {first_line(error)}") from None


def export_function(
    name: str, weights: LocalInput | None, examples: LocalInput | None, batch_size: int | None, path: Path
) -> ModuleRuntime:
    """Call the user's `module:function`, write its module to `path`, and return that module.

    The function returns a module, or a module and a tuple of example inputs. Without those, the module is traced on
    the first sample of `examples`.
    """
    torch.manual_seed(0)  # A module without weights is then the same in every stage.
    returned = load_function(name)()
    module, positional = returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, None)
    if not isinstance(module, torch.nn.Module):
        raise InputError(f'"{name}" returned {type(returned).__name__}, but a torch.nn.Module is needed')
    if weights:
        _load_weights(module, weights)
    keywords: dict[str, Any] = {}
    open_axes: list[list[int]] = []
    if positional is None:
        if examples is None:
            raise InputError(f'"{name}" returns no example inputs, so a dataset is needed to trace the model')
        source = open_dataset(examples)
        positional, keywords = _example_arguments(module, source.first_sample().arrays)
        shapes = {tensor.name: np.array([1, *(tensor.shape or ())]) for tensor in source.description.tensors}
        open_axes = _open_axes(_example_arguments(module, shapes))
    elif isinstance(positional, torch.Tensor):
        positional = (positional,)
    try:
        program = _trace(module.eval(), (tuple(positional), keywords), open_axes, batch_size)
    except InputError as error:
        if not any(map(_has_channels_last, _tensors_in((positional, keywords)))):
            raise
        raise InputError(f"{error}. If it takes the channels first, add {option('layout', 'NCHW')}") from None
    _save(program, path)
    return ModuleRuntime(module, program)


def _has_channels_last(images: Any) -> bool:
    return bool(images.dim() == 4 and images.shape[3] in (1, 3) and images.shape[1] not in (1, 3))


def _load_weights(module: Any, weights: LocalInput) -> None:
    with weights.path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"  # Its JSON header follows eight bytes of length.
    if not is_safetensors and not weights.trusted:
        raise InputError("weights comes from the run's parameters, so it must be a .safetensors file, not a pickle")
    with explaining_torch(f"load the weights {weights.origin.uri}"):
        if is_safetensors:
            from safetensors.torch import load_file

            state = load_file(weights.path)
        else:
            try:
                state = torch.load(weights.path, map_location="cpu", weights_only=True)
            except pickle.UnpicklingError:
                raise InputError(
                    f"{weights.origin.uri} is neither a .safetensors file nor a plain state dict"
                ) from None
        # A training checkpoint has the weights under one of these keys.
        state = next((state[key] for key in ("state_dict", "model") if isinstance(state.get(key), dict)), state)
        try:
            missing, unexpected = module.load_state_dict(state, strict=False)
        except RuntimeError as error:
            raise InputError(f"the weights do not fit the model: {' '.join(str(error).split())[:400]}") from None
    if missing or unexpected:
        raise InputError(
            f"the weights do not fit the model: they lack {quoted(missing, 4)}, and add {quoted(unexpected, 4)}"
        )


def _example_arguments(module: Any, arrays: Arrays) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Turn the dataset's arrays into the positional and keyword arguments of `forward`, matched by name."""
    tensors = {}
    for name, array in arrays.items():
        tensors[name] = torch.from_numpy(np.array(array, "float32" if array.dtype.kind == "f" else None))
    parameters = list(inspect.signature(module.forward).parameters)
    if len(tensors) == 1 and not set(tensors) & set(parameters[1:]):  # One array under any name is the first argument.
        return tuple(tensors.values()), {}
    if unknown := set(tensors) - set(parameters):
        raise InputError(
            f"the dataset has {quoted(sorted(unknown))}, but forward() takes {quoted(parameters)}; "
            "name the arrays after its arguments, or return example inputs with the module"
        )
    positional = []
    for name in parameters:
        if name not in tensors:
            break
        positional.append(tensors.pop(name))
    return tuple(positional), tensors


def _tensors_in(arguments: Any) -> list[Any]:
    return [leaf for leaf in torch.utils._pytree.tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]


def _open_axes(shapes_as_arguments: Any) -> list[list[int]]:
    """Return each argument's axes that vary between samples. In place of each tensor, it is given that one's shape."""
    return [
        [axis for axis, size in enumerate(shape) if axis and size < 0] for shape in _tensors_in(shapes_as_arguments)
    ]


def _trace(module: Any, arguments: Any, open_axes: list[list[int]], batch_size: int | None) -> Any:
    """Return the module as a program. With no `batch_size`, the batch is dynamic, or else 1."""

    def resize(tensor: Any) -> Any:  # A size of 1 would be fixed, so a dynamic batch is traced at 2.
        return tensor[:1].repeat_interleave(batch_size or 2, 0) if tensor.dim() else tensor

    positional, keywords = torch.utils._pytree.tree_map_only(torch.Tensor, resize, arguments)
    shapes = torch.export.ShapesCollection()
    for tensor, axes in itertools.zip_longest(_tensors_in((positional, keywords)), open_axes):
        batch_axis = [0] if tensor.dim() and batch_size is None else []
        if dynamic := [*batch_axis, *(axes or ())]:
            shapes[tensor] = dict.fromkeys(dynamic, torch.export.Dim.AUTO)
    try:
        with explaining_torch("export the module"):
            return torch.export.export(module, positional, keywords, dynamic_shapes=shapes)
    except InputError:
        if batch_size:
            raise
        return _trace(module, arguments, open_axes, 1)


def _save(program: Any, path: Path) -> None:
    program.example_inputs = None  # They are real samples.
    for node in program.graph.nodes:
        # These name this machine's files and this process's addresses, and would change the bytes in every run.
        node.meta.pop("stack_trace", None)
        node.meta.pop("from_node", None)
    with path.open("wb") as file:
        torch.export.save(program, file)


def as_arguments(runtime: TorchRuntime, sample: Arrays) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return call_arguments(runtime.program, {name: torch.from_numpy(np.array(array)) for name, array in sample.items()})


def _fixed_batch_size(runtime: TorchRuntime) -> int | None:
    return None if any(tensor.shape and tensor.shape[0] < 0 for tensor in runtime.inputs) else runtime.fixed_batch


def trace_again(runtime: TorchRuntime, sample: Arrays, batch_size: int | None, module: Any = None) -> Any:
    """Return a copy of a program in eval mode, or the program of a module that was made from it."""
    module = eval_module(runtime.program) if module is None else module
    open_axes = _open_axes(as_arguments(runtime, {tensor.name: np.array(tensor.shape) for tensor in runtime.inputs}))
    return _trace(module, as_arguments(runtime, sample), open_axes, batch_size or _fixed_batch_size(runtime))


def export_again(runtime: TorchRuntime, sample: Arrays, batch_size: int | None, path: Path, module: Any = None) -> None:
    _save(trace_again(runtime, sample, batch_size, module), path)


def convert_with_tool(
    tool: Tool,
    runtime: TorchRuntime,
    samples: Iterable[Arrays],
    batch_size: int | None,
    output: Path,
    job: Job,
) -> None:
    """Both tools need a fixed batch size. litert-torch traces one sample, and ExecuTorch calibrates on all of them."""
    tool_program(job.tools, tool, "python")
    if runtime.structure().quantized:
        raise InputError(
            f"this .pt2 is quantised already, in a way that {output.suffix[1:]} cannot take; give the float model"
        )
    rows = batch_size or runtime.fixed_batch
    batches, program = (_repeated(sample, runtime.inputs, rows) for sample in samples), job.scratch / "fixed.pt2"
    export_again(runtime, first := next(batches), rows, program)
    run_tool(tool, program, itertools.chain([first], batches), [tensor.name for tensor in runtime.outputs], output, job)


def _repeated(sample: Arrays, inputs: list[Tensor], rows: int) -> Arrays:
    """Return a batch of copies of the sample, in the order of the model's inputs."""
    batch = {}
    for tensor in inputs:
        array = sample[tensor.name]
        batch[tensor.name] = array[:1].repeat(rows, axis=0) if tensor.shape else array
    return batch
