"""From a Keras file to a SavedModel that computes what `predict` does, and that LiteRT's converter can take."""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from airflow_plugin.core.backends.runtime import ModelError, Runtime
from airflow_plugin.core.backends.tflite.converter_errors import explaining
from airflow_plugin.core.base.errors import InputError, first_line
from airflow_plugin.core.base.values import Json
from airflow_plugin.core.data.blocks import Arrays
from airflow_plugin.core.documents.tensor import Tensor

_MAX_UNROLLED_STEPS = 1000
"""Converting takes about a tenth of a second for each step."""
_OWN_CODE_ERROR = re.compile(
    r"(?:Could not locate (?:class|function)|Unknown (?:layer|activation function):) '(?:[\w.]+>)?([\w.]+)'|`(Lambda)`"
)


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


def load_keras_model(path: Path, keras_major_version: int, read_config: Callable[[], Json]) -> Any:
    """Load the file with the Keras that wrote it. Keras goes by the file's suffix."""
    with explaining("load the Keras model"):
        if keras_major_version >= 3:
            import keras
        else:
            import tf_keras as keras
        try:
            return keras.models.load_model(str(path), compile=False, safe_mode=True)
        except (TypeError, ValueError) as error:
            if match := _OWN_CODE_ERROR.search(str(error)):
                raise _needs_own_code(match[1] or match[2], read_config(), keras_major_version) from None
            raise


def _needs_own_code(code_name: str, config: Json, keras_major_version: int) -> InputError:
    layer = next((layer for layer in _layer_configs(config) if code_name in str(layer)), None)
    subject = f'its layer "{layer["config"].get("name")}"' if layer else "it"
    saving = 'model.export("folder")' if keras_major_version >= 3 else 'tf.saved_model.save(model, "folder")'
    return InputError(
        f"cannot load the Keras model: {subject} needs your own Python code ({code_name}), which Quantgate does not "
        f"run. Where that code is defined, save a SavedModel with {saving}, and give that folder as model"
    )


def _layer_configs(config: Json) -> Iterator[Json]:
    """Yield the description of each layer, with a nested model's layers in place of that model."""
    for layer in config.get("config", {}).get("layers", []):
        yield from _layer_configs(layer) if "layers" in layer.get("config", {}) else [layer]


def save_for_inference(
    model: Any, keras_major_version: int, folder: Path, loop_batch_size: int | None, note: Callable[[str], None]
) -> None:
    """Write a SavedModel. If a recurrent layer stays a loop, its batch is fixed at `loop_batch_size`, if given."""
    with explaining("export the Keras model"), _unrolled(model, note) as loops:
        batch_size = loop_batch_size if loops else None
        if batch_size:
            note(
                f'the recurrent layer "{loops[0]}" has no fixed length of at most {_MAX_UNROLLED_STEPS:,} steps, '
                f"so it stays a loop, which needs a fixed batch size: {batch_size}"
            )
        if keras_major_version >= 3:
            _save_with_keras_3(model, folder, batch_size)
        else:
            _save_with_keras_2(model, folder, batch_size)


def _input_specs(model: Any, batch_size: int | None) -> list[Any]:
    def shape_of(tensor: Any) -> list[int | None]:
        return [batch_size, *tensor.shape[1:]] if batch_size else list(tensor.shape)

    return [as_model_takes(model, [tf.TensorSpec(shape_of(item), item.dtype, item.name) for item in model.inputs])]


def _save_with_keras_3(model: Any, folder: Path, batch_size: int | None) -> None:
    import keras

    # `model.export` leaves `training` unset, and layers such as RandomFlip then take it to be on.
    def infer(inputs: Any) -> Any:
        return model(inputs, training=False)

    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serve", infer, _input_specs(model, batch_size))
    archive.write_out(str(folder), verbose=False)


def _save_with_keras_2(model: Any, folder: Path, batch_size: int | None) -> None:
    def infer(inputs: Any) -> Any:
        return dict(zip(model.output_names, tf.nest.flatten(model(inputs, training=False)), strict=True))

    signature = tf.function(infer, input_signature=_input_specs(model, batch_size)) if batch_size else None
    tf.saved_model.save(model, str(folder), signatures=signature)


@contextlib.contextmanager
def _unrolled(model: Any, note: Callable[[str], None]) -> Iterator[list[str]]:
    """Write each recurrent layer out step by step for the length of the block, and yield the names of those left.

    The converter takes a loop only at a fixed batch size, and cannot calibrate one at all.
    """
    loops, changed = [], []
    for layer in _layers_of(model):
        directions = [layer.forward_layer, layer.backward_layer] if hasattr(layer, "forward_layer") else [layer]
        if getattr(directions[0], "unroll", True):
            continue
        steps = tf.nest.flatten(layer.input)[0].shape[1]
        if steps is None or steps > _MAX_UNROLLED_STEPS:
            loops.append(layer.name)
            continue
        note(f'the recurrent layer "{layer.name}" is unrolled over its {steps:,} steps, so that it can be quantised')
        changed += directions
    for layer in changed:
        layer.unroll, layer._could_use_gpu_kernel = True, False  # Keras 2 decides the second from the first, once.
    yield loops
    for layer in changed:
        layer.unroll = False


def _layers_of(model: Any) -> Iterator[Any]:
    for layer in model.layers:
        yield from _layers_of(layer) if hasattr(layer, "layers") else [layer]
