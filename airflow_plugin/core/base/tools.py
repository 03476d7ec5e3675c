"""Tools that need a virtual environment of their own, and the running of their programs."""

import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from airflow_plugin.core.base.errors import InputError, QuantgateError
from airflow_plugin.core.base.processes import describe_exit, last_lines
from airflow_plugin.core.base.temporary import locked

TOOL_PINS = {
    "tosa": ("tosa-tools==2026.11.0",),
    "litert-torch": ("torch==2.13.0", "litert-torch==0.10.0"),
    "executorch": ("torch==2.13.0", "executorch[ethos-u]==1.5.1"),
}
_RECEIPT = "installed.txt"
"""Written into a tool's folder once its installation has succeeded. It holds the pins."""


def tool_versions(tools: Path, names: Iterable[str]) -> dict[str, str]:
    """Return the pins that each of the named tools was installed from, for those that are installed."""
    receipts = {name: tools / name / _RECEIPT for name in names}
    return {name: receipt.read_text() for name, receipt in receipts.items() if receipt.is_file()}


def tool_program(tools: Path, name: str, program: str) -> Path:
    """Return the path of a program in a tool's environment, or refuse if the tool is not installed."""
    if name not in tool_versions(tools, [name]):
        raise InputError(f'the tool "{name}" is not in {tools}; set it up with `quantgate install-tool {name}`')
    return tools / name / "bin" / program


def install_tool(tools: Path, name: str) -> Path:
    """Create the tool's environment in the folder `tools`, unless it is there at the pinned versions."""
    folder, pins = tools / name, " ".join(TOOL_PINS[name])
    with locked(tools / f"{name}.lock"):
        if tool_versions(tools, [name]).get(name) != pins:
            if folder.is_dir() and any(folder.iterdir()) and not (folder / "pyvenv.cfg").exists():
                raise InputError(f"{folder} holds other files than this tool's; move it, or change the setting tools")
            shutil.rmtree(folder, ignore_errors=True)
            pip = [str(folder / "bin" / "python"), "-m", "pip", "install", "--quiet", *TOOL_PINS[name]]
            for command in ([sys.executable, "-m", "venv", str(folder)], pip):
                if status := subprocess.call(command, stdout=sys.stderr):
                    raise QuantgateError(f"installing {pins} {describe_exit(status)}")
            (folder / _RECEIPT).write_text(pins)
    return folder


def run_program(purpose: str, command: Sequence[object], scratch: Path) -> str:
    """Run a program to its end, and return what it printed. `purpose` completes "could not …" in errors."""
    log = scratch / "program.log"
    with log.open("wb") as output:
        try:
            status = subprocess.call(
                list(map(str, command)), stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd=scratch
            )
        except OSError as error:
            raise InputError(f"cannot run {command[0]} to {purpose}: {error.strerror}") from None
    if status:
        failure = InputError if status > 0 else QuantgateError  # A signal, as for lack of memory, is worth a retry.
        raise failure(
            f"could not {purpose}: {Path(str(command[0])).name} {describe_exit(status)}. "
            f"Its last output:\n{last_lines(log)}"
        )
    return log.read_text(errors="replace")
