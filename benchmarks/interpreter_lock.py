"""How much of a recording holds Python's interpreter lock, and so at how many cores that lock would cap it."""

import subprocess
import sys

import numpy as np

from benchmarks.measuring import DATA, QUANTGATE, forget_everything, quantgate, report, rival
from benchmarks.recording import BARE_SECONDS, samples_for

SAMPLES_PER_SECOND = 400
WORKERS = 16


def install_py_spy(folder):
    return [[sys.executable, "-m", "venv", folder], [folder / "bin/pip", "install", "--quiet", "py-spy"]]


def seconds_with_the_lock(folder, model):
    """Of the time that the outputs are made and written, without the start-up."""
    profiler = [
        rival("py-spy", install_py_spy) / "bin/py-spy",
        "record",
        "--subprocesses",
        "--gil",
        "--nonblocking",
        "--format",
        "raw",
    ]
    words = ["record", "--model", model, "--dataset", folder / "x.npz"]
    batch_size = quantgate(*words, "--workers", WORKERS).summary["batch_size"]
    # That is the batch size of a large machine. It is watched on one worker, which no other thread pushes off its core.
    record = [*QUANTGATE, *words, "--workers", "1", "--threads", "1", "--batch-size", str(batch_size)]
    options = ["--rate", str(SAMPLES_PER_SECOND), "--output", folder / "stacks.txt", "--"]
    subprocess.run([*profiler, *options, *record], check=True, capture_output=True)
    forget_everything()
    stacks = [line.rpartition(" ") for line in (folder / "stacks.txt").read_text().splitlines()]
    recording = [int(count) for stack, _, count in stacks if "PartWriter.write" in stack or "_worker (" in stack]
    return sum(recording) / SAMPLES_PER_SECOND


def run(folder):
    if not (DATA / "mlperf-tiny").is_dir():
        return report("skipped, since the reference data is absent")
    for name in ("kws_ref_model", "pretrainedResnet_quant", "vww_96_int8"):
        model = DATA / f"mlperf-tiny/{name}.tflite"
        np.savez(folder / "x.npz", x=samples_for(model, BARE_SECONDS))
        share = seconds_with_the_lock(folder, model) / BARE_SECONDS
        report(
            f"{name}: the lock is held for {share:.1%} of a bare loop's time, which caps it at {1 / share:.0f} cores"
        )
