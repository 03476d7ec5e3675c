"""A server that does nothing, so that a client's own cost shows. Usage: python -m benchmarks.idle_server SHAPE"""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np

from airflow_plugin.core.data.protobuf.messages import TENSORFLOW_MESSAGES
from airflow_plugin.core.data.protobuf.tensor_proto import encode_tensor, set_shape
from airflow_plugin.core.serving.client import LARGE_MESSAGES
from airflow_plugin.core.serving.embedded.services import metadata_response
from airflow_plugin.core.serving.protocols.tensorflow_serving import PREDICTION_SERVICE, SERVING_MESSAGES

_FLOAT32 = 1


def fixed_replies(sample_shape):
    """Return each method's reply, for a model that takes "x" and gives ten scores as "y"."""
    signature = TENSORFLOW_MESSAGES.SignatureDef()
    for tensor, shape in ((signature.inputs["x"], sample_shape), (signature.outputs["y"], [10])):
        tensor.dtype = _FLOAT32
        set_shape(tensor.tensor_shape, (-1, *shape))
    answer = SERVING_MESSAGES.PredictResponse()
    encode_tensor(np.zeros((1, 10), "f"), answer.outputs["y"], as_list=True)
    metadata = metadata_response("model", 1, {"serving_default": signature})
    return {"Predict": answer.SerializeToString(), "GetModelMetadata": metadata.SerializeToString()}


def serve(sample_shape):
    methods = {
        name: grpc.unary_unary_rpc_method_handler(lambda *_, reply=reply: reply)
        for name, reply in fixed_replies(sample_shape).items()
    }
    handler = grpc.method_handlers_generic_handler(PREDICTION_SERVICE, methods)
    server = grpc.server(ThreadPoolExecutor(2), [handler], options=LARGE_MESSAGES)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(f"127.0.0.1:{port}", flush=True)
    server.wait_for_termination()


if __name__ == "__main__":
    serve(list(map(int, sys.argv[1].split(","))))
