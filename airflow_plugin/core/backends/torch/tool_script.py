"""Converts a .pt2 inside litert-torch's or ExecuTorch's own environment, where Quantgate is not installed.

Usage: python tool_script.py litert-torch|executorch MODEL.pt2 SAMPLES_FOLDER OUTPUT

`tools.py` starts it, after writing one .npz for each sample, and outputs.txt with the outputs' names.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch


def _samples(folder: Path) -> Iterator[tuple[Any, ...]]:
    for path in sorted(folder.glob("*.npz")):
        with np.load(path) as arrays:
            yield tuple(torch.from_numpy(arrays[name]) for name in arrays.files)


def _to_tflite(program: Any, folder: Path, output: str) -> None:
    import litert_torch
    from torch.utils import _pytree as pytree

    module = torch.export.unflatten(program)  # With its submodules, whose names the .tflite then carries.
    with np.load(min(folder.glob("*.npz"))) as arrays:
        names = arrays.files
    outputs = (folder / "outputs.txt").read_text().splitlines()

    class Named(torch.nn.Module):  # type: ignore[misc]
        """Wraps the model to take keywords and return a dict, whose names become the signature's keys."""

        def __init__(self) -> None:
            super().__init__()
            self.model = module

        def forward(self, **inputs: Any) -> dict[str, Any]:
            positional, keywords = pytree.tree_unflatten([inputs[name] for name in names], program.call_spec.in_spec)
            leaves = [leaf for leaf in pytree.tree_leaves(self.model(*positional, **keywords)) if torch.is_tensor(leaf)]
            return dict(zip(outputs, leaves, strict=True))

    named = Named()
    named.training = False
    litert_torch.convert(named, sample_kwargs=dict(zip(names, next(_samples(folder)), strict=True))).export(output)


def _to_tosa(program: Any, folder: Path, output: str) -> None:
    from executorch.backends.arm.quantizer import TOSAQuantizer, get_symmetric_quantization_config
    from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
    from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
    from executorch.exir.lowered_backend_module import get_lowered_submodules
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    def as_arguments(sample: tuple[Any, ...]) -> Any:
        return torch.utils._pytree.tree_unflatten(list(sample), program.call_spec.in_spec)

    target = TosaCompileSpec("TOSA-1.0+INT")
    quantizer = TOSAQuantizer(target)
    quantizer.set_global(get_symmetric_quantization_config(is_per_channel=True))
    prepared = prepare_pt2e(program.module(check_guards=False), quantizer)
    for positional, keywords in map(as_arguments, _samples(folder)):
        prepared(*positional, **keywords)
    lowered = to_edge_transform_and_lower(
        torch.export.export(convert_pt2e(prepared), positional, keywords),
        partitioner=[TOSAPartitioner(target)],
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )
    graph = lowered.exported_program().graph_module
    parts = get_lowered_submodules(graph)
    calls = [str(getattr(node.target, "__name__", "")) for node in graph.graph.nodes if node.op == "call_function"]
    # Only the call into the TOSA graph, and the conversion of its inputs and outputs, may remain outside it.
    left_out = sorted({name for name in calls if not re.search("quantize|getitem|delegate", name)})
    if len(parts) != 1 or left_out:
        sys.exit(f"the model does not fit in one TOSA graph; the Arm backend leaves out: {', '.join(left_out)}")
    Path(output).write_bytes(parts[0][1].processed_bytes)


if __name__ == "__main__":
    with torch.no_grad():
        tool, program_file, samples_folder, output_file = sys.argv[1:]
        convert = {"litert-torch": _to_tflite, "executorch": _to_tosa}[tool]
        convert(torch.export.load(program_file), Path(samples_folder), output_file)
