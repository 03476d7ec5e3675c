"""Servers for tests: Quantgate's own, and scripted ones built on the official stubs."""

import contextlib
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import get_model_metadata_pb2, predict_pb2, prediction_service_pb2_grpc

from airflow_plugin.core.serving.client import LARGE_MESSAGES


@contextlib.contextmanager
def serving(quantgate, *words):
    """`quantgate serve`, and its endpoint."""
    command = quantgate.start("serve", *words, "--json")
    try:
        line = command.stdout.readline()
        assert line, command.stderr.read()
        yield json.loads(line)["summary"]
    finally:
        command.terminate()
        command.communicate(timeout=30)


def channel(target):
    return grpc.insecure_channel(target, [*LARGE_MESSAGES, ("grpc.enable_http_proxy", 0)])


def request(name="model", version=None, signature="", output_filter=(), **inputs):
    result = predict_pb2.PredictRequest(output_filter=output_filter)
    result.model_spec.name, result.model_spec.signature_name = name, signature
    if version is not None:
        result.model_spec.version.value = version
    for key, value in inputs.items():
        result.inputs[key].CopyFrom(tf.make_tensor_proto(value))
    return result


def predict(target, *arguments, **inputs):
    with channel(target) as opened:
        reply = prediction_service_pb2_grpc.PredictionServiceStub(opened).Predict(request(*arguments, **inputs), 60)
    return {name: tf.make_ndarray(tensor) for name, tensor in reply.outputs.items()}


@contextlib.contextmanager
def scripted(behave):
    """A stand-in that echoes "x" as "y", after `behave(number of the call, context)`. Yields target and server."""
    calls = iter(range(10**9))

    class Service(prediction_service_pb2_grpc.PredictionServiceServicer):
        def Predict(self, request, context):
            behave(next(calls), context)
            return predict_pb2.PredictResponse(outputs={"y": request.inputs["x"]})

        def GetModelMetadata(self, request, context):
            signatures, reply = (
                get_model_metadata_pb2.SignatureDefMap(),
                get_model_metadata_pb2.GetModelMetadataResponse(),
            )
            signature = signatures.signature_def["serving_default"]
            for info in (signature.inputs["x"], signature.outputs["y"]):
                info.dtype = tf.float32.as_datatype_enum
                info.tensor_shape.CopyFrom(tf.TensorShape([None, 4]).as_proto())
            reply.metadata["signature_def"].Pack(signatures)
            return reply

    server = grpc.server(ThreadPoolExecutor(400))
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(Service(), server)
    target = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield target, server
    finally:
        server.stop(0).wait()


def stand_in_binary(folder, name="tensorflow_model_server"):
    folder.mkdir(parents=True, exist_ok=True)
    script = Path(__file__).with_name("stand_in_model_server.py")
    (folder / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" "{script}" "$@"\n')
    (folder / name).chmod(0o755)
    return folder / name


X = np.random.default_rng(0).normal(size=(20, 4)).astype("f")


def answer(endpoint, x, *arguments):
    (output,) = predict(endpoint["target"], *arguments, serving_default_x=x).values()
    return output


def stop(quantgate, endpoint, credentials=None):
    return quantgate.stop(endpoint=endpoint, credentials=credentials).summary["stopped"]
