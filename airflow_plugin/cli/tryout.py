"""`quantgate demo` and `quantgate ui`, which show Quantgate in an Airflow of their own."""

import argparse
import time
from pathlib import Path

from airflow_plugin.cli import terminal
from airflow_plugin.cli.commands import Commands
from airflow_plugin.core.base.errors import QuantgateError
from airflow_plugin.core.base.processes import last_lines
from airflow_plugin.core.documents.history import Night
from airflow_plugin.core.execution.invocation import Result
from airflow_plugin.core.history.dag_results import DagResults
from airflow_plugin.core.history.nights import History
from airflow_plugin.core.store.store import Store
from airflow_plugin.demo.examples import copy_example_dags, write_demo_data
from airflow_plugin.demo.local_airflow import LocalAirflow

_DEMO_DAG = "nightly_tflite"


def register(commands: Commands) -> None:
    commands.add("demo", run_demo)
    commands.add("ui", run_ui).add_argument("--port", type=int, default=8080, metavar="N", help="Default: 8080.")


def _prepare_airflow(store: Store, folder_name: str, with_torch: bool, port: int = 0) -> LocalAirflow:
    home = store.settings.home / folder_name
    airflow = LocalAirflow(home, {"QUANTGATE_STORE": store.root.uri, "QUANTGATE_HOME": str(store.settings.home)}, port)
    terminal.say(f"preparing the demo's models, and an Airflow in {home}")
    with airflow.preparing():
        write_demo_data(store, with_torch)
    return airflow


def run_demo(arguments: argparse.Namespace, store: Store) -> int:
    """Train a small model, and run the nightly DAG on it through Airflow."""
    airflow = _prepare_airflow(store, "demo", with_torch=False)
    copy_example_dags(airflow.dags, replace=True)
    night = _run_demo_dag(airflow, History(store, _DEMO_DAG))
    verdict = store.open_path(night.artifact)
    tasks = DagResults(store, _DEMO_DAG).run(str(night.run_id))
    reused = {task.task_id: task.reused for task in tasks if task.artifact}
    terminal.print_result("gate", Result(verdict.manifest.summary | {"reused_tasks": reused}, verdict), arguments.json)
    terminal.say(f"{sum(reused.values())} of {len(reused)} results were reused")
    return 0 if night.accepted else 1


def _run_demo_dag(airflow: LocalAirflow, history: History) -> Night:
    """Return the night that the run added. The DAG may fail because its gate said no, but for no other reason."""
    earlier = {"", *(night.artifact for night in history.nights(every_run=True))}  # An unfinished night has none.
    log, dag_file = airflow.home / "demo.log", airflow.dags / f"{_DEMO_DAG}.py"
    terminal.say(f"running {_DEMO_DAG}; its log is {log}")
    exit_status = airflow.run_to_file(["dags", "test", _DEMO_DAG, "--dagfile-path", str(dag_file)], log)
    added = [night for night in history.nights(every_run=True) if night.artifact not in earlier]
    if not added or (exit_status and added[-1].accepted):
        raise QuantgateError(f"the DAG failed; see {log}:\n{_first_errors(log) or last_lines(log)}")
    return added[-1]


def _first_errors(log: Path) -> str:
    errors = [line for line in log.read_text(errors="replace").splitlines() if "[error" in line or "ERROR" in line]
    return "\n".join(errors[:3])


def run_ui(arguments: argparse.Namespace, store: Store) -> int:
    """Start Airflow on loopback with the example DAGs, and print the address and the login."""
    airflow = _prepare_airflow(store, "ui", with_torch=True, port=arguments.port)
    copy_example_dags(airflow.dags, replace=False)
    terminal.say("starting Airflow")
    with airflow:
        login = {
            "address": airflow.url,
            "user": "admin",
            "password": airflow.password(),
            "dags_folder": str(airflow.dags),
            "airflow_home": str(airflow.home),
        }
        terminal.print_result("ui", Result(login), arguments.json)
        terminal.say("press Ctrl-C to stop")
        try:
            while True:
                airflow.check_running()
                time.sleep(1)
        except KeyboardInterrupt:
            return 0
