"""Exporting PyTorch modules as .pt2 programs."""

import contextlib
import inspect
import pickle
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from airflow_plugin.core.artifacts.inputs import LocalInput
from airflow_plugin.core.data.blocks import Arrays
from airflow_plugin.core.data.opening import open_dataset
from airflow_plugin.core.environment.user_code import load_function
from airflow_plugin.core.runtimes.torch_program import ModuleRuntime, TorchRuntime, call_arguments, eval_module
from airflow_plugin.core.wording.errors import InputError, QuantgateError, first_line, quoted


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
    if positional is None:
        if examples is None:
            raise InputError(f'"{name}" returns no example inputs, so a dataset is needed to trace the model')
        positional, keywords = _example_arguments(module, open_dataset(examples).first_sample().arrays)
    elif isinstance(positional, torch.Tensor):
        positional = (positional,)
    return ModuleRuntime(module, _export(module.eval(), tuple(positional), keywords, batch_size, path))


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


def _export(
    module: Any, positional: tuple[Any, ...], keywords: dict[str, Any], batch_size: int | None, path: Path
) -> Any:
    """Trace the module, save it and return the program. With no `batch_size`, the batch is dynamic, or else 1."""

    def resize(tensor: Any) -> Any:  # A size of 1 would be fixed, so a dynamic batch is traced at 2.
        return tensor[:1].repeat_interleave(batch_size or 2, 0) if tensor.dim() else tensor

    positional, keywords = torch.utils._pytree.tree_map_only(torch.Tensor, resize, (positional, keywords))
    shapes = torch.export.ShapesCollection()
    for leaf in torch.utils._pytree.tree_leaves((positional, keywords)):
        if isinstance(leaf, torch.Tensor) and leaf.dim() and batch_size is None:
            shapes[leaf] = {0: torch.export.Dim.AUTO}
    try:
        with explaining_torch("export the module"):
            program = torch.export.export(module, positional, keywords, dynamic_shapes=shapes)
    except InputError:
        if batch_size:
            raise
        return _export(module, positional, keywords, 1, path)
    program.example_inputs = None  # They are real samples.
    for node in program.graph.nodes:
        # These name this machine's files and this process's addresses, and would change the bytes in every run.
        node.meta.pop("stack_trace", None)
        node.meta.pop("from_node", None)
    with path.open("wb") as file:
        torch.export.save(program, file)
    return program


def as_arguments(runtime: TorchRuntime, sample: Arrays) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return call_arguments(runtime.program, {name: torch.from_numpy(np.array(array)) for name, array in sample.items()})


def _fixed_batch_size(runtime: TorchRuntime) -> int | None:
    return None if any(tensor.shape and tensor.shape[0] < 0 for tensor in runtime.inputs) else runtime.fixed_batch


def export_again(runtime: TorchRuntime, sample: Arrays, batch_size: int | None, path: Path, module: Any = None) -> None:
    """Write a copy of a program, in eval mode and without its example inputs, or a module that was made from it."""
    module = eval_module(runtime.program) if module is None else module
    _export(module, *as_arguments(runtime, sample), batch_size or _fixed_batch_size(runtime), path)
