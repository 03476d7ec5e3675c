"""Commands that set Quantgate up, check it and show it off."""

import argparse
import platform
import sys
import time
import uuid
from pathlib import Path

from airflow_plugin import __version__
from airflow_plugin.cli import terminal
from airflow_plugin.cli.commands import Commands
from airflow_plugin.cli.stages import show_result
from airflow_plugin.core.artifacts.store import Store
from airflow_plugin.core.environment.host import library_versions, usable_cores
from airflow_plugin.core.environment.processes import last_lines
from airflow_plugin.core.environment.tools import PINS, install_tool, tool_versions
from airflow_plugin.core.execution.runner import Result
from airflow_plugin.core.history.dag_results import DagResults
from airflow_plugin.core.history.nights import History
from airflow_plugin.core.wording.errors import QuantgateError
from airflow_plugin.demo.examples import copy_example_dags, write_demo_data
from airflow_plugin.demo.local_airflow import LocalAirflow, create_pool

_DEMO_DAG = "nightly_tflite"


def register(commands: Commands) -> None:
    commands.add("demo", demo)
    commands.add("ui", ui).add_argument("--port", type=int, default=8080, metavar="N", help="Default: 8080.")
    parser = commands.add("init", init)
    parser.add_argument(
        "--dags-folder", type=Path, metavar="PATH", help="Copy the example DAGs here. Your own files are kept."
    )
    parser.add_argument("--demo-data", action="store_true", help="Train the models that the DAGs' defaults name.")
    commands.add("doctor", doctor)
    commands.add("install-tool", install).add_argument("tool", choices=list(PINS), help="Which one.")


def _local_airflow(store: Store, name: str, port: int = 0) -> LocalAirflow:
    home = store.settings.home / name
    airflow = LocalAirflow(home, {"QUANTGATE_STORE": store.root.uri, "QUANTGATE_HOME": str(store.settings.home)}, port)
    copy_example_dags(airflow.dags, replace=name == "demo")
    terminal.say(f"preparing the demo's models, and an Airflow in {home}")
    with airflow.preparing():
        write_demo_data(store, with_torch=name != "demo")
    return airflow


def demo(arguments: argparse.Namespace, store: Store) -> int:
    """Train a small model, and run the nightly DAG on it through Airflow."""
    airflow, history = _local_airflow(store, "demo"), History(store, _DEMO_DAG)
    earlier = {night.artifact for night in history.nights(every_run=True)}
    log = airflow.home / "demo.log"
    terminal.say(f"running {_DEMO_DAG}; its log is {log}")
    status = airflow.run_to_file(
        ["dags", "test", _DEMO_DAG, "--dagfile-path", str(airflow.dags / f"{_DEMO_DAG}.py")], log
    )
    nights = [night for night in history.nights(every_run=True) if night.artifact not in earlier]
    if not nights or (status and nights[-1].accepted):
        errors = [line for line in log.read_text(errors="replace").splitlines() if "[error" in line or "ERROR" in line]
        raise QuantgateError(f"the DAG failed; see {log}:\n" + ("\n".join(errors[:3]) or last_lines(log)))
    verdict = store.open((store.root / nights[-1].artifact).uri)
    tasks = DagResults(store, _DEMO_DAG).run(str(nights[-1].run_id))
    reused = {task.task_id: task.reused for task in tasks if task.artifact}
    show_result("gate", Result(verdict, False, verdict.manifest.summary | {"reused_tasks": reused}), arguments.json)
    terminal.say(f"{sum(reused.values())} of {len(reused)} results were reused")
    return 0 if nights[-1].accepted else 1


def ui(arguments: argparse.Namespace, store: Store) -> int:
    """Start Airflow on loopback with the example DAGs, and print the address and the login."""
    airflow = _local_airflow(store, "ui", arguments.port)
    terminal.say("starting Airflow")
    with airflow:
        found = {
            "address": airflow.url,
            "user": "admin",
            "password": airflow.password(),
            "dags_folder": str(airflow.dags),
            "airflow_home": str(airflow.home),
        }
        show_result("ui", Result(None, False, found), arguments.json)
        terminal.say("press Ctrl-C to stop")
        try:
            while True:
                airflow.check_running()
                time.sleep(1)
        except KeyboardInterrupt:
            return 0


def init(arguments: argparse.Namespace, store: Store) -> int:
    """Set up your own Airflow: create the load tests' pool, and copy the example DAGs."""
    found: dict[str, object] = {}
    if arguments.dags_folder:
        copied = copy_example_dags(arguments.dags_folder, replace=False)
        found = {
            "copied": [name for name, new in copied.items() if new],
            "kept": [name for name, new in copied.items() if not new],
        }
    if arguments.demo_data:
        found["demo_data"] = write_demo_data(store, with_torch=True).uri
    show_result("init", Result(None, False, found | {"pool": create_pool()}), arguments.json)
    return 0


def install(arguments: argparse.Namespace, store: Store) -> int:
    """Install a tool that needs an environment of its own, at its pinned version."""
    show_result(
        "install-tool",
        Result(None, False, {"folder": str(install_tool(store.settings.tools, arguments.tool))}),
        arguments.json,
    )
    return 0


def doctor(arguments: argparse.Namespace, store: Store) -> int:
    """Report versions, cores, the store, the server and the optional tools."""
    from airflow_plugin.core.serving.tensorflow_serving import find_binary

    problems = []
    required = ("apache-airflow", "tensorflow", "ai-edge-litert", "numpy", "grpcio")
    versions = {"quantgate": __version__, "python": platform.python_version()} | library_versions(required)
    problems += [f"{name} is not installed" for name in required if name not in versions]
    try:
        probe = store.root / f".probe-{uuid.uuid4().hex}"
        probe.write(b"")
        probe.remove()
    except (QuantgateError, OSError) as error:
        problems.append(f"the store cannot be written: {error}")
    try:
        binary = find_binary(None, store.settings.server_binary)
    except QuantgateError as error:
        binary = None
        problems.append(str(error))
    extras = {
        "torch": ("torch", "torchao"),
        "arm": ("ethos-u-vela", "tosa-converter-for-tflite"),
        "demo": ("scikit-learn",),
    }
    found: dict[str, object] = {
        "versions": versions,
        "environment": sys.prefix,
        "cores": "{} ({})".format(*usable_cores()),
        "store": store.root.uri,
        "roots": list(store.settings.roots),
        "server": str(binary or "embedded, since tensorflow_model_server was not found"),
    }
    for extra, names in extras.items():
        installed = library_versions(names)
        found[f"extra_{extra}"] = (
            installed if len(installed) == len(names) else f"not installed: pip install '.[{extra}]'"
        )
    for tool in PINS:
        found[f"tool_{tool}"] = tool_versions(store.settings.tools, [tool]).get(
            tool, f"not installed: quantgate install-tool {tool}"
        )
    show_result("doctor", Result(None, False, found | {"problems": problems or None}), arguments.json)
    return 3 if problems else 0
