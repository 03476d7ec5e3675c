"""Handing a .pt2 to litert-torch or ExecuTorch, each in its own environment. It imports no PyTorch."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

from airflow_plugin.core.base.tools import run_program, tool_program
from airflow_plugin.core.data.blocks import Arrays
from airflow_plugin.core.data.parts import write_npz
from airflow_plugin.core.job import Job

Tool = Literal["litert-torch", "executorch"]


def run_tool(
    tool: Tool, program: Path, batches: Iterable[Arrays], output_names: Sequence[str], output: Path, job: Job
) -> None:
    """The program has a fixed batch size, and each batch has its inputs in their order."""
    python, folder = tool_program(job.tools, tool, "python"), job.scratch / "samples"
    folder.mkdir()
    (folder / "outputs.txt").write_text("\n".join(output_names))
    for number, batch in enumerate(batches):
        write_npz(folder / f"{number:08d}.npz", batch)
    command = [python, "-I", Path(__file__).with_name("tool_script.py"), tool, program, folder, output]
    run_program(f"convert the model to {output.suffix}", command, job.scratch)
