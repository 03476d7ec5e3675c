"""Recognisers, a tagger and an embedder from the Hub, against their own libraries, peers' metrics and bare sessions.

QUANTGATE_BENCHMARK_TEXT names a folder with `speech`, which has sounds and their metadata.csv, `tagged.iob2` in
Universal NER's form, and `pairs.csv`, which is the STS benchmark's test set with no heading.
"""

import csv
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import soundfile
import soxr

from airflow_plugin.core.base.host import usable_cores
from airflow_plugin.core.data.blocks import single_samples
from airflow_plugin.core.data.parts import PartsSource
from airflow_plugin.core.documents.dataset import DatasetIndex
from airflow_plugin.core.tasks.speech import normalised
from benchmarks.measuring import in_turn, quantgate, ratio, report, seconds

CLIPS_COMPARED, SENTENCES_COMPARED = 30, 300


def word_error_rate(name, data):
    import jiwer
    from transformers import pipeline

    recogniser, answers = pipeline("automatic-speech-recognition", name), []
    rows = list(csv.reader((data / "metadata.csv").open()))[1 : CLIPS_COMPARED + 1]
    for file, _ in rows:
        sound = soxr.resample(*soundfile.read(data / file, dtype="float32"), 16000)
        answers.append(recogniser(sound, **{"generate_kwargs": {"num_beams": 1}} if "whisper" in name else {})["text"])
    return "wer", len(rows), jiwer.wer([normalised(text) for _, text in rows], list(map(normalised, answers)))


def entity_f1(name, data):
    from seqeval.metrics import f1_score
    from transformers import AutoModelForTokenClassification, AutoTokenizer

    model, tokenizer = AutoModelForTokenClassification.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    truths, answers = [], []
    for sentence in data.read_text().split("\n\n")[:SENTENCES_COMPARED]:
        _, words, tags, *_ = zip(*(line.split("\t") for line in sentence.splitlines() if line[0] != "#"), strict=True)
        pieces = tokenizer(list(words), is_split_into_words=True, return_tensors="pt")
        best = model(**pieces).logits[0].argmax(-1).tolist()
        answers.append([model.config.id2label[best[pieces.word_ids().index(place)]] for place in range(len(words))])
        truths.append(list(tags))
    return "entity_f1", len(truths), f1_score(truths, answers)


def spearman(name, data):
    from scipy.stats import spearmanr
    from sentence_transformers import SentenceTransformer

    *texts, scores = zip(*csv.reader(data.open()), strict=True)
    first, second = (SentenceTransformer(name).encode(list(side), normalize_embeddings=True) for side in texts)
    return "spearman", 2 * len(scores), spearmanr((first * second).sum(axis=1), np.array(scores, float))[0]


MODELS = {
    "facebook/wav2vec2-base-960h": ("speech", word_error_rate),
    "openai/whisper-tiny": ("speech", word_error_rate),
    "dslim/bert-base-NER": ("tagged.iob2", entity_f1),
    "sentence-transformers/all-MiniLM-L6-v2": ("pairs.csv", spearman),
}


def bare_sessions(model, dataset):
    """A session for each core, on samples that are in memory."""
    source = PartsSource.in_folder(Path(dataset), DatasetIndex.read_from(Path(dataset)))
    samples, options = iter([sample.arrays for sample in single_samples(source.read())]), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = [onnxruntime.InferenceSession(f"{model}/1/model.onnx", options) for _ in range(usable_cores().number)]
    with ThreadPoolExecutor(len(sessions)) as pool:
        return seconds(lambda: list(pool.map(lambda own: [own.run(None, inputs) for inputs in samples], sessions)))


def measure(name, data, peer):
    def stage(*words, **options):
        return quantgate(*words, "--no-reuse", keep=True, **options)

    def prepared(*more):
        return stage("dataset", "--source", data, "--model", model, *more)

    def recorded(model, dataset, **options):
        return stage("record", "--model", model, "--dataset", dataset, "--batch-size", 1, **options)

    model = stage("export", "--model", f"hf://{name}", "--format", "onnx").uri
    metric, count, expected = peer(name, data)
    few = prepared("--count", count).uri
    sides = ["--reference", recording := recorded(model, few).uri, "--candidate", recording]
    found = stage("evaluate", *sides, "--dataset", few, "--ignore", "identical_samples").summary["metrics"][metric]
    report(f"{name}: {metric} {found['reference']:.4%} on {count:,} samples, and {expected:.4%} by its library")

    whole, small = prepared(), stage("quantize", "--model", model).uri
    times = in_turn(bare=lambda: bare_sessions(small, whole.uri), ours=lambda: recorded(small, whole.uri, memory=True))
    tenth = recorded(small, prepared("--count", whole.summary["count"] // 10).uri, memory=True)
    ours = times["ours"][0]
    share = ratio(times["bare"], [each.seconds for each in times["ours"]])
    while_running = whole.summary["count"] / ours.summary["samples_per_second"]
    report(
        f"{whole.summary['count']:,} samples take {ours.seconds:.0f} s, at {share} the speed of bare sessions, "
        f"or {times['bare'][0] / while_running:.2f}× without the start; "
        f"{ours.megabytes:,.0f} MB, and {tenth.megabytes:,.0f} MB on a tenth of them"
    )


def run(folder):
    if not (data := os.environ.get("QUANTGATE_BENCHMARK_TEXT")):
        return report("It is left out, since QUANTGATE_BENCHMARK_TEXT is not set")
    for name, (file, peer) in MODELS.items():
        measure(name, Path(data, file), peer)
