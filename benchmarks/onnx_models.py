"""ONNX Runtime: recording against bare sessions."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime

from airflow_plugin.core.base.host import usable_cores
from benchmarks.measuring import in_turn, middle, quantgate, ratio, report, seconds
from benchmarks.recording import cached

BEST_LOOPS_SECONDS = 20


def resnet_18(folder):
    """In float and in INT8. Its weights are random, which does not change its speed."""
    np.savez(folder / "calibration.npz", image=np.random.default_rng(0).normal(size=(4, 3, 224, 224)).astype("f"))
    models = {kind: folder / f"{kind}.onnx" for kind in ("float", "int8")}
    source = ["--model", "tests.support.networks:ResNet18", "--dataset", folder / "calibration.npz"]
    quantgate("export", *source, "--format", "onnx", "--output", models["float"])
    quantgate("quantize", "--model", models["float"], "--calibration", source[-1], "--output", models["int8"])
    return models


def bare_loops(model, images, loops, batch_size):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores().number // loops

    def loop(share):
        session = onnxruntime.InferenceSession(model, options)
        batches = (share[start : start + batch_size] for start in range(0, len(share), batch_size))
        return [session.run(None, {"image": batch}) for batch in batches]

    with ThreadPoolExecutor(loops) as pool:
        return seconds(lambda: list(pool.map(loop, np.array_split(images, loops))))


def recording(folder, title, model):
    probe = np.random.default_rng(0).normal(size=(128, 3, 224, 224)).astype("f")
    ways = {
        (loops, size): bare_loops(model, probe, loops, size) for loops in (1, usable_cores().number) for size in (1, 8)
    }
    best = min(ways, key=ways.get)
    images = np.resize(probe, (int(len(probe) * BEST_LOOPS_SECONDS / ways[best]), *probe.shape[1:]))
    np.savez(folder / "images.npz", image=images)
    times = in_turn(
        own=lambda: quantgate("record", "--model", model, "--dataset", cached(folder / "images.npz")).seconds,
        bare=lambda: bare_loops(model, images, *best),
    )
    report(
        f"{title}: the best loops and batch size are {best}, at {len(images) / middle(times['bare']):.0f} a second; "
        f"ours is {ratio(times['bare'], times['own'])} of that"
    )


def run(folder):
    for kind, model in resnet_18(folder).items():
        recording(folder, f"ResNet-18 in {kind}", model)
