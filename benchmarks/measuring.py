"""Timing commands and functions, and finding what benchmarks compare with."""

import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from airflow_plugin.core.base.settings import Settings

ROOT = Path(__file__).parents[1]
DATA = Path(os.environ.get("QUANTGATE_REFERENCE_DATA") or ROOT.parent / "shared" / "data").absolute()
QUANTGATE = [sys.executable, "-m", "airflow_plugin.cli"]
ROUNDS = int(os.environ.get("QUANTGATE_BENCHMARK_ROUNDS", 3))


@dataclass
class Measured:
    seconds: float
    megabytes: float
    """The peak of the resident memory of all its processes together."""
    summary: dict
    uri: str | None


def quantgate(*words, memory=False, keep=False):
    """The whole command, into an empty store. Watching its memory costs time, so that is asked for."""
    start, peak = time.perf_counter(), 0
    command = subprocess.Popen([*QUANTGATE, *map(str, words), "--json"], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    while memory and command.poll() is None:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(command.pid)
            peak = max(peak, sum(item.memory_info().rss for item in (process, *process.children(recursive=True))))
        time.sleep(0.02)
    printed, errors = command.communicate()
    seconds = time.perf_counter() - start
    assert command.returncode == 0, errors.decode() + printed.decode()
    if not keep:
        forget_everything()
    result = json.loads(printed)
    return Measured(seconds, peak / 1e6, result["summary"], result["uri"])


def repair_into(path, *words):
    """The closest trial is measured too where nothing fits, although `--output` would not write it."""
    measured = quantgate("repair", *words, "--no-fail-if-rejected", keep=True)
    shutil.copyfile(Path(measured.uri, "1", f"model{path.suffix}"), path)
    forget_everything()
    return measured


def forget_everything():
    """Empty the store, and the digests that are remembered of the inputs."""
    shutil.rmtree(os.environ["QUANTGATE_STORE"], ignore_errors=True)
    Path(os.environ["QUANTGATE_HOME"], "digests.sqlite").unlink(missing_ok=True)


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def in_turn(**contenders):
    """Each contender's figures from rounds in which all take turns, so that drift falls on all alike."""
    os.sync()  # Or the files that were just written would be flushed during one contender's turn.
    rounds = [{name: measure() for name, measure in contenders.items()} for _ in range(ROUNDS)]
    return {name: [figures[name] for figures in rounds] for name in contenders}


def ratio(own, rival, digits=2):
    """The median over the rounds, and the range."""
    ratios = [a / b for a, b in zip(own, rival, strict=True)]
    return f"{statistics.median(ratios):.{digits}f}× ({min(ratios):.{digits}f}–{max(ratios):.{digits}f})"


def middle(values):
    return statistics.median(values)


def rival(name, install):
    """The folder of a program to compare with, which `install(folder)` sets up once."""
    folder = Settings.load().tools / f"benchmark-{name}"
    if not (folder / "installed").exists():
        shutil.rmtree(folder, ignore_errors=True)
        for command in install(folder):
            subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
        (folder / "installed").touch()
    return folder


def report(text):
    print(f"- {text}", flush=True)
