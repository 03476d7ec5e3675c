"""The tutorial and each how-to page, followed from top to bottom in a folder that has the files which they name."""

import json
import re
import shlex
import shutil
import sys
import wave

import numpy as np
import pytest
import tensorflow as tf

from docs.tutorial_files import write_tutorial_files
from tests.support.documents import ROOT, blocks
from tests.support.images import encoded, tree
from tests.support.running import Quantgate, in_process
from tests.support.zoo import spec

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def reader(tmp_path_factory, digits):
    """The pages share a store, so that each converts only what no earlier one has."""
    reader = Quantgate(tmp_path_factory.mktemp("reader"))
    write_tutorial_files(digits.folder, reader.folder)
    for path in (digits.data, digits.pool):
        shutil.copy(path, reader.folder)
    images = np.load(digits.pool)["image"]
    reader.npz("production", image=np.concatenate([images * np.float32(factor) for factor in (0.99, 0.995, 1)]))
    (reader.folder / "limits.toml").write_text(blocks(ROOT / "docs/how-to/checking.md", "toml")[0])
    return reader


@pytest.fixture(autouse=True)
def _in_the_readers_folder(reader, digits, monkeypatch):
    monkeypatch.chdir(reader.folder)
    monkeypatch.setenv("QUANTGATE_STORE", str(reader.root))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    shutil.copy(digits.keras, reader.folder)


def follow(reader, page, **replaced):
    """Save the page's modules, run its other code and its commands, and return what the commands printed."""
    printed = []
    for language, code in re.findall(r"^```(sh|python)\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.M | re.S):
        for written, meant in replaced.items():
            code = code.replace(written, meant)
        if module := re.match(r"# (\w+\.py)\n", code):
            (reader.folder / module[1]).write_text(code)
        elif language == "python":
            with in_process():
                exec(code, {"__file__": "dags/mine.py"})
        for line in code.replace("\\\n", " ").splitlines() if language == "sh" else []:
            program, *words = shlex.split(line, comments=True)
            if program == "cp":
                shutil.copy(*words)
            elif program == "quantgate":
                status, text = reader.main(*words)
                assert status == (1 if line.endswith("# fails") else 0), text
                printed.append(text)
    return printed


def test_the_tutorial_passes_the_first_model_and_repairs_the_second(reader):
    first, repaired = follow(reader, "tutorial.md")
    assert "recipe" not in first
    shown = re.search("^recipe +(.*)", (ROOT / "docs/tutorial.md").read_text(), re.M)[1]
    assert set(re.findall(r"\w+", re.search("^recipe +(.*)", repaired, re.M)[1])) == set(re.findall(r"\w+", shown))


@pytest.mark.parametrize(
    "page",
    [
        "checking",
        "integrations",
        "judge-on-a-microcontroller",
        "judge-with-few-labels",
        "repair-a-model",
    ],
)
def test_a_guides_checks_pass(reader, page):
    printed = follow(reader, f"how-to/{page}.md")
    assert printed
    assert all(re.search("^verdict +PASS", text, re.M) for text in printed)


def test_the_reference_on_servers_measures_a_latency(reader):
    (printed,) = follow(reader, "reference/serving.md")
    assert re.search("^serving +p50", printed, re.M)


def test_the_guide_to_devices_passes_on_one(reader, device):
    (printed,) = follow(reader, "how-to/judge-on-a-device.md", **{"ssh://pi@raspberrypi": device.url})
    assert re.search("^kernels +every output is the same", printed, re.M)


def test_the_guide_to_reports_names_the_retrained_model_and_its_layer(reader):
    _, failed, _, _, difference, _ = follow(reader, "how-to/read-a-report.md")
    assert re.search("^changed +model", failed, re.M)
    assert "conv2" in failed
    assert "pass → fail" in difference


def test_the_guide_to_pytorch_ships_an_onnx_file(reader, digits):
    from safetensors.numpy import save_file

    pool = np.load(digits.pool)
    pixels, answers = pool["image"].reshape(-1, 64), np.eye(10)[pool["label"]]
    weights = np.linalg.solve(pixels.T @ pixels + np.eye(64), pixels.T @ answers).T.astype("f", order="C")
    save_file({"1.weight": weights, "1.bias": np.zeros(10, "f")}, "weights.safetensors")
    follow(reader, "how-to/check-a-pytorch-model.md")
    assert b"DequantizeLinear" in (reader.folder / "int8.onnx").read_bytes()


def test_the_guide_to_sound_tells_four_tones_apart(reader, zoo):
    shutil.copy(
        zoo.tflite("tones", lambda bands: {"y": bands @ np.diag([1, 2, 1, 2]).astype("f")}, spec("bands", None, 4)), "."
    )
    for number in range(600):
        (folder := reader.folder / "clips" / ("train" if number < 100 else "val") / str(number % 4)).mkdir(
            parents=True, exist_ok=True
        )
        with wave.open(str(folder / f"{number}.wav"), "wb") as file:
            file.setparams((1, 2, 16000, 0, "NONE", ""))
            tone = np.sin(np.arange(1024) * np.pi * (number % 4 + 0.5) / 4) * (9000 + 10 * number)
            file.writeframes(tone.astype("<i2").tobytes())
    (printed,) = follow(reader, "reference/datasets.md", **{"quantgate dataset": "echo"})
    assert "100.00% reference, 100.00% candidate, on 500 samples" in printed


def square_finder(zoo):
    """It finds one white square of 12 pixels in a black image of 32, and answers as a YOLO head with eight anchors."""
    rows, columns = (np.indices((32, 32)).reshape(2, -1) + 0.5) / 32 / 144
    weights = np.zeros((1024, 5), "f")
    weights[:, 0], weights[:, 1] = columns, rows

    def head(image):
        box = tf.reshape(image[..., :1], [-1, 1024]) @ weights + [0, 0, 12 / 32, 12 / 32, 0.9]
        return {"head": tf.concat([box[..., None]] * 8, axis=2)}

    return zoo.tflite("detector", head, spec("image", 1, 32, 32, 3))


def test_the_guide_to_detectors_finds_every_box_with_either_decoder(reader, zoo):
    shutil.copy(square_finder(zoo), ".")
    coco = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "square"}]}
    for number, (top, left) in enumerate(np.random.default_rng(0).permutation(np.indices((20, 20)).reshape(2, -1).T)):
        image, name = np.zeros((32, 32, 3), "u1"), f"{number}.png"
        image[top : top + 12, left : left + 12] = 255
        tree(reader.folder / "street" / ("train" if number < 100 else "val"), {name: encoded(image)})
        coco["images"].append({"id": number, "file_name": name, "width": 32, "height": 32})
        coco["annotations"].append({"image_id": number, "category_id": 1, "bbox": [int(left), int(top), 12, 12]})
    (reader.folder / "instances.json").write_text(json.dumps(coco))
    (with_yolo,) = follow(reader, "how-to/check-a-detector.md")
    command = blocks(ROOT / "docs/how-to/check-a-detector.md", "sh")[0].replace("\\\n", "")
    _, with_own = reader.main(*shlex.split(command.replace("yolo", "heads:decode"))[1:])
    for printed in (with_yolo, with_own):
        assert re.search(r"^mAP +(1|100.00%) reference", printed, re.M), printed


def test_the_guide_to_language_models_writes_a_gguf(tiny, reader):
    shutil.copy(tiny.chats, reader.folder)
    page, model = "how-to/check-a-language-model.md", "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
    first, repaired = follow(tiny.quantgate, page, **{model: str(tiny.folder)})
    assert (reader.folder / "model.gguf").read_bytes() == tiny.quantized("Q8_0").read_bytes()
    assert all(re.search("^verdict +PASS", text, re.M) for text in (first, repaired))
