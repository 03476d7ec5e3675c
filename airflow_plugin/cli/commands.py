"""The list of commands, and the options that all of them share."""

import argparse
from collections.abc import Callable

from airflow_plugin.core.store.store import Store

Handler = Callable[[argparse.Namespace, Store], int]


class Commands:
    def __init__(self, parser: argparse.ArgumentParser) -> None:
        self._subparsers = parser.add_subparsers(dest="subcommand", metavar="COMMAND", required=True)
        self.parsers: dict[str, argparse.ArgumentParser] = {}
        parser.set_defaults(store=None, json=False)
        _add_shared_options(parser)

    def add(
        self, name: str, handler: Handler, purpose: str | None = None, has_help: bool = True
    ) -> argparse.ArgumentParser:
        """Add a command, whose help is its handler's docstring unless `purpose` is given."""
        purpose = purpose or str(handler.__doc__)
        # No abbreviations: a script that used one would break when an option is added.
        parser = self._subparsers.add_parser(
            name, help=purpose, description=purpose, allow_abbrev=False, add_help=has_help
        )
        parser.set_defaults(handler=handler)
        _add_shared_options(parser.add_argument_group("for every command"))
        self.parsers[name] = parser
        return parser


def _add_shared_options(parser: argparse._ActionsContainer) -> None:
    store = "Folder or URL of the store. Default: QUANTGATE_STORE, or ~/.quantgate/store."
    parser.add_argument("--store", default=argparse.SUPPRESS, metavar="PATH", help=store)
    parser.add_argument("--json", default=argparse.SUPPRESS, action="store_true", help="Print one JSON object.")
