"""The whole `quantgate record` command against the bare interpreter."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from airflow_plugin.core.base.host import usable_cores
from airflow_plugin.core.data.blocks import Block
from airflow_plugin.core.data.sources.tensor_records import write_tensor_records
from benchmarks.measuring import DATA, in_turn, middle, quantgate, ratio, report, seconds

BARE_SECONDS = 20
BARE_SCRIPT = """
import sys, numpy
from ai_edge_litert.interpreter import Interpreter
interpreter = Interpreter(sys.argv[1])
interpreter.allocate_tensors()
for sample in numpy.load(sys.argv[2])["x"]:
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], sample[None])
    interpreter.invoke()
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


def keras_mobilenet(folder):
    """MobileNetV2 at 224×224. Its weights are random, which does not change its speed."""
    script = "import keras, sys; keras.applications.MobileNetV2(weights=None).save(sys.argv[1])"
    subprocess.run([sys.executable, "-c", script, folder / "mobilenet.keras"], check=True, capture_output=True)
    return folder / "mobilenet.keras"


def mobilenet(folder):
    """The same in INT8."""
    np.savez(folder / "calibration.npz", x=np.random.default_rng(0).uniform(-1, 1, (4, 224, 224, 3)))
    words = [
        "--calibration",
        folder / "calibration.npz",
        "--interface",
        "int8",
        "--output",
        folder / "mobilenet.tflite",
    ]
    quantgate("quantize", "--model", keras_mobilenet(folder), *words)
    return folder / "mobilenet.tflite"


def samples_for(model, bare_seconds):
    probe = samples(model, 200)
    return samples(model, int(bare_seconds * 200 / min(seconds(lambda: bare_loop(model, probe)) for _ in range(9))))


def compare(folder, name, model):
    x = samples_for(model, BARE_SECONDS)
    np.savez(folder / "x.npz", x=x)
    write_records(folder / "x.tfrec", model, x)
    times = in_turn(
        npz=lambda: quantgate("record", "--model", model, "--dataset", cached(folder / "x.npz")).seconds,
        bare=lambda: seconds(lambda: bare_loop(model, x)),
        tfrec=lambda: quantgate("record", "--model", model, "--dataset", cached(folder / "x.tfrec")).seconds,
        limit=lambda: seconds(lambda: side_by_side(model, x)),
    )
    figures = ", ".join(f"{kind} {ratio(times['bare'], times[kind])}" for kind in ("npz", "tfrec", "limit"))
    report(f"{name}: bare {len(x) / middle(times['bare']):,.0f} a second over {middle(times['bare']):.0f} s; {figures}")
    shares = ", ".join(f"{kind} {ratio(times['limit'], times[kind])}" for kind in ("npz", "tfrec"))
    report(f"{name}, as a share of the limit: {shares}")


def ten_samples(folder, model):
    np.savez(folder / "x.npz", x=samples(model, 10))
    script = [sys.executable, "-c", BARE_SCRIPT, model, folder / "x.npz"]
    times = in_turn(
        own=lambda: quantgate("record", "--model", model, "--dataset", folder / "x.npz").seconds,
        bare=lambda: seconds(lambda: subprocess.run(script, check=True, capture_output=True)),
    )
    report(f"ten samples: {middle(times['own']):.2f} s, {ratio(times['own'], times['bare'])} a bare script")


def run(folder):
    tiny = DATA / "mlperf-tiny"
    if tiny.is_dir():
        compare(folder, "keyword spotting", tiny / "kws_ref_model.tflite")
        compare(folder, "ResNet", tiny / "pretrainedResnet_quant.tflite")
        compare(folder, "wake words", tiny / "vww_96_int8.tflite")
        ten_samples(folder, tiny / "kws_ref_model.tflite")
        for name, count in [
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
    compare(folder, "MobileNetV2", mobilenet(folder))
