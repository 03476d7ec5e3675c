"""llama.cpp's own converter, importance matrix and quantiser.

Each writes the names of its inputs into its result, so all get fixed names in the job's scratch folder.
"""

import json
import re
import sys
from pathlib import Path

from airflow_plugin.core.base.host import usable_cores
from airflow_plugin.core.base.llama_cpp_build import BUILT, SOURCE
from airflow_plugin.core.base.tools import LLAMA_CPP, require_modules, run_program, tool_program
from airflow_plugin.core.documents.model import WIDER_TYPE, Recipe
from airflow_plugin.core.job import Job

IMPORTANCE_FILE = "importance.gguf"
_NO_CODE = (".json", ".txt", ".model", ".jinja", ".safetensors", ".bin")


def tool_folder(job: Job) -> Path:
    return tool_program(job.tools, LLAMA_CPP, "python").parents[1]


def convert(folder: Path, destination: Path, job: Job) -> None:
    """The converter would run any code that a model's files name, so it gets a copy that has and names none."""
    require_modules("torch", "transformers", "sentencepiece")
    converter = tool_folder(job) / SOURCE / "vendor/llama.cpp/convert_hf_to_gguf.py"
    (copy := job.scratch / "model").mkdir()
    for path in (path for path in folder.iterdir() if path.suffix in _NO_CODE):
        if path.name in ("config.json", "tokenizer_config.json"):
            settings = {name: value for name, value in json.loads(path.read_bytes()).items() if name != "auto_map"}
            (copy / path.name).write_text(json.dumps(settings))
        else:
            (copy / path.name).symlink_to(path.resolve())
    command = ["env", "HF_HUB_OFFLINE=1", sys.executable, converter, copy, "--outtype", "f16", "--outfile", destination]
    run_program("convert the model to GGUF", command, job.scratch)


def measure_importance(model: Path, text: str, context_tokens: int, destination: Path, job: Job) -> None:
    (job.scratch / "calibration.txt").write_text(text, encoding="utf-8")
    command = [tool_folder(job) / BUILT / "llama-imatrix", "--model", model, "--file", "calibration.txt"]
    options = ["--ctx-size", context_tokens, "--batch-size", context_tokens, "--threads", usable_cores().number]
    switches = ["--no-ppl", "--no-escape", "--parse-special", "--output-frequency", 1_000_000]
    run_program("measure the importance matrix", [*command, *options, *switches, "--output", destination], job.scratch)


def quantize(model: Path, recipe: Recipe, importance: Path | None, destination: Path, job: Job) -> None:
    options = []
    if importance:
        (job.scratch / IMPORTANCE_FILE).unlink(missing_ok=True)
        (job.scratch / IMPORTANCE_FILE).symlink_to(importance)
        options += ["--imatrix", IMPORTANCE_FILE]
    for name in recipe.wider_tensors:
        options += ["--tensor-type", f"^{re.escape(name)}$={WIDER_TYPE}"]
    command = [tool_folder(job) / BUILT / "llama-quantize", *options, model, destination, recipe.mode]
    run_program(f"quantise the model to {recipe.mode}", [*command, usable_cores().number], job.scratch)
