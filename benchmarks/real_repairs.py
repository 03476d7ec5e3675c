"""Repairs of pretrained models beside NNCF's accuracy control, held to the bounds in real_repairs.json.

Each bound is for the mean over the splits, on held-out samples that a bare runtime answers.
QUANTGATE_BENCHMARK_CASES names some of that file's cases, with commas between them. For MiniLM,
QUANTGATE_BENCHMARK_SST2 names a table of SST-2, with a text, a tab and a label on each line.
"""

import contextlib
import json
import os
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from benchmarks.measuring import DATA, ROOT, ROUNDS, quantgate, repair_into, report, rival, seconds
from benchmarks.nncf_onnx import SIDE, labelled_by, mean_average_precision, outputs, samples
from tests.support.real_models import DETECTOR_STEPS
from tests.support.running import bare_outputs

EXPECTED = json.loads(Path(__file__).with_suffix(".json").read_text())
MOBILENET, MINILM = "timm/mobilenetv3_small_100.lamb_in1k", "sentence-transformers/all-MiniLM-L6-v2"
EVERY_PASS = ["equalize", "smooth", "split_outputs", "clip_ranges", "round_weights", "correct_bias"]


def install_nncf(folder):
    yield [sys.executable, "-m", "venv", folder]
    runtime = [f"onnx=={onnx.__version__}", f"onnxruntime=={onnxruntime.__version__}"]
    yield [folder / "bin/pip", "install", "--quiet", "nncf==3.4.0", "pycocotools", "opencv-python-headless", *runtime]


def nncf(kind, model, calibration, tuning, budget, most_seconds=None):
    """Its seconds, and its model unless it was stopped."""
    (output := tuning.with_name("nncf.onnx")).unlink(missing_ok=True)
    command = [rival("nncf-onnx", install_nncf) / "bin/python", "-m", "benchmarks.nncf_onnx", kind, model]
    command += [calibration, tuning, str(budget), output]
    without_telemetry = os.environ | {"CI": "true", "NNCF_CI": "1"}

    def search():
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(
                command, check=True, cwd=ROOT, env=without_telemetry, capture_output=True, timeout=most_seconds
            )

    return seconds(search), output if output.exists() else None


def split(folder, arrays, seed, **counts):
    """A file for each named part, and one of all the rest."""
    order = np.random.default_rng(seed).permutation(len(arrays["label"]))
    paths = [folder / f"{name}.npz" for name in (*counts, "held_out")]
    for path, rows in zip(paths, np.split(order, np.cumsum(list(counts.values()))), strict=True):
        np.savez(path, **{name: array[rows] for name, array in arrays.items()})
    return paths


@cache
def exported(folder, name, model_format):
    model = folder / f"{name.partition('/')[2]}.{model_format}"
    quantgate("export", "--model", f"hf://{name}", "--format", model_format, "--output", model)
    return model


def prepared(folder, *words):
    quantgate("dataset", *words, "--output", folder / "prepared.npz")
    return dict(np.load(folder / "prepared.npz"))


def with_every_pass(model, calibration):
    """INT8 throughout, by a recipe and with no search."""
    recipe, output = model.with_name("recipe.json"), calibration.with_name("passes.onnx")
    recipe.write_text(json.dumps({"format": "quantgate.recipe", "format_version": 1, "recipe": {"passes": EVERY_PASS}}))
    quantgate("quantize", "--model", model, "--calibration", calibration, "--recipe", recipe, "--output", output)
    return output


def figures_of(own, repaired, model, score):
    summary, size = own.summary, repaired.stat().st_size
    report(f"  {summary['reason']}")
    return score(repaired) | {
        "size_over_plain": size / summary["tried"][0]["size_bytes"],
        "size_over_float": size / model.stat().st_size,
        "latency_over_float": summary["float_latency_ratio"] or np.nan,
        "float_operators": len(summary["float_operators"]),
        "seconds": own.seconds,
    }


def beside(figures, repaired, score, seconds, theirs):
    figures["time_over_nncf"] = figures["seconds"] / seconds
    if theirs:
        figures |= named("nncf", score(theirs)) | {"size_over_nncf": repaired.stat().st_size / theirs.stat().st_size}
        figures["agreement_beyond_nncf"] = figures["agreement"] - figures["nncf_agreement"]
    return figures


def named(prefix, figures):
    return {f"{prefix}_{name}": value for name, value in figures.items()}


def top_classes(model, held_out):
    if model.suffix == ".tflite":
        return bare_outputs(model, np.load(held_out)["image"]).argmax(axis=1)
    return np.concatenate(outputs(onnx.load(model), samples(held_out))).argmax(axis=1)


def classifier(folder, name, budget, tuning_count, kind=None, limits=(), is_only_timed=False):
    """COCO's 128 photos calibrate. Where only its time counts, NNCF is stopped at two and a half times ours."""
    model, photos = exported(folder, name, "onnx" if kind else "tflite"), DATA / "imagenet-500"
    others = prepared(folder, "--source", DATA / "coco-128/images", "--model", model)["image"]
    np.savez(calibration := folder / "calibration.npz", image=others, label=np.zeros(len(others), int))
    arrays = prepared(folder, "--source", photos / "images", "--classes", photos / "classes.txt", "--model", model)
    in_integers = with_every_pass(model, calibration) if kind == "classifier" else None
    for seed in range(ROUNDS):
        tuning, held_out = split(folder, arrays, seed, tuning=tuning_count)
        labels, expected = np.load(held_out)["label"], top_classes(model, held_out)

        def score(path, labels=labels, expected=expected, held_out=held_out):
            actual = top_classes(path, held_out)
            return {
                "drop": np.mean(expected == labels) - np.mean(actual == labels),
                "agreement": np.mean(actual == expected),
            }

        given = ["--model", model, "--calibration", calibration, "--dataset", tuning, "--max-accuracy-drop", budget]
        own = repair_into(repaired := folder / f"repaired{model.suffix}", *given, *limits)
        figures = {"float_top1": np.mean(expected == labels)} | figures_of(own, repaired, model, score)
        if kind:
            theirs = nncf(kind, model, calibration, tuning, budget, 2.5 * own.seconds if is_only_timed else None)
            figures = beside(figures, repaired, score, *theirs)
        yield figures | (named("int8", score(in_integers)) if in_integers else {})


def detector(folder, budget=0.01):
    """Its agreement is its mAP against the float model's own detections, and its drop a share of its mAP."""
    (model := folder / "detector.onnx").write_bytes((DATA / "detector/FastestDet.onnx").read_bytes())
    coco, in_float = DATA / "coco-128", onnx.load(model)
    steps = [word for name, value in DETECTOR_STEPS.items() for word in (f"--{name.replace('_', '-')}", value)]
    arrays = prepared(
        folder, "--source", coco / "images", "--labels", coco / "labels", "--classes", coco / "classes.txt", *steps
    )
    arrays["label"][..., 1:5] /= SIDE  # The decoder gives shares of the image, and an .npz must use the same units.
    for seed in range(ROUNDS):
        calibration, tuning, held_out = split(folder, arrays, seed, calibration=32, tuning=48)

        def score(path, held_out=held_out):
            quantized, items = onnx.load(path), samples(held_out)
            return {
                "drop": 1 - mean_average_precision(quantized, items) / mean_average_precision(in_float, items),
                "agreement": mean_average_precision(quantized, labelled_by(in_float, items)),
            }

        given = ["--model", model, "--calibration", calibration, "--dataset", tuning, "--task", "detection"]
        given += ["--decoder", "tests.support.own_code:fastest_det", "--max-relative-drop", f"map={budget}"]
        own = repair_into(repaired := folder / "repaired.onnx", *given)
        figures = figures_of(own, repaired, model, score) | named("int8", score(with_every_pass(model, calibration)))
        yield beside(figures, repaired, score, *nncf("detector", model, calibration, tuning, budget))


def neighbours(model, texts):
    """The ten nearest of each text, by the library's own tokenizer and a bare session."""
    from transformers import AutoTokenizer

    tokenizer, session = AutoTokenizer.from_pretrained(MINILM), onnxruntime.InferenceSession(model)
    names = [value.name for value in session.get_inputs()]
    encoded = (tokenizer(text, return_tensors="np") for text in map(str, texts))
    vectors = np.concatenate([session.run(None, {name: tokens[name] for name in names})[0] for tokens in encoded])
    similarities = vectors @ vectors.T
    np.fill_diagonal(similarities, -np.inf)
    return list(map(set, np.argsort(-similarities, axis=1)[:, :10]))


def minilm(folder):
    """Its agreement is the share of each text's neighbours that it keeps."""
    if not (table := os.environ.get("QUANTGATE_BENCHMARK_SST2")):
        return report("MiniLM is left out, since QUANTGATE_BENCHMARK_SST2 is not set")
    texts = [line.partition("\t")[0] for line in Path(table).read_text().splitlines()]
    model, calibration, tuning = exported(folder, MINILM, "onnx"), folder / "calibration.txt", folder / "tuning.txt"
    for seed in range(ROUNDS):
        *parts, held_out = np.split(np.random.default_rng(seed).permutation(texts), [100, 400])
        for path, part in zip((calibration, tuning), parts, strict=True):
            path.write_text("\n".join(part))

        def score(path, held_out=held_out):
            pairs = zip(neighbours(model, held_out), neighbours(path, held_out), strict=True)
            return {"agreement": np.mean([len(expected & actual) / 10 for expected, actual in pairs])}

        given = ["--model", f"hf://{MINILM}", "--mode", "dynamic", "--calibration", calibration, "--dataset", tuning]
        own = repair_into(repaired := folder / "repaired.onnx", *given, "--max-drop", "same_neighbours=0.03")
        yield figures_of(own, repaired, model, score)


CASES = {
    "mobilenet_onnx": partial(
        classifier, name=MOBILENET, budget=0.02, tuning_count=200, kind="classifier", is_only_timed=True
    ),
    "efficientnet": partial(
        classifier, name="timm/efficientnet_b0.ra_in1k", budget=0.01, tuning_count=100, kind="classifier"
    ),
    "vit": partial(
        classifier,
        name="timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
        budget=0.01,
        tuning_count=100,
        kind="transformer",
        limits=["--mode", "dynamic"],
    ),
    "detector": detector,
    "mobilenet_8_bits": partial(
        classifier, name=MOBILENET, budget=0.06, tuning_count=200, limits=["--integer-only", "--no-allow-int16"]
    ),
    "mobilenet_16_bits": partial(classifier, name=MOBILENET, budget=0.03, tuning_count=200, limits=["--integer-only"]),
    "minilm": minilm,
}


def in_words(figures):
    return ", ".join(f"{name} {value:.4g}" for name, value in figures.items())


def run(folder):
    missed = []
    for case in os.environ.get("QUANTGATE_BENCHMARK_CASES", ",".join(CASES)).split(","):
        splits = []
        for figures in CASES[case](folder):
            report(f"{case}, split {len(splits)}: {in_words(figures)}")
            splits.append(figures)
        if splits:
            means = {name: np.mean([each[name] for each in splits if name in each]) for name in splits[0]}
            report(f"{case}, mean: {in_words(means)}")
            for name, (least, most) in EXPECTED[case].items():
                if (least is not None and means[name] < least) or (most is not None and means[name] > most):
                    missed.append(f"{case} has {name} {means[name]:.4g}")
    if missed:
        sys.exit(f"Beyond their bounds: {'; '.join(missed)}")
