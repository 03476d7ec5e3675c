"""`quantgate check`, which goes from a model and data to a verdict."""

import argparse
from pathlib import Path

from airflow_plugin.cli import terminal
from airflow_plugin.cli.arguments import (
    add_options,
    add_python_option,
    add_reuse_option,
    add_verbose_option,
    values_from,
)
from airflow_plugin.cli.commands import Commands
from airflow_plugin.core.chain import OPTIONS, OPTIONS_BY_STAGE
from airflow_plugin.core.checking import check
from airflow_plugin.core.execution.invocation import Invocation
from airflow_plugin.core.store.store import Store


def register(commands: Commands) -> None:
    parser = commands.add("check", run_check)
    parser.usage = "%(prog)s --model PATH (--calibration PATH | --candidate PATH) --dataset PATH [options]"
    for stage, fields in OPTIONS_BY_STAGE.items():
        add_options(parser if stage == "check" else parser.add_argument_group(f"as for `{stage}`"), fields)
    parser.add_argument(
        "--output",
        type=Path,
        metavar="PATH",
        nargs="+",
        action="extend",
        default=[],
        help="Also write the verdict as .html, .md, .xml or .json, or a model that passes as .tflite or the like.",
    )
    add_python_option(parser)
    add_reuse_option(parser)
    add_verbose_option(parser)


def run_check(arguments: argparse.Namespace, store: Store) -> int:
    """Go from a model and data to a verdict and its report, in one step."""
    invocation = Invocation(store, terminal.new_reporter(arguments.verbose), reuse=arguments.reuse)
    finished = check(values_from(arguments, OPTIONS), invocation, arguments.output)
    terminal.print_result("gate", finished.verdict, arguments.json, finished.model)
    return 1 if finished.failure_message else 0
