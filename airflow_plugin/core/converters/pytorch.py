"""Exporting PyTorch modules as .pt2 programs, and quantising those to static INT8 with torchao."""

import contextlib
import dataclasses
import inspect
import pickle
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from airflow_plugin.core.artifacts.inputs import LocalInput
from airflow_plugin.core.data.blocks import Arrays
from airflow_plugin.core.data.opening import open_dataset
from airflow_plugin.core.environment.user_code import load_function
from airflow_plugin.core.runtimes import torch_graph
from airflow_plugin.core.runtimes.torch_program import ModuleRuntime, TorchRuntime, call_arguments, eval_module
from airflow_plugin.core.specs.models import QuantizeSpec
from airflow_plugin.core.wording.errors import InputError, QuantgateError, first_line, quoted


@contextlib.contextmanager
def _explaining(action: str) -> Iterator[None]:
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
    with _explaining(f"load the weights {weights.origin.uri}"):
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
        with _explaining("export the module"):
            program = torch.export.export(module, positional, keywords, dynamic_shapes=shapes)
    except InputError:
        if batch_size:
            raise
        return _export(module, positional, keywords, 1, path)
    program.example_inputs = None  # They are real samples.
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It names this machine's files, and would change the bytes.
    with path.open("wb") as file:
        torch.export.save(program, file)
    return program


def _as_arguments(runtime: TorchRuntime, sample: Arrays) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return call_arguments(runtime.program, {name: torch.from_numpy(np.array(array)) for name, array in sample.items()})


def _fixed_batch_size(runtime: TorchRuntime) -> int | None:
    return None if any(tensor.shape and tensor.shape[0] < 0 for tensor in runtime.inputs) else runtime.fixed_batch


def export_again(runtime: TorchRuntime, sample: Arrays, batch_size: int | None, path: Path) -> None:
    """Write a copy of a program, in eval mode and without its example inputs."""
    _export(
        eval_module(runtime.program), *_as_arguments(runtime, sample), batch_size or _fixed_batch_size(runtime), path
    )


def quantize_program(runtime: TorchRuntime, spec: QuantizeSpec, samples: Iterable[Arrays], path: Path) -> None:
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    module = eval_module(runtime.program)
    with _explaining("quantise the model"), torch.no_grad():
        prepared = prepare_pt2e(module, _quantizer(module, spec))
        for sample in samples:
            positional, keywords = _as_arguments(runtime, sample)
            prepared(*positional, **keywords)
        converted = convert_pt2e(prepared)
    _drop_unused_tensors(converted)
    _export(converted, positional, keywords, _fixed_batch_size(runtime), path)


def _quantizer(module: Any, spec: QuantizeSpec) -> Any:
    from torchao.quantization.pt2e import MinMaxObserver
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    config = x86.get_default_x86_inductor_quantization_config()
    if not spec.per_channel:
        weight = dataclasses.replace(
            config.weight, qscheme=torch.per_tensor_symmetric, ch_axis=None, observer_or_fake_quant_ctr=MinMaxObserver
        )
        config = dataclasses.replace(config, weight=weight)
    quantizer = x86.X86InductorQuantizer().set_global(config)
    layers = list(dict.fromkeys(torch_graph.layer_name(chain[0]) for chain in torch_graph.chains(module.graph)))
    for name in spec.keep_float or []:
        if not any(layer == name or layer.startswith(f"{name}.") for layer in layers):
            raise InputError(f'keep_float names "{name}", but the layers are {quoted(layers, 60)}')
        quantizer.set_module_name_qconfig(name, None)
    return quantizer


def _drop_unused_tensors(module: Any) -> None:
    """PT2E leaves the float weights in the module, beside the integer ones that replace them."""
    module.graph.eliminate_dead_code()
    module.recompile()
    used = {node.target for node in module.graph.nodes if node.op == "get_attr"}
    tensors = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    for name, _ in tensors:
        if name not in used:
            owner, _, attribute = name.rpartition(".")
            delattr(module.get_submodule(owner), attribute)
