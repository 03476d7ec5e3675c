"""Planting faults that leave a float model's answers as they are, and ruin its plain INT8."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from airflow_plugin.core.backends.tflite.edits import packed
from docs.tutorial_files import write_model_that_quantises_badly

_CONVOLUTIONS = (schema.BuiltinOperator.CONV_2D, schema.BuiltinOperator.DEPTHWISE_CONV_2D)


def with_hard_layers(source, destination, places, sample, factor=3000):
    """Make one channel of each of these convolutions far larger, and the next convolution's weights for it smaller."""
    model = schema.ModelT.InitFromPackedBuf(source.read_bytes())
    graph = model.subgraphs[0]
    kinds = [max(code.builtinCode, code.deprecatedBuiltinCode) for code in model.operatorCodes]
    convolutions = [operator for operator in graph.operators if kinds[operator.opcodeIndex] in _CONVOLUTIONS]
    interpreter = Interpreter(str(source), experimental_preserve_all_tensors=True)
    interpreter.allocate_tensors()
    interpreter.set_tensor(graph.inputs[0], sample[np.newaxis])
    interpreter.invoke()

    def scale(index, axis, channel, by):
        buffer = model.buffers[graph.tensors[index].buffer]
        values = buffer.data.view("f").reshape(graph.tensors[index].shape).copy()
        np.moveaxis(values, axis, 0)[channel] *= by
        buffer.data = values.ravel().view("u1")

    for place in places:
        layer, reader = convolutions[place : place + 2]
        assert [operator for operator in graph.operators if layer.outputs[0] in operator.inputs] == [reader]
        channel = interpreter.get_tensor(layer.outputs[0]).mean(axis=(0, 1, 2)).argmax()
        scale(layer.inputs[1], 0 if kinds[layer.opcodeIndex] == _CONVOLUTIONS[0] else -1, channel, factor)
        scale(layer.inputs[2], 0, channel, factor)
        scale(reader.inputs[1], -1, channel, 1 / factor)
    destination.write_bytes(packed(model, 0))
    return destination


def with_hard_keras_layer(digits, destination, factor=3000):
    """The same for the demo's conv2, whose reader is the layer "hidden"."""
    write_model_that_quantises_badly(digits.keras, digits.pool, destination, factor)
    return destination


def photo_crops(reference_data, model, side, divide_by, crops_per_photo):
    """Return crops of the 500 photos, each labelled by the float model, and the photo that each is from."""
    from PIL import Image

    from tests.support.running import bare_outputs

    random, crops = np.random.default_rng(0), []
    for path in sorted((reference_data / "imagenet-500/images").glob("*/*")):
        photo = Image.open(path).convert("RGB")
        for size in random.integers(160, 257, crops_per_photo):
            left, top = (random.integers(length - size + 1) for length in photo.size)
            crops.append(photo.resize((side, side), box=(left, top, left + size, top + size)))
    images = np.array(crops, "f") / divide_by
    photos = np.arange(len(images)) // crops_per_photo
    return {"x": images, "label": bare_outputs(model, images).argmax(axis=1), "photo": photos.astype(str)}
