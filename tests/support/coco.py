"""pycocotools as the source of right answers for boxes."""

import contextlib
import io

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval


def _as_coco(corners):
    x1, y1, x2, y2 = map(float, corners)
    return {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1)}


def mean_average_precisions(labels, detections):
    """Return mAP and mAP at IoU 0.5, for each image's rows of (class, corners, crowd) and (corners, score, class)."""
    boxes = [
        {"image_id": image, "category_id": int(row[0]), "iscrowd": int(row[5:].sum()), **_as_coco(row[1:5])}
        for image, rows in enumerate(labels)
        for row in rows
        if row[0] >= 0
    ]
    found = [
        {"image_id": image, "category_id": int(row[5]), "score": float(row[4]), **_as_coco(row[:4])}
        for image, rows in enumerate(detections)
        for row in rows
        if row[5] >= 0
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = {
            "info": {},
            "images": [{"id": image} for image in range(len(labels))],
            "annotations": [box | {"id": number} for number, box in enumerate(boxes, 1)],
            "categories": [{"id": label} for label in sorted({box["category_id"] for box in boxes})],
        }
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(found), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return tuple(evaluation.stats[:2])


def random_scene(random, images, boxes, detections, classes):
    """Return padded labels and detections on a coarse grid, so that overlaps and scores tie."""
    corners = random.integers(0, 12, (images, boxes, 2)) * 8
    corners = np.concatenate([corners, corners + random.integers(2, 8, (images, boxes, 2)) * 8], axis=2)
    labels = np.dstack([random.integers(classes, size=(images, boxes)), corners, random.random((images, boxes)) < 0.1])
    near = np.take_along_axis(labels, random.integers(boxes, size=(images, detections, 1)), axis=1)
    labels[random.random((images, boxes)) < 0.3, 0] = -1
    moved = near[..., 1:5] + random.integers(-1, 2, (images, detections, 4)) * 4
    answers = np.where(random.random((images, detections)) < 0.2, random.integers(-1, classes + 1), near[..., 0])
    scores = random.integers(1, 17, (images, detections)) / 16
    return labels.astype("f"), np.dstack([moved, scores, answers]).astype("f")
