"""ONNX Runtime: recording against bare sessions, and a detector's repair beside NNCF's."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime

from airflow_plugin.core.base.host import usable_cores
from benchmarks.measuring import DATA, ROOT, in_turn, middle, quantgate, ratio, repair_into, report, rival, seconds
from benchmarks.nncf_detector import SIDE, labelled_by, mean_average_precision, samples
from benchmarks.recording import cached
from tests.support.real_models import DETECTOR_STEPS

BEST_LOOPS_SECONDS = 20
DETECTOR, SPLITS, RELATIVE_BUDGET = DATA / "detector/FastestDet.onnx", 3, 0.01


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


def install_nncf(folder):
    yield [sys.executable, "-m", "venv", folder]
    runtime = [f"onnx=={onnx.__version__}", f"onnxruntime=={onnxruntime.__version__}"]
    yield [folder / "bin/pip", "install", "--quiet", "nncf==3.4.0", "pycocotools", "opencv-python-headless", *runtime]


def detector_split(folder, arrays, seed):
    """Of the 128 photos, 32 calibrate, 48 tune and 48 are held out."""
    parts = calibration, tuning, held_out = [folder / f"{name}.npz" for name in ("calibration", "tuning", "held_out")]
    for path, rows in zip(parts, np.split(np.random.default_rng(seed).permutation(128), [32, 80]), strict=True):
        np.savez(path, **{name: array[rows] for name, array in arrays.items()})
    task = ["--task", "detection", "--decoder", "tests.support.own_code:fastest_det"]
    budget = ["--max-relative-drop", f"map={RELATIVE_BUDGET}"]
    given = ["--model", DETECTOR, "--calibration", calibration, "--dataset", tuning]
    own = repair_into(folder / "own.onnx", *given, *task, *budget)
    script = [rival("nncf-onnx", install_nncf) / "bin/python", "-m", "benchmarks.nncf_detector"]
    command = [*script, DETECTOR, calibration, tuning, str(RELATIVE_BUDGET), folder / "nncf.onnx"]
    without_telemetry = os.environ | {"CI": "true", "NNCF_CI": "1"}
    theirs = seconds(
        lambda: subprocess.run(command, check=True, cwd=ROOT, env=without_telemetry, stdout=subprocess.DEVNULL)
    )
    models = [onnx.load(path) for path in (DETECTOR, folder / "own.onnx", folder / "nncf.onnx")]
    before, *after = (mean_average_precision(model, samples(held_out)) for model in models)
    kept = [mean_average_precision(model, labelled_by(models[0], samples(held_out))) for model in models[1:]]
    sizes = [(folder / f"{name}.onnx").stat().st_size / 1000 for name in ("own", "nncf")]
    report(
        f"Detector, split {seed}: held out, ours loses {1 - after[0] / before:.1%} of {before:.3f} and NNCF's "
        f"{1 - after[1] / before:.1%}, at {sizes[0]:.0f} and {sizes[1]:.0f} kB; against the float model's detections "
        f"they score {kept[0]:.2f} and {kept[1]:.2f}; ours takes {own.seconds:.0f} s in "
        f"{own.summary['trials']} trials, {own.seconds / theirs:.2f}× NNCF's time. {own.summary['reason']} "
        + " ".join(own.summary["notes"])
    )


def detector(folder):
    coco = DATA / "coco-128"
    source = ["--source", coco / "images", "--labels", coco / "labels", "--classes", coco / "classes.txt"]
    steps = [word for name, value in DETECTOR_STEPS.items() for word in (f"--{name.replace('_', '-')}", value)]
    quantgate("dataset", *source, *steps, "--output", folder / "photos.npz")
    arrays = dict(np.load(folder / "photos.npz"))
    arrays["label"][..., 1:5] /= SIDE  # The decoder gives shares of the image, and an .npz must use the same units.
    for seed in range(SPLITS):
        detector_split(folder, arrays, seed)


def run(folder):
    for kind, model in resnet_18(folder).items():
        recording(folder, f"ResNet-18 in {kind}", model)
    detector(folder)
