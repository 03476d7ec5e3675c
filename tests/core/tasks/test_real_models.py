"""Others' models, from the files that a team would have to their metrics."""

import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import jaccard_score, roc_auc_score

from airflow_plugin import api
from tests.support import own_code, real_models
from tests.support.running import bare_outputs, in_process, stored

pytestmark = pytest.mark.slow


def test_a_detector_goes_from_photos_and_yolo_labels_to_a_verdict_with_its_published_map(quantgate, reference_data):
    coco = reference_data / "coco-128"
    (pool := quantgate.folder / "pool").mkdir()
    for photo in sorted(reference_data.glob("imagenet-500/images/*/*"))[::8]:
        shutil.copy(photo, pool)
    with in_process():
        result = api.check(
            model=reference_data / "detector/FastestDet.onnx",
            calibration=pool,
            dataset=coco / "images",
            labels=coco / "labels",
            classes=coco / "classes.txt",
            task="detection",
            decoder="tests.support.own_code:fastest_det",
            store=quantgate.root,
            **real_models.DETECTOR_STEPS,
        )
    metrics = quantgate.store.open(result.uri).input_artifact("evaluation").manifest.summary["metrics"]
    assert (metrics["map"]["reference"], metrics["map50"]["reference"]) == pytest.approx((0.191, 0.357), abs=0.001)
    assert metrics["map"]["candidate"] == pytest.approx(0.178, abs=0.015)  # That one was calibrated on other photos.
    assert not result.accepted


def test_deeplab_is_judged_on_masks_that_are_renumbered_and_follow_its_letterbox(quantgate, reference_data):
    model, masks = reference_data / real_models.DEEPLAB, reference_data / "coco-128/masks"
    photos = real_models.photos_with_masks(reference_data, quantgate.folder / "photos", 12)
    source = {"source": photos, "labels": masks, "label_map": real_models.COCO_TO_PASCAL, "model": model}
    dataset = quantgate.dataset(**source, fit="letterbox")
    recording = quantgate.record(model=model, dataset=dataset)
    evaluation = quantgate.evaluate(reference=recording, candidate=recording, dataset=dataset, task="segmentation")
    # The answers are taken back to each photo's own pixels here, where Quantgate takes the masks to the model's.
    truths, answers = [], []
    for photo, answer in zip(
        sorted(photos.iterdir()), quantgate.arrays("record", model=model, dataset=dataset).popitem()[1], strict=True
    ):
        mask = Image.open(masks / f"{photo.stem}.png")
        width, height = (513 * side / max(mask.size) for side in mask.size)
        box = ((513 - width) / 2, (513 - height) / 2, (513 + width) / 2, (513 + height) / 2)
        size = round(width), round(height)
        answers.append(np.ravel(Image.fromarray(answer.astype("u1")).resize(size, Image.Resampling.NEAREST, box)))
        table = [real_models.COCO_TO_PASCAL.get(str(value), 0) for value in range(256)]
        truths.append(np.take(table, np.ravel(mask.resize(size, Image.Resampling.NEAREST))))
    truths, answers = np.concatenate(truths), np.concatenate(answers)
    expected = jaccard_score(truths, answers, labels=np.unique(truths), average="macro")
    assert expected > 0.2
    assert evaluation.summary["metrics"]["miou"]["reference"] == pytest.approx(expected, abs=0.005)


def test_the_anomaly_detector_scores_each_wav_file_by_the_mean_of_its_windows(quantgate, reference_data):
    sounds = real_models.machine_sounds(quantgate.folder / "sounds", 120)
    dataset = quantgate.dataset(source=sounds, sample_rate=16_000, preprocess="tests.support.own_code:log_mel_windows")
    models = [reference_data / f"mlperf-tiny/ad01_{kind}.tflite" for kind in ("fp32", "int8")]
    reference, candidate = (quantgate.record(model=model, dataset=dataset) for model in models)
    evaluation = quantgate.evaluate(
        reference=reference, candidate=candidate, dataset=dataset, task="anomaly", slice_by="line"
    )
    windows = np.array(
        [
            [w["input"] for w in own_code.log_mel_windows(own_code.samples_of(path))]
            for path in sorted(sounds.glob("*.wav"))
        ]
    )
    errors = np.square(bare_outputs(models[0], windows.reshape(-1, 640)).reshape(windows.shape) - windows)
    expected = roc_auc_score(np.arange(120) % 2, errors.mean(axis=(1, 2)))
    assert evaluation.summary["metrics"]["auc"]["reference"] == pytest.approx(expected, abs=1e-6)
    assert (evaluation.summary["groups"], sorted(part["samples"] for part in evaluation.summary["slices"])) == (
        120,
        [40, 80],
    )
    assert stored(evaluation, "evaluation.json")["flips"] == []
