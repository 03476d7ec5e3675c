"""Affine quantisation, in float32 as LiteRT computes it."""

import numpy as np

from airflow_plugin.core.data.blocks import Array


def quantize_values(values: Array, scale: float, zero_point: int, dtype: str) -> Array:
    """Round to the nearest step, and clip to the type."""
    steps = np.divide(values, np.float32(scale), dtype=np.float32)
    np.rint(steps, out=steps)
    steps += zero_point
    return np.clip(steps, np.iinfo(dtype).min, np.iinfo(dtype).max, out=steps).astype(dtype)


def dequantize(values: Array, scale: float | None, zero_point: int) -> Array:
    """Turn integers into the real values that they stand for. With no scale, they are real values already."""
    if scale is None:
        return values
    result = values.astype(np.float32)
    result -= zero_point
    result *= np.float32(scale)
    return result
