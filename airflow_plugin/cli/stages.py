"""One command for each stage."""

import argparse
import os
import time
from pathlib import Path

from airflow_plugin.cli import terminal
from airflow_plugin.cli.arguments import add_options, spec_from
from airflow_plugin.cli.commands import Commands
from airflow_plugin.core.actions.table import perform
from airflow_plugin.core.artifacts.store import Store
from airflow_plugin.core.execution.runner import Result, Runner
from airflow_plugin.core.history.nights import AirflowRun
from airflow_plugin.core.report.text import summary_rows
from airflow_plugin.core.serving import lease
from airflow_plugin.core.serving.keeper import LOG
from airflow_plugin.core.specs.serving import ServeSpec
from airflow_plugin.core.specs.table import SPECS
from airflow_plugin.core.wording.errors import QuantgateError


def register(commands: Commands) -> None:
    for name, spec in SPECS.items():
        parser = commands.add(name, run_stage, str(spec.__doc__))
        add_options(parser, spec)
        if getattr(spec, "KIND", None):
            parser.add_argument(
                "--output", type=Path, metavar="PATH", help="Also write the result here, as its extension says."
            )
            parser.add_argument(
                "--reuse",
                action=argparse.BooleanOptionalAction,
                help="Reuse even a result that ran your code, or reuse nothing.",
            )
        parser.add_argument("--verbose", action="store_true", help="Show what the libraries print.")


def run_stage(arguments: argparse.Namespace, store: Store) -> int:
    spec = spec_from(arguments, SPECS[arguments.subcommand])
    runner = Runner(store, terminal.reporter(arguments.verbose), getattr(arguments, "reuse", None))
    if isinstance(spec, ServeSpec):
        return _serve(spec, runner, arguments)
    result = perform(spec, runner, AirflowRun(), getattr(arguments, "output", None))
    show_result(spec.COMMAND, result, arguments.json)
    return 1 if spec.rejection(result.summary) else 0


def show_result(command: str, result: Result, as_json: bool) -> None:
    if as_json:
        terminal.print_json(result.to_json())
        return
    rows = summary_rows(command, result.summary)
    if result.reused:
        rows += [("note", note) for note in result.summary.get("notes", [])]
    if result.artifact and "report.html" in result.artifact.manifest.files:
        rows.append(("report", f"{result.uri}/report.html"))
    terminal.print_rows(rows + ([("reused" if result.reused else "uri", result.uri)] if result.uri else []))


def _serve(spec: ServeSpec, runner: Runner, arguments: argparse.Namespace) -> int:
    result = runner.run(spec, context={"owner": os.getpid()})
    folder = Path(result.summary["folder"])
    try:
        if arguments.json:
            terminal.print_json(result.to_json())
        else:
            shown = ("target", "server") if spec.repository else ("target", "name", "version", "server")
            terminal.print_rows([*((name, str(result.summary[name])) for name in shown), ("log", str(folder / LOG))])
        terminal.say("serving; press Ctrl-C to stop")
        while folder.exists() and not lease.crash(folder):
            time.sleep(0.2)
        raise QuantgateError(lease.crash(folder) or "the server's keeper was ended")
    except KeyboardInterrupt:
        return 0
    finally:
        lease.withdraw(folder)
