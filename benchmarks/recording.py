"""The whole `quantgate record` command against the bare interpreter and against Arm MLIA."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from airflow_plugin.core.data.blocks import Block
from airflow_plugin.core.data.tensor_records import write_tensor_records
from airflow_plugin.core.environment.host import usable_cores
from benchmarks.measuring import DATA, in_turn, middle, quantgate, ratio, report, rival, seconds

BARE_SECONDS = 20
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


def bare_loop(model, x):
    interpreter = Interpreter(str(model), num_threads=1)
    interpreter.allocate_tensors()
    source, result = interpreter.get_input_details()[0]["index"], interpreter.get_output_details()[0]["index"]
    outputs = []
    for row in range(len(x)):
        interpreter.set_tensor(source, x[row : row + 1])
        interpreter.invoke()
        outputs.append(interpreter.get_tensor(result))


def side_by_side(model, x):
    cores = usable_cores().number
    with ThreadPoolExecutor(cores) as pool:
        list(pool.map(lambda share: bare_loop(model, share), np.array_split(x, cores)))


def cached(path):
    """The file, just read, since the bare loop's array is in memory too and a host may drop idle pages."""
    with path.open("rb") as file:
        while file.read(1 << 22):
            pass
    return path


def samples(model, count):
    return np.random.default_rng(0).integers(
        -128, 128, (count, *Interpreter(str(model)).get_input_details()[0]["shape"][1:]), "i1"
    )


def write_records(path, model, x):
    with path.open("wb") as file:
        meta = write_tensor_records(
            file, [Block({Interpreter(str(model)).get_input_details()[0]["name"]: x}, np.arange(len(x)))]
        )
    path.with_name(f"{path.name}.meta").write_text(json.dumps(meta))
    return path


def mobilenet(folder):
    """MobileNetV2 at 224×224 in INT8. Its weights are random, which does not change its speed."""
    script = "import keras, sys; keras.applications.MobileNetV2(weights=None).save(sys.argv[1])"
    subprocess.run([sys.executable, "-c", script, folder / "mobilenet.keras"], check=True, capture_output=True)
    np.savez(folder / "calibration.npz", x=np.random.default_rng(0).uniform(-1, 1, (4, 224, 224, 3)))
    words = [
        "--calibration",
        folder / "calibration.npz",
        "--interface",
        "int8",
        "--output",
        folder / "mobilenet.tflite",
    ]
    quantgate("quantize", "--model", folder / "mobilenet.keras", *words)
    return folder / "mobilenet.tflite"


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


def compare(folder, name, model, with_mlia):
    probe = samples(model, 200)
    x = samples(model, int(BARE_SECONDS * len(probe) / min(seconds(lambda: bare_loop(model, probe)) for _ in range(9))))
    np.savez(folder / "x.npz", x=x)
    write_records(folder / "x.tfrec", model, x)
    times = in_turn(
        npz=lambda: quantgate("record", "--model", model, "--dataset", cached(folder / "x.npz")).seconds,
        bare=lambda: seconds(lambda: bare_loop(model, x)),
        tfrec=lambda: quantgate("record", "--model", model, "--dataset", cached(folder / "x.tfrec")).seconds,
        limit=lambda: seconds(lambda: side_by_side(model, x)),
        **({"mlia": against_mlia(folder, model, x)} if with_mlia else {}),
    )
    figures = ", ".join(f"{kind} {ratio(times['bare'], times[kind])}" for kind in ("npz", "tfrec", "limit"))
    report(f"{name}: bare {len(x) / middle(times['bare']):,.0f} a second over {middle(times['bare']):.0f} s; {figures}")
    if with_mlia:
        figures = ", ".join(f"{kind} {ratio(times['mlia'], times[kind])}" for kind in ("tfrec", "limit"))
        report(f"{name}: MLIA {len(x) / middle(times['mlia']):,.0f} a second; {figures}")


def run(folder):
    tiny = DATA / "mlperf-tiny"
    if tiny.is_dir():
        compare(folder, "keyword spotting", tiny / "kws_ref_model.tflite", True)
        compare(folder, "ResNet", tiny / "pretrainedResnet_quant.tflite", False)
        compare(folder, "wake words", tiny / "vww_96_int8.tflite", True)
        for name, count in [
            ("kws_ref_model", 10),
            ("kws_ref_model", 100_000),
            ("kws_ref_model", 1_000_000),
            ("vww_96_int8", 20_000),
        ]:
            np.savez(folder / "x.npz", x=samples(tiny / f"{name}.tflite", count))
            measured = quantgate(
                "record", "--model", tiny / f"{name}.tflite", "--dataset", folder / "x.npz", memory=True
            )
            report(f"{name}, {count:,} samples: {measured.seconds:.2f} s and {measured.megabytes:.0f} MB")
    else:
        report("MLPerf Tiny: skipped, since the reference data is absent")
    compare(folder, "MobileNetV2", mobilenet(folder), False)
