"""Running a Keras model as Keras itself does, which gives the answers that its export is held to."""

from typing import Any

import numpy as np
import tensorflow as tf

from airflow_plugin.core.data.blocks import Arrays
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.runtimes.runtime import ModelError, Runtime
from airflow_plugin.core.wording.errors import first_line


class KerasRuntime(Runtime):
    def __init__(self, model: Any) -> None:
        self._model = model
        self.inputs = [
            Tensor(
                name=tensor.name,
                dtype=tf.as_dtype(tensor.dtype).name,
                shape=tuple(-1 if size is None else size for size in tensor.shape),
            )
            for tensor in model.inputs
        ]
        self.outputs = []

    def run(self, inputs: Arrays) -> Arrays:
        tensors = [tf.constant(inputs[tensor.name]) for tensor in self.inputs]
        try:
            outputs = self._model(as_model_takes(self._model, tensors), training=False)
        except (ValueError, TypeError, tf.errors.OpError) as error:
            raise ModelError(f"Keras cannot run the model: {first_line(error)}") from None
        if isinstance(outputs, dict) and not any(map(tf.nest.is_nested, outputs.values())):
            return {name: np.asarray(output) for name, output in outputs.items()}
        return {f"output_{place}": np.asarray(output) for place, output in enumerate(tf.nest.flatten(outputs))}


def as_model_takes(model: Any, leaves: list[Any]) -> Any:
    """Arrange one value for each of the model's inputs as its call takes them: alone, in a list or in a dict."""
    structure = getattr(model, "input", model.inputs)  # A Sequential model that was never called has only `inputs`.
    return leaves[0] if structure is model.inputs and len(leaves) == 1 else tf.nest.pack_sequence_as(structure, leaves)
