"""Turning a vector for each token into one for the sample, as an embedder's callers do."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from airflow_plugin.core.backends.runtime import Runtime
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.data.text.tokens import MASK
from airflow_plugin.core.documents.dataset import Pooling

_METHODS: dict[str, Callable[[Array], Array]] = {
    "mean": lambda vectors: vectors.mean(axis=0),
    "max": lambda vectors: vectors.max(axis=0),
    "cls": lambda vectors: vectors[0],
    "last": lambda vectors: vectors[-1],
}


@dataclass(frozen=True)
class Pooler:
    pooling: Pooling
    output: str

    @classmethod
    def of(cls, runtime: Runtime, pooling: Pooling | None) -> "Pooler | None":
        """Return None for a model that gives no token vectors, as one that pools them itself."""
        outputs = [tensor for tensor in runtime.outputs if len(tensor.shape or ()) == 3 and "float" in tensor.dtype]
        if not (pooling and outputs) or any(tensor.name == "sentence_embedding" for tensor in runtime.outputs):
            return None
        if pooling.method not in _METHODS:
            raise InputError(f"the float model pools by {pooling.method}, so its candidate must give finished vectors")
        return cls(pooling, outputs[0].name)

    def pooled(self, outputs: Arrays, inputs: Arrays) -> Arrays:
        tokens: Array = outputs[self.output].astype(np.float32)
        counted = inputs[MASK] != 0 if MASK in inputs else np.ones(tokens.shape[:2], bool)
        vectors = np.stack(
            [_METHODS[self.pooling.method](row[kept]) for row, kept in zip(tokens, counted, strict=True)]
        )
        if self.pooling.normalized:
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
        return outputs | {self.output: vectors}
