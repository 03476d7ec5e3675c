"""Models from the Hub: a first check against a plain script, and the float figures against the libraries' pipelines.

QUANTGATE_BENCHMARK_SST2 names SST-2's validation set, with a text, a tab and a label on each line.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.measuring import DATA, ROOT, in_turn, middle, quantgate, ratio, report, seconds

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
VIT = "google/vit-base-patch16-224"


def check(model, dataset, *more):
    return quantgate("check", "--model", f"hf://{model}", "--dataset", dataset, *more, "--no-fail-if-rejected")


def run(folder):
    from transformers import pipeline

    photos = sorted((DATA / "imagenet-500/images").glob("*/*"))[::5]
    for path in photos:
        (folder / "photos" / path.parent.name).mkdir(parents=True)
        (folder / "photos" / path.parent.name / path.name).symlink_to(path)
    classifier, ids = pipeline("image-classification", VIT), (DATA / "imagenet-500/classes.txt").read_text().split()
    labels = [classifier.model.config.id2label[ids.index(path.parent.name)] for path in photos]
    own = np.mean([classifier(str(path))[0]["label"] == label for path, label in zip(photos, labels, strict=True)])
    figures = check(VIT, folder / "photos").summary["figures"]
    report(f"ViT on {len(photos)} photos: float top-1 {figures['reference_top1']:.2%}, and the pipeline's {own:.2%}")

    if not (table := os.environ.get("QUANTGATE_BENCHMARK_SST2")):
        return report("DistilBERT is left out, since QUANTGATE_BENCHMARK_SST2 is not set")
    texts, labels = zip(*(line.split("\t") for line in Path(table).read_text().splitlines()), strict=True)
    answers = pipeline("text-classification", DISTILBERT)(list(texts))
    own = np.mean(
        [(answer["label"] == "POSITIVE") == int(label) for answer, label in zip(answers, labels, strict=True)]
    )
    script = [sys.executable, "-P", ROOT / "benchmarks/plain_hub_check.py", DISTILBERT, table, folder]
    rounds = in_turn(
        plain=lambda: seconds(lambda: subprocess.run(script, check=True, capture_output=True)),
        default=lambda: check(DISTILBERT, table),
        stated=lambda: check(DISTILBERT, table, "--batch-size", 1),
    )
    default, stated = ([each.seconds for each in rounds[name]] for name in ("default", "stated"))
    accuracy = rounds["default"][0].summary["figures"]["reference_top1"]
    report(f"DistilBERT on {len(texts)} sentences: float accuracy {accuracy:.2%}, and the pipeline's {own:.2%}")
    report(
        f"Its first check takes {middle(default):.0f} s, {ratio(default, rounds['plain'])} the script, "
        f"or {ratio(stated, rounds['plain'])} with a batch size of 1"
    )
