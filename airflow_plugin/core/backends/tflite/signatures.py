"""The signature that a server gives a .tflite which has none. It imports no LiteRT, which is an extra."""

from typing import Any

from airflow_plugin.core.data.protobuf.messages import TENSORFLOW_MESSAGES
from airflow_plugin.core.data.protobuf.tensor_proto import TYPE_NUMBERS, set_shape
from airflow_plugin.core.documents.tensor import Tensor


def default_signature(inputs: list[Tensor], outputs: list[Tensor]) -> Any:
    """Key the tensors by their names in the graph, cut at the colon, as TensorFlow Serving does for a .tflite.

    Where that would give two the same key, they keep their whole names.
    """
    signature = TENSORFLOW_MESSAGES.SignatureDef(method_name="tensorflow/serving/predict")
    for infos, tensors in ((signature.inputs, inputs), (signature.outputs, outputs)):
        names = [tensor.tensor_name or tensor.name for tensor in tensors]
        keys = names if collide_when_cut(names) else [name.partition(":")[0] for name in names]
        for key, name, tensor in zip(keys, names, tensors, strict=True):
            infos[key].name, infos[key].dtype = name, TYPE_NUMBERS[tensor.dtype]
            # The server reports a .tflite's stored shape, whose batch is 1. Only such tensors have a graph name here.
            shape = (1, *tensor.shape[1:]) if tensor.shape and tensor.tensor_name else tensor.shape
            set_shape(infos[key].tensor_shape, shape)
    return signature


def collide_when_cut(names: list[str]) -> bool:
    return len({name.partition(":")[0] for name in names}) < len(names)
