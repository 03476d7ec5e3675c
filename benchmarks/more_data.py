"""A whole first check of a model from the Hub and of a language model, on some text and on ten times as much."""

import json

from huggingface_hub import snapshot_download

from benchmarks.language_models import MANUAL, MODEL
from benchmarks.measuring import quantgate, report

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


def compare(folder, name, count, words_each, *options):
    words, measured = MANUAL.split(), []
    for size in (count, 10 * count):
        starts = range(0, len(words) - words_each, (len(words) - words_each) // size)[:size]
        texts = [" ".join(words[start : start + words_each]) for start in starts]
        (path := folder / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        arguments = ["--model", f"hf://{name}", "--dataset", path, *options, "--no-fail-if-rejected"]
        measured.append(quantgate("check", *arguments, memory=True))
    few, many = measured
    report(
        f"{name}: {count:,} texts of {words_each} words take {few.seconds:.0f} s and {few.megabytes:,.0f} MB, and ten "
        f"times as many {many.seconds / few.seconds:.1f}× the time and {many.megabytes / few.megabytes:.2f}× the memory"
    )


def run(folder):
    for name in (EMBEDDER, MODEL):
        snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    compare(folder, EMBEDDER, 1000, 12)
    compare(folder, MODEL, 30, 40, "--mode", "Q8_0")
