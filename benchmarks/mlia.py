"""The whole `quantgate record` command against Arm MLIA's `record_model`."""

import subprocess
import sys

from benchmarks.measuring import DATA, in_turn, middle, quantgate, ratio, report, rival
from benchmarks.recording import BARE_SECONDS, cached, samples_for, write_records

MLIA = """
import sys, time
from mlia.nn.rewrite.core.graph_edit.record import record_model
from mlia.nn.rewrite.core.utils.numpy_tfrecord import numpytf_read
data, model, output, batch, processes, threads = sys.argv[1:7]
start = time.perf_counter()
record_model(data, model, output, batch_size=int(batch), num_procs=int(processes), num_threads=int(threads))
seconds = time.perf_counter() - start
if sys.argv[7:]:
    print(len(list(numpytf_read(sys.argv[7]).as_numpy_iterator())))
print(seconds)
"""


def install_mlia(folder):
    return [[sys.executable, "-m", "venv", folder], [folder / "bin/pip", "install", "-q", "mlia==0.9.2"]]


def against_mlia(folder, model, x):
    """A function that gives MLIA's seconds for x.tfrec, at the best of its settings."""
    python = rival("mlia", install_mlia) / "bin/python"

    def record(path, *settings):
        command = [python, "-c", MLIA, path, model, folder / "mlia.tfrec", *map(str, settings)]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()

    short = write_records(folder / "short.tfrec", model, x[: len(x) // 8])
    options = [(1, 1, 1), (64, 1, 1), (64, 1, 2), (256, 1, 2), (64, 2, 1)]
    best = min(options, key=lambda settings: float(record(short, *settings)[-1]))
    quantgate("record", "--model", model, "--dataset", short, "--output", folder / "recorded.tfrec")
    read = record(short, *best, folder / "recorded.tfrec")[-2]
    report(f"MLIA reads {read} of our {len(x) // 8} records; its best batch size, processes and threads are {best}")
    return lambda: float(record(cached(folder / "x.tfrec"), *best)[-1])


def run(folder):
    if not (DATA / "mlperf-tiny").is_dir():
        return report("skipped, since the reference data is absent")
    for name in ("kws_ref_model", "vww_96_int8"):
        compare(folder, DATA / f"mlperf-tiny/{name}.tflite")


def compare(folder, model):
    x = samples_for(model, BARE_SECONDS)
    records = write_records(folder / "x.tfrec", model, x)
    times = in_turn(
        own=lambda: quantgate("record", "--model", model, "--dataset", cached(records)).seconds,
        mlia=against_mlia(folder, model, x),
    )
    report(
        f"{model.stem}: MLIA {len(x) / middle(times['mlia']):,.0f} a second; ours {ratio(times['mlia'], times['own'])}"
    )
