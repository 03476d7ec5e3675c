"""Running a SavedModel the way TensorFlow Serving does: in a session, with no check of shapes.

`tf.saved_model.load` would hide faults that the server meets, such as variables that were never saved.
"""

import copy
from pathlib import Path

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.saved_model import loader_impl

from airflow_plugin.core.backends.runtime import (
    MissingVariablesError,
    ModelError,
    Runtime,
    RuntimeOptions,
    ThreadSafeRuntime,
    callable_signatures,
    choose_signature,
    lists_among,
)
from airflow_plugin.core.base.errors import InputError, first_line
from airflow_plugin.core.data.blocks import Arrays
from airflow_plugin.core.data.protobuf.tensor_proto import signature_tensors

_SELECTING_ROWS = ("NonMaxSuppression", "Where", "Unique")


class SavedModelRuntime(ThreadSafeRuntime):
    def __init__(self, path: Path, options: RuntimeOptions) -> None:
        super().__init__(path, options)
        config = config_pb2.ConfigProto(
            intra_op_parallelism_threads=options.threads, inter_op_parallelism_threads=-1, device_count={"GPU": 0}
        )
        config.graph_options.rewrite_options.disable_meta_optimizer = options.for_a_few_calls
        graph = tf.Graph()
        self._session = tf.compat.v1.Session(graph=graph, config=config)
        try:
            with graph.as_default():
                self._meta_graph = tf.compat.v1.saved_model.load(self._session, ["serve"], str(path))
        except (OSError, RuntimeError, ValueError, KeyError, IndexError, DecodeError, tf.errors.OpError) as error:
            raise InputError(f"TensorFlow cannot load the SavedModel: {first_line(error)}") from None
        self._use_signature(choose_signature(options.signature, callable_signatures(self._meta_graph.signature_def)))

    def is_quantization_aware(self) -> bool:
        return any(name.startswith(("FakeQuant", "QuantizeAndDequantize")) for name in operators_in(self._path))

    def served_signatures(self) -> dict[str, bytes]:
        return {name: value.SerializeToString() for name, value in self._meta_graph.signature_def.items()}

    def for_signature(self, name: str) -> Runtime:
        other = copy.copy(self)
        other._use_signature(name)
        return other

    def _use_signature(self, name: str) -> None:
        signature = self._meta_graph.signature_def[name]
        self.inputs, self.outputs = signature_tensors(signature.inputs), signature_tensors(signature.outputs)
        operators = self._meta_graph.meta_info_def.stripped_op_list.op
        if any(operator.name.startswith(_SELECTING_ROWS) for operator in operators):
            self.outputs_without_batch_axis = lists_among(self.outputs, self.inputs)
        call_options = config_pb2.CallableOptions(
            feed=[tensor.tensor_name for tensor in self.inputs], fetch=[tensor.tensor_name for tensor in self.outputs]
        )
        try:
            self._call = self._session._make_callable_from_options(call_options)
        except tf.errors.OpError as error:
            raise InputError(f'TensorFlow cannot run the signature "{name}": {first_line(error)}') from None

    def reset(self) -> None:
        if (saver := self._meta_graph.saver_def).restore_op_name:
            self._session.run(saver.restore_op_name, {saver.filename_tensor_name: f"{self._path}/variables/variables"})

    def run(self, inputs: Arrays) -> Arrays:
        try:
            values = self._call(*(inputs[tensor.name] for tensor in self.inputs))
        except tf.errors.OpError as error:
            if "Could not find variable" in error.message:
                raise MissingVariablesError(
                    "the SavedModel lacks its variables, so TensorFlow Serving would load it and fail every "
                    "request; save a Keras 3 model with model.export(), not with tf.saved_model.save()"
                ) from None
            raise ModelError(f"TensorFlow cannot run the model: {first_line(error)}") from None
        return {tensor.name: np.asarray(value) for tensor, value in zip(self.outputs, values, strict=True)}


def operators_in(saved_model: Path) -> set[str]:
    graphs = loader_impl.parse_saved_model(str(saved_model)).meta_graphs
    bodies = [graph.graph_def.node for graph in graphs]
    bodies += [function.node_def for graph in graphs for function in graph.graph_def.library.function]
    return {node.op for body in bodies for node in body}
