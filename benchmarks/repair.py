"""The whole `quantgate repair` command beside NNCF's accuracy control, and how often its result holds on new data."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from airflow_plugin.core.backends.tflite.graph import TfliteGraph
from benchmarks.measuring import DATA, in_turn, middle, quantgate, ratio, repair_into, report, rival
from tests.support.faults import photo_crops, with_hard_layers
from tests.support.running import Quantgate, bare_outputs

SPLITS = 20


def install_nncf(folder):
    yield [sys.executable, "-m", "venv", folder]
    yield [folder / "bin/pip", "install", "--quiet", "nncf==3.4.0", "openvino==2026.5.1"]


def held_out_drop(model, repaired, held_out):
    """By the bare interpreter, so that the product does not mark its own work."""
    arrays = np.load(held_out)
    before, after = (bare_outputs(side, arrays["x"]).argmax(axis=1) == arrays["label"] for side in (model, repaired))
    return before.mean() - after.mean()


def write_parts(folder, arrays, calibration_photos):
    """The first photos of a seeded order calibrate, and of the others half tune and half are held out."""
    photos = arrays["photo"].astype(int)
    place = np.random.default_rng(0).permutation(photos.max() + 1)[photos]
    parts = np.where(place < calibration_photos, 0, 1 + place % 2)
    paths = [folder / f"{name}.npz" for name in ("calibration", "tuning", "held_out")]
    for part, path in enumerate(paths):
        np.savez(path, **{name: array[parts == part] for name, array in arrays.items()})
    return paths


def beside_nncf(title, model, parts, budget):
    calibration, tuning, held_out = parts
    plain, repaired, results = tuning.with_name("plain.tflite"), tuning.with_name("repaired.tflite"), {}
    given = ["--model", model, "--calibration", calibration]
    quantgate("quantize", *given, "--output", plain)

    def own():
        search = ["--dataset", tuning, "--group-by", "photo", "--max-accuracy-drop", budget]
        results["own"] = repair_into(repaired, *given, *search)
        return results["own"].seconds

    def nncf():
        script = [rival("nncf", install_nncf) / "bin/python", Path(__file__).with_name("nncf_repair.py")]
        started, without_telemetry = time.time(), os.environ | {"CI": "true", "NNCF_CI": "1"}
        printed = subprocess.check_output([*script, model, *parts, str(budget)], env=without_telemetry)
        results["nncf"] = json.loads(printed.splitlines()[-1])
        return results["nncf"]["finished"] - started

    times = in_turn(own=own, nncf=nncf)
    summary, theirs, graph = results["own"].summary, results["nncf"], TfliteGraph(repaired.read_bytes())
    weighted = [layer for layer in graph.layers() if layer.has_weights]
    in_float = sum(graph.dtype(layer.outputs[0]) == "float32" for layer in weighted)
    report(f"{title}, budget {budget:.0%}: plain INT8 loses {held_out_drop(model, plain, held_out):.1%} when held out")
    report(
        f"  ours loses {held_out_drop(model, repaired, held_out):.1%} with {in_float} of {len(weighted)} layers "
        f"in float, after {summary['trials']} trials and {summary['probes']} probes: {summary['reason']}"
    )
    report(f"  NNCF loses {theirs['drop']:.1%} with {theirs['in_float']} of {theirs['layers']} in float")
    report(f"  ours takes {middle(times['own']):.0f} s, {ratio(times['own'], times['nncf'])} of NNCF's time")


def planted_faults(folder):
    for name, side, divide_by, places, budget in [
        ("pretrainedResnet", 32, 1, (1, 6), 0.12),
        ("vww_96_float", 96, 255, (4, 20), 0.05),
    ]:
        model = DATA / f"mlperf-tiny/{name}.tflite"
        crops = photo_crops(DATA, model, side, divide_by, crops_per_photo=3)
        parts = write_parts(folder, crops, calibration_photos=50)
        for count in (1, 2):
            hard = with_hard_layers(model, folder / "hard.tflite", places[:count], crops["x"][0])
            beside_nncf(f"{name} with {count} hard layers", hard, parts, budget)
        calibration = dict(np.load(parts[0]))
        calibration["x"][7] *= 255
        np.savez(parts[0], **calibration)
        beside_nncf(f"{name} with an outlier", model, parts, budget)


def resnet_50(folder):
    from huggingface_hub import hf_hub_download

    store, photos = Quantgate(folder), DATA / "imagenet-500"
    arrays = store.arrays("dataset", source=photos / "images", classes=photos / "classes.txt", preset="torchvision")
    samples = {"x": arrays["image"], "label": arrays["label"], "photo": np.arange(500).astype(str)}
    parts = write_parts(folder, samples, calibration_photos=50)
    source = ["--model", "tests.support.networks:ResNet50", "--dataset", parts[0], "--format", "tflite"]
    weights, model = hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors"), folder / "resnet50.tflite"
    quantgate("export", *source, "--weights", weights, "--output", model)
    deep_network(with_hard_layers(model, folder / "hard.tflite", (5, 47), samples["x"][0]), parts)


def deep_network(model, parts, budget=0.05):
    (calibration, tuning, held_out), repaired = parts, model.with_name("repaired.tflite")
    given = ["--model", model, "--calibration", calibration, "--dataset", tuning, "--max-accuracy-drop", budget]
    measured = repair_into(repaired, *given)
    summary = measured.summary
    report(f"ResNet-50 with 2 hard layers, plain: {summary['tried'][0]['outcome']}")
    report(
        f"  {summary['trials']} trials and {summary['probes']} probes in {measured.seconds:.0f} s give "
        f"{summary['recipe']}, which loses {held_out_drop(model, repaired, held_out):.1%} when held out"
    )


def seeded_splits(folder, budget=0.05):
    """Nothing is planted, and the loss is spread over many layers, so the search must stop close to the budget."""
    store, model = Quantgate(folder), DATA / "mlperf-tiny/pretrainedResnet.tflite"
    crops = photo_crops(DATA, model, side=32, divide_by=1, crops_per_photo=6)
    calibration = store.npz("calibration", x=crops["x"][:150])
    others = store.npz("others", **{name: array[150:] for name, array in crops.items()})
    tuning, held_out = folder / "tuning.npz", folder / "held_out.npz"
    drops, verdicts = [], []
    for seed in range(SPLITS):
        for side, path in (("tuning", tuning), ("evaluation", held_out)):
            store.dataset(source=others, split=side, group_by="photo", tuning_share=0.5, seed=seed, output=path)
        given = {"group_by": "photo", "max_accuracy_drop": budget}
        repair = store.repair(model=model, calibration=calibration, dataset=tuning, **given)
        drops.append(held_out_drop(model, Path(repair.uri, "1", "model.tflite"), held_out))
        reference, candidate = (store.record(model=side, dataset=held_out) for side in (model, repair))
        evaluation = store.evaluate(reference=reference, candidate=candidate, dataset=held_out, group_by="photo")
        verdicts.append(store.gate(evaluation=evaluation, max_accuracy_drop=budget).summary["verdict"])
    report(
        f"Over {SPLITS} splits, {sum(drop <= budget for drop in drops)} held-out drops are within {budget:.0%} "
        f"(from {min(drops):.1%} to {max(drops):.1%}), and the gate passes {verdicts.count('pass')}"
    )


def run(folder):
    planted_faults(folder)
    resnet_50(folder)
    seeded_splits(folder)
