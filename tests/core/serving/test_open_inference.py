"""The embedded server under Triton's own client, and our client against a port that speaks something else."""

import contextlib
import http.server
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2, service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from airflow_plugin.core.base.errors import QuantgateError
from airflow_plugin.core.documents.endpoint import Credentials
from airflow_plugin.core.serving.protocols.open_inference import OpenInferenceProtocol
from tests.support.onnx_models import bare_session_outputs, convolutions, images, tokens
from tests.support.running import Quantgate, refused
from tests.support.servers import channel, scripted, serving, stop

pytestmark = pytest.mark.slow
X = images(2)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for version in (1, 2):
        convolutions(folder / f"net/{version}/model.onnx", seed=version)
    return folder


@pytest.fixture(scope="module")
def target(repository):
    with serving(
        Quantgate(repository.parent), "--repository", repository, "--protocol", "oip", "--port", 0
    ) as endpoint:
        yield endpoint["target"]


@pytest.fixture
def client(target):
    with triton.InferenceServerClient(target) as client:
        yield client


def expected(repository, version):
    return bare_session_outputs(repository / f"net/{version}/model.onnx", [{"x": image} for image in X])


def sent(array, name="x", datatype="FP32"):
    return [triton.InferInput(name, array.shape, datatype).set_data_from_numpy(array)]


def test_readiness_and_metadata(client):
    assert (client.is_server_live(), client.is_server_ready(), client.get_server_metadata().name) == (
        True,
        True,
        "quantgate",
    )
    ready = [client.is_model_ready(*question) for question in (["net"], ["net", "1"], ["net", "3"], ["other"])]
    assert ready == [True, True, False, False]
    metadata = client.get_model_metadata("net", as_json=True)
    assert metadata["versions"] == ["1", "2"]
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": ["-1", "3", "8", "8"]}]


@pytest.mark.parametrize(("asked", "version"), [("", 2), ("1", 1)])
def test_raw_contents_get_the_bare_sessions_answer(client, repository, asked, version):
    result = client.infer("net", sent(X), asked, [triton.InferRequestedOutput("y")], request_id="seven")
    np.testing.assert_allclose(result.as_numpy("y"), expected(repository, version), atol=1e-6)
    assert (result.get_response().id, result.get_response().model_version) == ("seven", str(version))


def test_typed_contents_are_answered_in_kind_and_our_client_reads_them(target, repository):
    tensor = {"name": "x", "datatype": "FP32", "shape": X.shape, "contents": {"fp32_contents": X.ravel()}}
    with channel(target) as opened:
        reply = service_pb2_grpc.GRPCInferenceServiceStub(opened).ModelInfer(
            service_pb2.ModelInferRequest(model_name="net", inputs=[tensor])
        )
    answer = np.reshape(reply.outputs[0].contents.fp32_contents, (2, 10))
    np.testing.assert_allclose(answer, expected(repository, 2), atol=1e-6)
    np.testing.assert_array_equal(OpenInferenceProtocol().read_reply(reply.SerializeToString())["y"], answer)


@pytest.mark.parametrize(
    ("request_", "status", "cause"),
    [
        (("other", sent(X)), "NOT_FOUND", '"other" is not loaded'),
        (("net", sent(X), "9"), "NOT_FOUND", "Version 9"),
        (("net", sent(X, "image")), "INVALID_ARGUMENT", 'the model takes "x"'),
        (("net", sent(X.astype("f8"), datatype="FP64")), "INVALID_ARGUMENT", "as float32"),
        (("net", sent(X[..., :4])), "INVALID_ARGUMENT", "[2, 3, 8, 4]"),
        (("net", [sent(X)[0].set_shape([3, 3, 8, 8])]), "INVALID_ARGUMENT", "but 384 values"),
        (("net", sent(X), "", [triton.InferRequestedOutput("z")]), "INVALID_ARGUMENT", 'asks for "z"'),
    ],
)
def test_a_wrong_request_is_refused_with_its_cause(client, request_, status, cause):
    with pytest.raises(InferenceServerException) as caught:
        client.infer(*request_)
    assert (caught.value.status(), cause in caught.value.message()) == (f"StatusCode.{status}", True)


def test_a_staged_version_is_laid_out_for_triton_and_its_answers_are_checked(quantgate, repository, target, tmp_path):
    credentials = Credentials(target=target, repository=str(repository), protocol="oip")
    model, data = convolutions(tmp_path / "model.onnx"), quantgate.npz(x=images(20))
    endpoint = quantgate.serve(model=model, name="staged", conn_id="c", credentials=credentials).summary
    config = text_format.Parse((repository / "staged/config.pbtxt").read_text(), model_config_pb2.ModelConfig())
    assert (endpoint["protocol"], config.version_policy.WhichOneof("policy_choice")) == ("oip", "all")
    with refused("other inputs or outputs"):
        quantgate.serve(model=tokens(tmp_path / "other.onnx"), name="staged", conn_id="c", credentials=credentials)
    load = {"endpoint": endpoint, "credentials": credentials, "dataset": data, "requests": 100}
    other = quantgate.quantize(model=model, calibration=data)
    tests = [
        quantgate.load_test(recording=quantgate.record(model=side, dataset=data), **load) for side in (model, other)
    ]
    assert [test.summary["valid"] for test in tests] == [True, False]
    stop(quantgate, endpoint, credentials)


def test_a_tflite_is_served_under_its_own_names(quantgate, zoo):
    data = quantgate.npz(x=np.eye(4, dtype="f"))
    recording = quantgate.record(model=zoo.dense(), dataset=data)
    test = quantgate.load_test(model=zoo.dense(), dataset=data, recording=recording, protocol="oip", requests=100)
    assert (test.summary["valid"], test.summary["answers_checked"]) == (True, 100)


def test_the_wrong_protocol_for_a_port_is_named(quantgate):
    with (
        scripted(lambda *_: None) as (target, _),
        refused("does not speak the Open Inference", "--protocol tensorflow_serving"),
    ):
        quantgate.load_test(target=target, name="model", protocol="oip")

    class PlainHttp(http.server.BaseHTTPRequestHandler):
        default_request_version = "HTTP/1.1"

    with http.server.HTTPServer(("127.0.0.1", 0), PlainHttp) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with refused("answers in plain HTTP"):
            quantgate.load_test(target=f"127.0.0.1:{server.server_port}", name="model", protocol="oip")
        server.shutdown()


@contextlib.contextmanager
def without_versions_or_metadata(knows_the_model):
    """It echoes "x" as KServe's Python server would, or lacks the model as MLServer does."""

    class Service(service_pb2_grpc.GRPCInferenceServiceServicer):
        def ModelReady(self, request, context):
            if not knows_the_model:
                context.abort(grpc.StatusCode.UNKNOWN, "Unexpected <class 'ModelNotFound'>: Model net not found")
            return service_pb2.ModelReadyResponse(ready=True)

        def ModelMetadata(self, request, context):
            return service_pb2.ModelMetadataResponse(name=request.name)

        def ModelInfer(self, request, context):
            output = {"name": "y", "datatype": "FP32", "shape": request.inputs[0].shape}
            return service_pb2.ModelInferResponse(outputs=[output], raw_output_contents=request.raw_input_contents)

    server = grpc.server(ThreadPoolExecutor(2))
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(Service(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(0)


def test_a_server_that_describes_nothing_gets_the_datasets_arrays(quantgate):
    with without_versions_or_metadata(True) as target:
        endpoint = {"target": target, "name": "net", "protocol": "oip"}
        np.testing.assert_array_equal(quantgate.arrays("record", endpoint=endpoint, dataset=quantgate.npz(x=X))["y"], X)


@pytest.mark.parametrize(
    ("knows_the_model", "cause"), [(True, "answers for any version"), (False, "not available after")]
)
def test_a_staged_version_is_waited_for_and_never_confused_with_another(quantgate, knows_the_model, cause):
    model, repository = convolutions(quantgate.folder / "model.onnx"), quantgate.folder / "models"
    with without_versions_or_metadata(knows_the_model) as target, pytest.raises(QuantgateError, match=cause):
        credentials = Credentials(target=target, repository=str(repository), protocol="oip")
        quantgate.serve(model=model, conn_id="c", credentials=credentials, startup_timeout_seconds=1)
    assert not list(repository.iterdir())
