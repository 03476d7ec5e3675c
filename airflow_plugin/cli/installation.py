"""The commands that complete an installation and check it: `init`, `install-tool` and `doctor`."""

import argparse
import sys
import uuid
from pathlib import Path

from airflow_plugin import __version__
from airflow_plugin.cli import terminal
from airflow_plugin.cli.arguments import add_python_option
from airflow_plugin.cli.commands import Commands
from airflow_plugin.core.base.errors import QuantgateError
from airflow_plugin.core.base.host import usable_cores
from airflow_plugin.core.base.libraries import library_versions
from airflow_plugin.core.base.tools import TOOL_PINS, install_command, install_tool, tool_versions
from airflow_plugin.core.base.values import Json
from airflow_plugin.core.execution.invocation import Result
from airflow_plugin.core.execution.launcher import Launcher
from airflow_plugin.core.serving.tensorflow_model_server import find_binary
from airflow_plugin.core.store.store import Store
from airflow_plugin.demo.examples import copy_example_dags, write_demo_data
from airflow_plugin.demo.local_airflow import create_pool

_LIBRARIES_OF_EVERY_STAGE = ("numpy", "grpcio")
_LIBRARIES_BY_EXTRA = {
    "litert": ("ai-edge-litert",),
    "tensorflow": ("tensorflow",),
    "torch": ("torch", "torchao"),
    "onnx": ("onnxruntime", "onnx"),
    "hub": ("huggingface-hub", "transformers", "sentence-transformers"),
    "arm": ("ethos-u-vela", "tosa-converter-for-tflite"),
    "micro": ("tflite-micro",),
    "ssh": ("asyncssh",),
    "demo": ("scikit-learn",),
}


def register(commands: Commands) -> None:
    parser = commands.add("init", initialise)
    parser.add_argument(
        "--dags-folder", type=Path, metavar="PATH", help="Copy the example DAGs here. Your own files are kept."
    )
    parser.add_argument("--demo-data", action="store_true", help="Train the models that the DAGs' defaults name.")
    add_python_option(commands.add("doctor", diagnose))
    commands.add("install-tool", add_tool).add_argument("tool", choices=list(TOOL_PINS), help="Which one.")


def initialise(arguments: argparse.Namespace, store: Store) -> int:
    """Set up your own Airflow: create the load tests' pool, and copy the example DAGs."""
    summary: Json = {}
    if arguments.dags_folder:
        was_written = copy_example_dags(arguments.dags_folder, replace=False)
        summary["copied"] = [name for name in was_written if was_written[name]]
        summary["kept"] = [name for name in was_written if not was_written[name]]
    if arguments.demo_data:
        summary["demo_data"] = write_demo_data(store, with_torch=True).uri
    summary["pool"] = create_pool()
    terminal.print_result("init", Result(summary), arguments.json)
    return 0


def add_tool(arguments: argparse.Namespace, store: Store) -> int:
    """Install a tool that needs an environment of its own, at its pinned version."""
    folder = install_tool(store.settings.tools, arguments.tool)
    terminal.print_result("install-tool", Result({"folder": str(folder)}), arguments.json)
    return 0


def diagnose(arguments: argparse.Namespace, store: Store) -> int:
    """Report versions, cores, the store, the server and the optional tools."""
    launcher, settings, cores = Launcher(store.settings.python), store.settings, usable_cores()
    environment = launcher.describe([*_LIBRARIES_OF_EVERY_STAGE, "tensorflow", "ai-edge-litert"])
    problems = [
        f"no stage can run without {name}; install an extra such as litert, or point the setting python elsewhere"
        for name in _LIBRARIES_OF_EVERY_STAGE
        if name in environment.missing_libraries
    ]
    versions = {"quantgate": __version__, "python": environment.python} | library_versions(["apache-airflow"])
    try:
        _try_writing(store)
    except (QuantgateError, OSError) as error:
        problems.append(f"the store cannot be written: {error}")
    try:
        server_binary = find_binary(None, settings.server_binary)
    except QuantgateError as error:
        server_binary = None
        problems.append(str(error))
    summary: Json = {
        "versions": versions | environment.libraries,
        "environment": sys.prefix,
        "stages_run_by": settings.python,
        "cores": f"{cores.number} ({cores.limited_by})",
        "store": store.root.uri,
        "roots": list(settings.roots),
        "server": str(server_binary or "embedded, since tensorflow_model_server was not found"),
    }
    for extra, libraries in _LIBRARIES_BY_EXTRA.items():
        present = launcher.describe(libraries)
        advice = f"not installed: {install_command(extra)}"
        summary[f"extra_{extra}"] = advice if present.missing_libraries else present.libraries
    summary["extra_mlflow"] = library_versions(["mlflow-skinny"]) or f"not installed: {install_command('mlflow')}"
    installed_tools = tool_versions(settings.tools, list(TOOL_PINS))
    for tool in TOOL_PINS:
        summary[f"tool_{tool}"] = installed_tools.get(tool, f"not installed: quantgate install-tool {tool}")
    summary["problems"] = problems or None
    terminal.print_result("doctor", Result(summary), arguments.json)
    return 3 if problems else 0


def _try_writing(store: Store) -> None:
    probe = store.root / f".probe-{uuid.uuid4().hex}"
    probe.write(b"")
    probe.remove()
