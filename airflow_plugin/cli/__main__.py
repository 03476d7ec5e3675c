"""The command's entry point. It starts the stage's process first, so that both processes import at the same time."""

import os
import sys

from airflow_plugin.core.base.processes import without_collecting
from airflow_plugin.core.execution.child import start_ahead

_FIRST_STAGE_BY_COMMAND = {"check": "export"} | {
    name: name for name in ("dataset", "sample", "export", "quantize", "record", "evaluate", "gate")
}


def main() -> None:
    command, *options = sys.argv[1:] or [""]
    would_be_unused = {"-h", "--help", "--help-all", "--python"} & set(options) or os.environ.get("QUANTGATE_PYTHON")
    if command in _FIRST_STAGE_BY_COMMAND and not would_be_unused:
        start_ahead(_FIRST_STAGE_BY_COMMAND[command])

    with without_collecting():
        from airflow_plugin.cli.main import main as run_command

    run_command()


if __name__ == "__main__":
    main()
