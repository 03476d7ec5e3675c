"""Comparing a server's answer with the offline recording."""

import numpy as np
from google.protobuf.message import DecodeError

from airflow_plugin.core.data.blocks import Arrays
from airflow_plugin.core.serving.protocol import read_answer


def difference(content: bytes, expected: Arrays, tolerance: float | None, quantized: bool) -> str | None:
    """What is wrong with the answer, if anything."""
    try:
        answer = read_answer(content)
    except (DecodeError, ValueError):
        return "the reply is not a PredictResponse"
    for name, wanted in expected.items():
        found = answer.get(name)
        if found is None or found.dtype != wanted.dtype or found.size != wanted.size:
            what = "missing" if found is None else f"{found.dtype} {list(found.shape)}"
            return f'"{name}" is {what}, where the recording has {wanted.dtype} {list(wanted.shape)}'
        ours, theirs = (array.reshape(-1).astype(np.float64) for array in (wanted, found))
        allowed = tolerance or 0.0
        if tolerance is None and wanted.dtype.kind == "f":
            # Far below one quantisation step, which is about all that tells a float model from its INT8 twin.
            allowed = (1e-5 if quantized else 1e-4) * np.abs(ours[np.isfinite(ours)]).max(initial=0)
        if not np.allclose(theirs, ours, rtol=0, atol=allowed, equal_nan=True):
            return f'"{name}" differs from the recording by {np.abs(theirs - ours).max():.3g}'
    return None
