"""Small pictures of samples that look like images."""

import base64
import io

import numpy as np
from PIL import Image

from airflow_plugin.core.data.blocks import Array


def picture(sample: Array) -> str | None:
    """A PNG in base 64, stretched to the sample's own range, since the preprocessing may be unknown."""
    if sample.ndim == 3 and sample.shape[0] in (1, 3) and sample.shape[2] not in (1, 3):
        sample = sample.transpose(1, 2, 0)
    if sample.ndim == 3 and sample.shape[2] == 1:
        sample = sample[..., 0]
    if sample.ndim < 2 or min(sample.shape[:2]) < 6 or sample.shape[2:] not in ((), (3,)):
        return None
    values = np.nan_to_num(sample.real.astype(np.float64), posinf=0, neginf=0)
    image = Image.fromarray(((values - values.min()) * (255 / (np.ptp(values) or 1))).round().astype(np.uint8))
    image.thumbnail((112, 112))
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()
