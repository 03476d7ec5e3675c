"""The `quantgate` command."""

import argparse
import dataclasses
import io
import os
import re
import signal
import sys

from airflow_plugin import __version__
from airflow_plugin.cli import checking, history, installation, results, stages, terminal, tryout
from airflow_plugin.cli.arguments import option_of
from airflow_plugin.cli.commands import Commands
from airflow_plugin.core.base.errors import QuantgateError, did_you_mean, first_line, from_os_error
from airflow_plugin.core.base.settings import Settings
from airflow_plugin.core.base.wording import spelt_for_the_shell
from airflow_plugin.core.store.store import Store


def build_parser() -> tuple[argparse.ArgumentParser, Commands]:
    parser = argparse.ArgumentParser(
        prog="quantgate",
        description="Is the quantised model still good enough to ship, and if not, what changed?",
        epilog="Exit status: 0 done, 1 the gate did not pass or the load test was invalid, "
        "2 bad input, 3 anything else.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"quantgate {__version__}")
    commands = Commands(parser)
    for group in (checking, tryout, installation, stages, results, history):
        group.register(commands)
    return parser, commands


def run(argv: list[str] | None = None) -> int:
    parser, commands = build_parser()
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        own = commands.parsers[arguments.subcommand]
        options = re.findall(r"--[\w-]+", own.format_help())
        own.exit(2, f"error: {unknown[0]} is no option of {arguments.subcommand}{did_you_mean(unknown[0], options)}\n")
    try:
        settings = Settings.load()
        python = getattr(arguments, "python", None) or settings.python
        store = Store(dataclasses.replace(settings, store=arguments.store or settings.store, python=python))
        return int(arguments.handler(arguments, store))
    except BrokenPipeError:  # As in `quantgate history | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 3
    except (QuantgateError, OSError) as error:
        failure = from_os_error(error) if isinstance(error, OSError) else error
        terminal.say(f"error: {spelt_for_the_shell(str(failure), set(filter(option_of, vars(arguments))))}")
        return failure.exit_status
    except KeyboardInterrupt:
        terminal.say("error: interrupted")
        return 3
    except Exception as error:  # Python's own status would be 1, which here means a verdict.
        sys.excepthook(type(error), error, error.__traceback__)
        terminal.say(f"error: unexpected {type(error).__name__}: {first_line(error)}")
        return 3


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Names from files need not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(run())
