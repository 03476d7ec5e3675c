"""The whole `quantgate record` command on each kind of target, against bare loops of the same runtime."""

import os
import subprocess
import sys
from unittest import mock

import numpy as np

from airflow_plugin.core.base.host import usable_cores
from benchmarks.measuring import DATA, in_turn, middle, quantgate, ratio, report
from benchmarks.recording import cached
from tests.support.devices import Device

BARE_SECONDS = 20
BARE_LOOP = """
import sys, time, numpy
model, runtime, part, parts = sys.argv[1], sys.argv[3], int(sys.argv[4]), int(sys.argv[5])
samples = numpy.array_split(numpy.load(sys.argv[2])["x"], parts)[part]
if runtime == "micro":
    from tflite_micro.python.tflite_micro.runtime import Interpreter
    interpreter = Interpreter.from_file(model, arena_size=1 << 20)
    give, take = lambda sample: interpreter.set_input(sample, 0), lambda: interpreter.get_output(0)
else:
    from ai_edge_litert.interpreter import Interpreter
    interpreter = Interpreter(model, num_threads=1)
    interpreter.allocate_tensors()
    source, result = interpreter.get_input_details()[0]["index"], interpreter.get_output_details()[0]["index"]
    give, take = lambda sample: interpreter.set_tensor(source, sample), lambda: interpreter.get_tensor(result)
start, outputs = time.perf_counter(), []
for sample in samples:
    give(sample[None])
    interpreter.invoke()
    outputs.append(take())
print(time.perf_counter() - start)
"""


def bare_seconds(model, data, runtime, loops):
    """Only the loops are timed, and not their start."""
    command = [sys.executable, "-c", BARE_LOOP, model, data, runtime]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    running = [subprocess.Popen([*command, str(part), str(loops)], **pipes) for part in range(loops)]
    return max(float(loop.communicate()[0]) for loop in running)


def random_samples(path, model, count):
    from ai_edge_litert.interpreter import Interpreter

    detail = Interpreter(str(model)).get_input_details()[0]
    values = np.random.default_rng(0).integers(0, 256, (count, *detail["shape"][1:]), "u1")
    np.savez(path, x=values.view(detail["dtype"]))
    return path


def compare(folder, model, target, runtime, loops):
    each = bare_seconds(model, random_samples(folder / "x.npz", model, 100), runtime, 1) / 100
    data = random_samples(folder / "x.npz", model, count := int(loops * BARE_SECONDS / each))
    times = in_turn(
        bare=lambda: bare_seconds(model, data, runtime, loops),
        ours=lambda: quantgate("record", "--model", model, "--dataset", cached(data), "--target", target).seconds,
    )
    milliseconds = 1000 * middle(times["bare"]) * loops / count
    report(
        f"{model.name}, {milliseconds:.2f} ms: {ratio(times['bare'], times['ours'])} of {loops} bare loops on {runtime}"
    )


def run(folder):
    for name in ("kws_ref_model", "pretrainedResnet_quant", "vww_96_int8", "ad01_int8"):
        compare(folder, DATA / "mlperf-tiny" / f"{name}.tflite", "tflite-micro", "micro", usable_cores().number)
    with Device(folder / "device") as device, mock.patch.dict(os.environ, HOME=str(device.client_home)):
        for name in ("mobilenet_v2_1.0_224_quant", "deeplabv3_mnv2_dm05_pascal_quant"):
            compare(folder, DATA / "coral" / f"{name}.tflite", device.url, "litert", 1)
