"""Small pictures of flipped samples for the report, where the samples look like images."""

import base64
import io

import numpy as np
from PIL import Image

from airflow_plugin.core.data.blocks import Array, single_samples
from airflow_plugin.core.documents.classification import Flip
from airflow_plugin.core.evaluation.sample_pairing import AlignedSource


def add_pictures(flips: list[Flip], dataset: AlignedSource) -> None:
    """Give each flip a picture of the first of its sample's arrays that can be drawn."""
    if not flips:
        return
    flips_by_row = {dataset.own_row(flip.row): flip for flip in flips}
    rows = sorted(flips_by_row)
    for row, sample in zip(rows, single_samples(dataset.source.read(np.array(rows))), strict=False):
        pictures = (_picture(array[0]) for array in sample.arrays.values())
        flips_by_row[row].picture = next(filter(None, pictures), None)


def _picture(sample: Array) -> str | None:
    """Return a PNG in base 64, stretched to the sample's own range, since the preprocessing may be unknown."""
    if sample.ndim == 3 and sample.shape[0] in (1, 3) and sample.shape[2] not in (1, 3):
        sample = sample.transpose(1, 2, 0)
    if sample.ndim == 3 and sample.shape[2] == 1:
        sample = sample[..., 0]
    if sample.ndim < 2 or min(sample.shape[:2]) < 6 or sample.shape[2:] not in ((), (3,)):
        return None
    values = np.nan_to_num(sample.real.astype(np.float64), posinf=0, neginf=0)
    value_range = np.ptp(values) or 1
    stretched = (values - values.min()) * (255 / value_range)
    image = Image.fromarray(stretched.round().astype(np.uint8))
    image.thumbnail((112, 112))
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()
