"""One command for each stage."""

import argparse
import os
import time
from pathlib import Path

from airflow_plugin.cli import terminal
from airflow_plugin.cli.arguments import add_options, add_python_option, add_reuse_option, add_verbose_option, spec_from
from airflow_plugin.cli.commands import Commands
from airflow_plugin.core.base.errors import QuantgateError
from airflow_plugin.core.execution.invocation import Invocation
from airflow_plugin.core.execution.runner import run_stage
from airflow_plugin.core.job import JobContext
from airflow_plugin.core.serving import supervisor
from airflow_plugin.core.serving.supervisor import LOG_FILE
from airflow_plugin.core.stages.log_to_mlflow.spec import MlflowSpec
from airflow_plugin.core.stages.performing import perform
from airflow_plugin.core.stages.prune.spec import PruneSpec
from airflow_plugin.core.stages.serve.spec import ServeSpec
from airflow_plugin.core.stages.table import SPECS
from airflow_plugin.core.store.store import Store


def register(commands: Commands) -> None:
    for name, spec_class in SPECS.items():
        parser = commands.add(name, run_command, str(spec_class.__doc__))
        add_options(parser, spec_class.fields_in_order())
        parser.set_defaults(output=None, reuse=None)
        if spec_class.KIND:
            parser.add_argument(
                "--output", type=Path, metavar="PATH", help="Also write the result here, as its extension says."
            )
            add_reuse_option(parser)
        if spec_class not in (MlflowSpec, PruneSpec):  # These start no stage.
            add_python_option(parser)
        add_verbose_option(parser)


def run_command(arguments: argparse.Namespace, store: Store) -> int:
    spec = spec_from(arguments, SPECS[arguments.subcommand])
    reporter = terminal.new_reporter(arguments.verbose)
    invocation = Invocation(store, reporter, reuse=arguments.reuse, output=arguments.output)
    if isinstance(spec, ServeSpec):
        return _serve_in_the_foreground(spec, invocation, arguments.json)
    result = perform(spec, invocation)
    terminal.print_result(spec.COMMAND, result, arguments.json)
    return 1 if spec.failure_message(result.summary) else 0


def _serve_in_the_foreground(spec: ServeSpec, invocation: Invocation, as_json: bool) -> int:
    result = run_stage(spec, invocation, JobContext(owner_pid=os.getpid()))
    folder = Path(result.summary["folder"])
    try:
        if as_json:
            terminal.print_json(result.to_json())
        else:
            shown = ("target", "server") if spec.repository else ("target", "name", "version", "server")
            rows = [(name, str(result.summary[name])) for name in shown]
            terminal.print_rows([*rows, ("log", str(folder / LOG_FILE))])
        terminal.say("serving; press Ctrl-C to stop")
        while folder.exists() and not supervisor.crash_of(folder):
            time.sleep(0.2)
        raise QuantgateError(supervisor.crash_of(folder) or "the server's supervisor was ended")
    except KeyboardInterrupt:
        return 0
    finally:
        supervisor.withdraw(folder)
