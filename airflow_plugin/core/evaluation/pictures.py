"""Small pictures of samples for the report, where the samples look like images."""

import base64
import io

import numpy as np
from PIL import Image

from airflow_plugin.core.data.blocks import Array, Block, single_samples
from airflow_plugin.core.data.source import Source
from airflow_plugin.core.documents.classification import Flip
from airflow_plugin.core.evaluation.sample_pairing import AlignedSource

_FLIP_SIDE = 112


def add_pictures(flips: list[Flip], dataset: AlignedSource) -> None:
    if not flips:
        return
    flips_by_row = {dataset.own_row(flip.row): flip for flip in flips}
    rows = sorted(flips_by_row)
    for row, sample in zip(rows, single_samples(dataset.source.read(np.array(rows))), strict=False):
        if image := picture_of(sample, dataset.source, _FLIP_SIDE):
            image.save(buffer := io.BytesIO(), "PNG")
            flips_by_row[row].picture = base64.b64encode(buffer.getvalue()).decode()


def picture_of(sample: Block, dataset: Source, longest_side: int) -> Image.Image | None:
    """Draw the first of the sample's arrays that can be drawn. Its height and width are kept as `full_size`."""
    pixels = next((pixels for array in sample.arrays.values() if (pixels := _as_pixels(array[0])) is not None), None)
    if pixels is None:
        return None
    steps = dataset.description.preprocessing
    image = Image.fromarray(pixels[..., ::-1] if steps and steps.channel_order == "BGR" else pixels)
    image.thumbnail((longest_side, longest_side))
    image.info["full_size"] = pixels.shape[:2]
    return image


def _as_pixels(sample: Array) -> Array | None:
    """Stretch the values to the sample's own range, since the preprocessing may be unknown."""
    if sample.ndim == 3 and sample.shape[0] in (1, 3) and sample.shape[2] not in (1, 3):
        sample = sample.transpose(1, 2, 0)
    if sample.ndim == 3 and sample.shape[2] == 1:
        sample = sample[..., 0]
    if sample.ndim < 2 or min(sample.shape[:2]) < 6 or sample.shape[2:] not in ((), (3,)):
        return None
    values = np.nan_to_num(sample.real.astype(np.float64), posinf=0, neginf=0)
    return np.asarray(((values - values.min()) * (255 / (np.ptp(values) or 1))).round(), np.uint8)
