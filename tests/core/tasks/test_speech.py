"""Error rates against jiwer's, from files of transcripts and from a tiny model that hears."""

import csv
import json
from pathlib import Path

import jiwer
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import soundfile
from onnx import helper

from airflow_plugin.core.tasks.speech import normalised
from tests.support.onnx_models import save, value
from tests.support.running import refused
from tests.support.texts import sentences

IDS = [f"clips/{number}" for number in range(120)]
TRUTHS = [text.replace("café", "tea") for text in sentences(len(IDS))]


def misheard(texts, share, seed):
    random = np.random.default_rng(seed)
    return [
        " ".join(
            random.choice(["", "other", f"{word} too"]) if random.random() < share else word for word in text.split()
        )
        for text in texts
    ]


BEFORE, AFTER = misheard(TRUTHS, 0.05, 1), misheard(TRUTHS, 0.2, 2)


def table(path, texts, heading="transcription", ids=IDS, **columns):
    with path.open("w", newline="") as file:
        rows = zip([f"{name}.wav" for name in ids], texts, *columns.values(), strict=True)
        csv.writer(file).writerows([("file_name", heading, *columns), *rows])
    return path


def lines(path, texts, form):
    path.write_text("".join(form.format(id=name, text=text) + "\n" for name, text in zip(IDS, texts, strict=True)))
    return path


def folder_of_texts(path, texts):
    (path / "clips").mkdir(parents=True)
    for name, text in zip(IDS, texts, strict=True):
        (path / f"{name}.wav.txt").write_text(text.replace(" ", "\n", 1))
    return path


def manifest(path, texts):
    rows = [
        {"audio_filepath": f"/data/{name}.flac", "text": truth, "pred_text": text}
        for name, truth, text in zip(IDS, TRUTHS, texts, strict=True)
    ]
    path.write_text("\n".join(map(json.dumps, rows[::-1])))
    return path


FORMS = {
    "a table": lambda path, texts: table(path.with_suffix(".csv"), texts, "Hypothesis"),
    "Kaldi's": lambda path, texts: lines(path, texts, "{id} {text}"),
    "sclite's": lambda path, texts: lines(path, texts, "{text} ({id})"),
    "NeMo's, in another order": lambda path, texts: manifest(path.with_suffix(".jsonl"), texts),
    "a file for each": folder_of_texts,
}


def evaluate(quantgate, before=BEFORE, after=AFTER, truths=TRUTHS, **more):
    files = {"reference": before, "candidate": after, "dataset": truths}
    speakers = {"speaker": ["ann", "bo"] * (len(IDS) // 2)}
    paths = {name: table(quantgate.folder / f"{name}.csv", texts, **speakers) for name, texts in files.items() if texts}
    return quantgate.evaluate(**paths, task="speech", **more)


@pytest.mark.parametrize("form", FORMS)
def test_the_error_rates_are_jiwers_however_a_runtime_wrote_its_transcripts(quantgate, tmp_path, form):
    metrics = quantgate.evaluate(
        reference=table(tmp_path / "float.csv", [text.upper() + "." for text in BEFORE]),
        candidate=FORMS[form](tmp_path / "int8.txt", AFTER),
        dataset=table(tmp_path / "metadata.csv", TRUTHS),
        task="speech",
    ).summary["metrics"]
    for side, texts in (("reference", BEFORE), ("candidate", AFTER)):
        tidy = [" ".join(text.split()) for text in texts]
        assert metrics["wer"][side] == pytest.approx(jiwer.wer(TRUTHS, tidy))
        assert metrics["cer"][side] == pytest.approx(jiwer.cer(TRUTHS, tidy))


def test_lines_without_names_go_by_their_place_even_if_each_starts_with_a_number(quantgate, tmp_path):
    truths, after = [f"{number % 9} go" for number in range(40)], ["", *(f"{number % 9} go" for number in range(1, 40))]
    for name, texts in (("truth", truths), ("after", after)):
        (tmp_path / f"{name}.txt").write_text("\n".join(texts) + "\n")
    files = {"reference": tmp_path / "truth.txt", "candidate": tmp_path / "after.txt"}
    assert quantgate.evaluate(**files, task="speech").summary["metrics"]["wer"]["candidate"] == 2 / 80


def test_only_case_and_punctuation_are_normalised():
    assert (
        normalised("  \N{LEFT SINGLE QUOTATION MARK}It\N{RIGHT SINGLE QUOTATION MARK}s well-known,' 2 CAFE\u0301s! ")
        == "it's well known 2 cafés"
    )
    assert normalised("नमस्ते।") == "नमस्ते"


def test_without_transcripts_the_float_models_stand_in_with_a_budget_of_one_point(quantgate):
    evaluation = evaluate(quantgate, truths=None)
    wer = evaluation.summary["metrics"]["wer"]
    assert (wer["reference"], wer["candidate"]) == (0, pytest.approx(jiwer.wer(BEFORE, AFTER)))
    verdict = quantgate.gate(evaluation=evaluation).summary
    assert (verdict["verdict"], verdict["figures"]["budget"]) == ("fail", 0.01)
    assert "against the float model" in verdict["reason"]


def test_speakers_and_lengths_are_sliced_without_being_asked(quantgate):
    after = [text if place % 2 else "" for place, text in enumerate(BEFORE)]
    slices = evaluate(quantgate, after=after).summary["slices"]
    assert [slices[0][key] for key in ("column", "value", "candidate")] == ["speaker", "ann", 1]
    rows = [place for place, text in enumerate(TRUTHS) if 5 <= len(text.split()) <= 9]
    (short,) = (part for part in slices if part["value"] == "5 to 9 words")
    assert short["reference"] == pytest.approx(jiwer.wer([TRUTHS[row] for row in rows], [BEFORE[row] for row in rows]))


def test_a_model_that_loops_or_falls_silent_is_named_even_where_it_passes(quantgate):
    after = [BEFORE[0] + " thank you" * 40, "...", *BEFORE[2:]]
    verdict = quantgate.gate(evaluation=evaluate(quantgate, after=after), max_drop="wer=90%", ignore="max_slice_drop")
    named = {warning["code"]: warning["samples"] for warning in verdict.summary["warnings"]}
    assert verdict.summary["verdict"] == "pass"
    assert (named["looping_transcripts"], named["silent_transcripts"]) == (["clips/0.wav"], ["clips/1.wav"])


def test_the_report_marks_the_differences_and_keeps_text_as_text(quantgate):
    truths = ["one two three four five", *TRUTHS[1:]]
    after = ["<b>one two four five six", *TRUTHS[1:]]
    page = Path(quantgate.gate(evaluation=evaluate(quantgate, truths, after, truths)).uri, "report.html").read_text()
    assert "<mark>&lt;b&gt;one</mark> two <mark>[three]</mark> four five <mark>six</mark>" in " ".join(page.split())


def test_a_missing_or_repeated_transcript_is_refused(quantgate, tmp_path):
    files = {"reference": table(tmp_path / "float.csv", BEFORE), "task": "speech"}
    with refused('lacks the samples "clips/0.wav"'):
        quantgate.evaluate(candidate=table(tmp_path / "int8.csv", AFTER[1:], ids=IDS[1:]), **files)
    with refused('several transcripts for "clips/1.wav"'):
        quantgate.evaluate(candidate=table(tmp_path / "int8.csv", AFTER, ids=[IDS[1], *IDS[1:]]), **files)


VOCABULARY, FRAME = ["<pad>", "|", "a", "b"], 40


def spoken(text):
    """Each token is a tone of two frames, and a blank follows it."""
    tokens = [each for letter in text.replace(" ", "|") for each in [VOCABULARY.index(letter)] * 2 + [0]]
    return np.concatenate([tone(token) for token in tokens]) / 2


def tone(token):
    return np.sin(2 * np.pi * (token + 1) * np.arange(FRAME) / FRAME).astype("f")


@pytest.fixture
def hearing(tmp_path):
    nodes = [
        helper.make_node("Reshape", ["audio", "shape"], ["frames"]),
        helper.make_node("MatMul", ["frames", "tones"], ["logits"]),
    ]
    weights = {"shape": np.array([0, -1, FRAME]), "tones": np.stack(list(map(tone, range(4))), axis=1)}
    (tmp_path / "vocab.json").write_text(json.dumps({token: place for place, token in enumerate(VOCABULARY)}))
    model = save(
        tmp_path / "ctc.onnx", nodes, [value("audio", "n", "time")], [value("logits", "n", "frames", 4)], weights
    )
    return model, {"classes": tmp_path / "vocab.json", "sample_rate": 8000, "task": "speech"}


@pytest.mark.parametrize("layout", ["metadata.csv", "LibriSpeech", "Parquet"])
def test_a_ctc_model_is_decoded_and_sounds_of_many_lengths_share_a_file(quantgate, hearing, tmp_path, layout):
    random, (model, options), source = np.random.default_rng(0), hearing, tmp_path / "data"
    said = [" ".join(random.choice(["a", "ab", "bba", "aab"], random.integers(1, 9))) for _ in range(150)]
    truths, names = [text.replace("bba", "ba") for text in said], [f"{row % 3}-7-{row}" for row in range(150)]
    for name, text in zip(names, said, strict=True):
        (source / name[0]).mkdir(parents=True, exist_ok=True)
        soundfile.write(source / name[0] / f"{name}.wav", spoken(text), 8000)
    if layout == "metadata.csv":
        table(source / layout, truths, ids=[f"{name[0]}/{name}" for name in names])
    elif layout == "LibriSpeech":
        for speaker in "012":
            own = (f"{name} {text.upper()}\n" for name, text in zip(names, truths, strict=True) if name[0] == speaker)
            (source / speaker / f"{speaker}-7.trans.txt").write_text("".join(own))
    else:
        audio = [{"bytes": (source / name[0] / f"{name}.wav").read_bytes()} for name in names]
        pyarrow.parquet.write_table(pyarrow.table({"audio": audio, "text": truths}), source := tmp_path / "a.parquet")
    dataset = quantgate.dataset(source=source, **options)
    recording = quantgate.record(model=model, dataset=dataset)
    evaluation = quantgate.evaluate(
        reference=recording, candidate=recording, dataset=dataset, ignore="identical_samples"
    )
    assert evaluation.summary["metrics"]["wer"]["reference"] == pytest.approx(jiwer.wer(truths, said))
    assert [len(list(Path(each.uri).glob("part*"))) for each in (dataset, recording)] == [2, 2]


def test_a_sound_without_a_transcript_is_refused(quantgate, hearing, tmp_path):
    (tmp_path / "data").mkdir()
    for name in "xy":
        soundfile.write(tmp_path / f"data/{name}.wav", spoken("ab"), 8000)
    table(tmp_path / "data/metadata.csv", ["ab"], ids=["x"])
    with refused('no transcript for "y.wav"'):
        quantgate.dataset(source=tmp_path / "data", **hearing[1])
