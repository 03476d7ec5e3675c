"""Our client against the real MLServer and KServe. Installing them takes a minute, so it is done only on request."""

import contextlib
import json
import os

import numpy as np
import pytest

from airflow_plugin.core.base.errors import QuantgateError
from airflow_plugin.core.base.host import free_port
from airflow_plugin.core.base.processes import GuardedProcess
from airflow_plugin.core.documents.endpoint import Credentials
from tests.support.cluster import listens
from tests.support.environments import VirtualEnvironment
from tests.support.onnx_models import bare_session_outputs, convolutions, images
from tests.support.running import refused, wait_for

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("QUANTGATE_TEST_OTHER_SERVERS" not in os.environ, reason="set QUANTGATE_TEST_OTHER_SERVERS"),
]

# KServe's own start-up listens on every interface, so its service is put on a loopback port here.
KSERVE = """
import asyncio, sys, grpc, kserve, onnxruntime
from kserve.protocol.dataplane import DataPlane
from kserve.protocol.grpc import grpc_predict_v2_pb2_grpc, interceptors, servicer
from kserve.protocol.model_repository_extension import ModelRepositoryExtension

onnxruntime.disable_telemetry_events()
session = onnxruntime.InferenceSession("model.onnx")

class Model(kserve.Model):
    def predict(self, request, headers=None):
        (y,) = session.run(None, {tensor.name: tensor.as_numpy() for tensor in request.inputs})
        output = kserve.InferOutput("y", list(y.shape), "FP32")
        output.set_data_from_numpy(y)
        return kserve.InferResponse(request.id or "0", self.name, [output])

async def main():
    models, model = kserve.ModelRepository(), Model("net")
    model.load()
    models.update(model)
    server = grpc.aio.server(interceptors=[interceptors.ExceptionToStatusInterceptor()])
    service = servicer.InferenceServicer(DataPlane(models), ModelRepositoryExtension(models))
    grpc_predict_v2_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(service, server)
    server.add_insecure_port(f"127.0.0.1:{sys.argv[1]}")
    await server.start()
    await server.wait_for_termination()

asyncio.run(main())
"""
MLSERVER = """
import mlserver, onnxruntime
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse

onnxruntime.disable_telemetry_events()
session = onnxruntime.InferenceSession("model.onnx")

class Model(mlserver.MLModel):
    async def predict(self, request):
        (y,) = session.run(None, {tensor.name: NumpyCodec.decode_input(tensor) for tensor in request.inputs})
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("y", y)])
"""


@contextlib.contextmanager
def running(name, folder):
    environment, port = VirtualEnvironment(folder / "venv").install(name, "onnxruntime"), free_port()
    (folder / "served.py").write_text(KSERVE if name == "kserve" else MLSERVER)
    settings = {"host": "127.0.0.1", "grpc_port": port, "http_port": free_port(), "metrics_endpoint": None}
    (folder / "settings.json").write_text(json.dumps(settings | {"parallel_workers": 0}))
    model = {"name": "net", "implementation": "served.Model", "parameters": {"version": "3"}}
    (folder / "model-settings.json").write_text(json.dumps(model))
    words = ["python", "served.py", str(port)] if name == "kserve" else ["mlserver", "start", "."]
    with GuardedProcess([environment.folder / "bin" / words[0], *words[1:]], cwd=folder, env=environment.variables):
        wait_for(lambda: listens(port), 120, 0.3)
        yield f"127.0.0.1:{port}"


@pytest.mark.parametrize("name", ["kserve", "mlserver"])
def test_a_server_with_no_metadata_is_recorded_and_loaded_and_a_missing_version_is_never_tested(quantgate, name):
    model, data = convolutions(quantgate.folder / "model.onnx"), quantgate.npz(x=images(20))
    recording = quantgate.record(model=model, dataset=data)
    with running(name, quantgate.folder) as target:
        endpoint = {"target": target, "name": "net", "protocol": "oip"}
        recorded = quantgate.arrays("record", endpoint=endpoint, dataset=data)["y"]
        np.testing.assert_allclose(recorded, bare_session_outputs(model, [{"x": x} for x in images(20)]), atol=1e-6)
        test = quantgate.load_test(**endpoint, dataset=data, recording=recording, requests=100).summary
        assert (test["answers_checked"], test["wrong_answers"]) == (100, 0)
        with refused("does not describe the inputs", "give dataset"):
            quantgate.load_test(**endpoint)
        with refused("NOT_FOUND"):
            quantgate.load_test(**endpoint | {"name": "other"}, dataset=data)
        credentials = Credentials(target=target, repository=str(quantgate.folder / "models"), protocol="oip")
        cause = "answers for any version" if name == "kserve" else "is not available after"
        with pytest.raises(QuantgateError, match=cause):
            quantgate.serve(model=model, name="net", conn_id="c", credentials=credentials, startup_timeout_seconds=2)
        if name == "mlserver":
            assert quantgate.load_test(**endpoint, version=3, dataset=data, requests=100).summary["valid"]
