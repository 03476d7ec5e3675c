"""Recording on 1, 2, 4 and more cores, against as many bare loops in processes of their own."""

import multiprocessing
import os

import numpy as np

from benchmarks.measuring import DATA, in_turn, middle, quantgate, ratio, report, seconds
from benchmarks.recording import bare_loop, cached, samples_for

SECONDS_FOR_EACH_CORE = 4
MODELS = {"Keyword spotting": "kws_ref_model", "ResNet": "pretrainedResnet_quant", "Wake words": "vww_96_int8"}


def bare_processes(model, x, count):
    """Threads that run one sample at a time would queue for the interpreter lock, and so flatter us."""
    forking = multiprocessing.get_context("fork")
    processes = [forking.Process(target=bare_loop, args=(model, share)) for share in np.array_split(x, count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


def compare(folder, title, model, x, cores):
    np.savez(folder / "x.npz", x=x)
    rounds = in_turn(
        own=lambda: quantgate("record", "--model", model, "--dataset", cached(folder / "x.npz")),
        bare=lambda: seconds(lambda: bare_processes(model, x, cores)),
    )
    whole = [measured.seconds for measured in rounds["own"]]
    started = [len(x) / measured.summary["samples_per_second"] for measured in rounds["own"]]
    report(
        f"{title}, {cores} cores: bare {len(x) / middle(rounds['bare']):,.0f} a second; the whole command is "
        f"{ratio(rounds['bare'], whole)} of that, and {ratio(rounds['bare'], started)} once it has started"
    )


def run(folder):
    if not (DATA / "mlperf-tiny").is_dir():
        return report("skipped, since the reference data is absent")
    all_cores = sorted(os.sched_getaffinity(0))
    for title, name in MODELS.items():
        model = DATA / f"mlperf-tiny/{name}.tflite"
        for_one_core = samples_for(model, SECONDS_FOR_EACH_CORE)
        for cores in (2**power for power in range(len(all_cores).bit_length())):
            os.sched_setaffinity(0, all_cores[:cores])
            compare(folder, title, model, np.concatenate([for_one_core] * cores), cores)
        os.sched_setaffinity(0, all_cores)
