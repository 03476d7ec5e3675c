"""A server that does nothing, so that a client's own cost shows. Usage: python -m benchmarks.idle_server SHAPE"""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np

from airflow_plugin.core.data.protobuf.builder import message
from airflow_plugin.core.data.protobuf.tensor_proto import encode
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.serving import protocol

x = Tensor(name="x", dtype="float32", shape=(-1, *map(int, sys.argv[1].split(","))))
signature = protocol.signature_of({"x": x}, {"y": Tensor(name="y", dtype="float32", shape=(-1, 10))})
metadata = protocol.addressed("GetModelMetadataResponse", "model", 1)
metadata.metadata["signature_def"].type_url = "type.googleapis.com/tensorflow.serving.SignatureDefMap"
metadata.metadata["signature_def"].value = message("SignatureDefMap")(
    signature_def={"serving_default": signature}
).SerializeToString()
encode(np.zeros((1, 10), "f"), (answer := message("PredictResponse")()).outputs["y"], typed=True)
replies = {"Predict": answer.SerializeToString(), "GetModelMetadata": metadata.SerializeToString()}
methods = {name: grpc.unary_unary_rpc_method_handler(lambda *_, reply=reply: reply) for name, reply in replies.items()}
handler = grpc.method_handlers_generic_handler(protocol.PREDICTION_SERVICE, methods)
server = grpc.server(ThreadPoolExecutor(2), [handler], options=protocol.LARGE_MESSAGES)
port = server.add_insecure_port("127.0.0.1:0")
server.start()
print(f"127.0.0.1:{port}", flush=True)
server.wait_for_termination()
