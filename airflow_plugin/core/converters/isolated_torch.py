"""Handing a PyTorch model to litert-torch or ExecuTorch."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import numpy as np

from airflow_plugin.core.converters.pytorch import export_again
from airflow_plugin.core.data.blocks import Arrays
from airflow_plugin.core.environment.tools import run_program, tool_program
from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.runtimes.model_files import ModelFile
from airflow_plugin.core.runtimes.pytorch import TorchRuntime
from airflow_plugin.core.wording.errors import InputError


def convert_with_tool(
    target: Literal["tflite", "tosa"],
    runtime: TorchRuntime,
    samples: Iterable[Arrays],
    batch_size: int | None,
    job: Job,
) -> ModelFile:
    """Both tools need a fixed batch size. TOSA also needs the samples, since ExecuTorch quantises for itself."""
    python = tool_program(job.tools, "litert-torch" if target == "tflite" else "executorch", "python")
    if runtime.structure().quantized:
        raise InputError(f"this .pt2 is quantised already, in a way that {target} cannot take; give the float model")
    folder, rows = job.scratch / "samples", batch_size or runtime.fixed_batch
    folder.mkdir()
    (folder / "outputs.txt").write_text("\n".join(tensor.name for tensor in runtime.outputs))
    for number, sample in enumerate(samples):
        batch = {t.name: sample[t.name][:1].repeat(rows, axis=0) if t.shape else sample[t.name] for t in runtime.inputs}
        np.savez(folder / f"{number:08d}.npz", allow_pickle=False, **batch)
    export_again(runtime, batch, rows, job.scratch / "fixed.pt2")
    output = job.scratch / f"converted.{target}"
    script = Path(__file__).with_name("isolated_torch_script.py")
    run_program(
        f"convert the model to .{target}",
        [python, "-I", script, target, job.scratch / "fixed.pt2", folder, output],
        job.scratch,
    )
    return ModelFile(target, output)
