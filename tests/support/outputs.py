"""Evaluating plain arrays, with no model."""

import numpy as np


def evaluate(quantgate, reference, candidate, label=None, **more):
    sides = [side if isinstance(side, dict) else {"y": np.asarray(side)} for side in (reference, candidate)]
    dataset = None if label is None else quantgate.npz("labels", x=np.arange(len(label)), label=label)
    return quantgate.evaluate(
        reference=quantgate.npz("reference", **sides[0]),
        candidate=quantgate.npz("candidate", **sides[1]),
        dataset=dataset,
        **more,
    )
