"""TensorFlow Serving's own expectations, through its official stubs.

They run against the embedded server, and also against the binary that QUANTGATE_TEST_SERVER_BINARY names.
"""

import os
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
import tensorflow as tf
from grpc import StatusCode as Code
from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2, predict_pb2
from tensorflow_serving.apis.model_service_pb2_grpc import ModelServiceStub
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

from airflow_plugin.core.base.processes import GuardedProcess
from tests.support.running import Quantgate
from tests.support.servers import channel, request, serving

pytestmark = pytest.mark.slow


BINARY = os.environ.get("QUANTGATE_TEST_SERVER_BINARY")


MODELS = {
    "default": "two_cpu", "half_plus_three": "three", "both": "two_2_versions", "tf2": "two_tf2_cpu",
    "lite": "two_tflite", "sigdef": "two_tflite_with_sigdef",
}  # fmt: skip


@pytest.fixture(scope="module", params=["embedded", *(["real"] if BINARY else [])])
def server(request, reference_data):
    with tempfile.TemporaryDirectory() as name:
        folder, target = Path(name), f"unix:{name}/grpc.sock"
        for model, source in MODELS.items():
            shutil.copytree(
                reference_data / "tf-serving" / f"saved_model_half_plus_{source}", folder / "models" / model
            )
        if request.param == "real":
            entry = 'config {{ name: "{0}" base_path: "{1}/models/{0}" '
            entry += 'model_platform: "tensorflow" model_version_policy {{ all {{}} }} }}'
            (folder / "config").write_text(
                f"model_config_list {{ {' '.join(entry.format(model, name) for model in MODELS)} }}"
            )
            flags = ["--port=0", f"--grpc_socket_path={name}/grpc.sock", f"--model_config_file={name}/config"]
            running = GuardedProcess(
                [BINARY, *flags, "--prefer_tflite_model=true", "--enable_grpc_healthcheck_service=true"]
            )
        else:
            running = serving(Quantgate(folder), "--repository", folder / "models")
        with running as endpoint, channel(target if request.param == "real" else endpoint["target"]) as opened:
            grpc.channel_ready_future(opened).result(120)
            stub = PredictionServiceStub(opened)
            yield SimpleNamespace(
                channel=opened,
                predict=stub.Predict,
                metadata=stub.GetModelMetadata,
                status=ModelServiceStub(opened).GetModelStatus,
            )


def failure(call, message):
    with pytest.raises(grpc.RpcError) as caught:
        call(message)
    return caught.value.code(), caught.value.details()


@pytest.mark.parametrize(
    ("sent", "output", "value", "shape"),
    [
        pytest.param(request("default", output_filter=["y"], x=[2.0]), "y", 3, [1], id="an output filter"),
        pytest.param(request("default", 123, x=2.0), "y", 3, [], id="a version and a scalar"),
        pytest.param(
            request("default", signature="regress_x2_to_y3", inputs=2.0), "outputs", 4, [], id="another signature"
        ),
        pytest.param(request("half_plus_three", x=[2.0]), "y", 4, [1], id="another model"),
        pytest.param(request("lite", x=[2.0]), "y", 3, None, id="tflite"),
        pytest.param(request("sigdef", x=[2.0]), "y", 3, None, id="tflite with signatures"),
        pytest.param(request("tf2"), "y", 2, [1], id="defaults"),
    ],
)
def test_a_prediction_has_the_expected_value_shape_and_model_spec(server, sent, output, value, shape):
    reply = server.predict(sent)
    tensor, spec = reply.outputs[output], reply.model_spec
    assert (list(reply.outputs), tensor.dtype, list(tensor.float_val)) == (
        [output],
        tf.float32.as_datatype_enum,
        [value],
    )
    assert shape in (None, [dim.size for dim in tensor.tensor_shape.dim])
    assert (spec.name, spec.version.value) == (sent.model_spec.name, 123)
    assert spec.signature_name == (sent.model_spec.signature_name or "serving_default")


def labelled():
    sent = request("default", x=[2.0])
    sent.model_spec.version_label = "stable"
    return sent


def malformed():
    sent = request("default", x=np.ones(3, "f"))
    sent.inputs["x"].tensor_content = b"abc"
    return sent


@pytest.mark.parametrize(
    ("sent", "code", "text"),
    [
        pytest.param(predict_pb2.PredictRequest(), Code.INVALID_ARGUMENT, "Missing ModelSpec", id="no model spec"),
        pytest.param(request(""), Code.INVALID_ARGUMENT, "ModelSpec has no name specified.", id="no name"),
        pytest.param(
            request("test"), Code.NOT_FOUND, "Servable not found for request: Latest(test)", id="unknown model"
        ),
        pytest.param(
            request("default"), Code.INVALID_ARGUMENT, "input size does not match signature: 0!=1", id="no inputs"
        ),
        pytest.param(
            request("default", unknown_key1=2.0, unknown_key2=2.0),
            Code.INVALID_ARGUMENT,
            "Sent extra: {unknown_key1,unknown_key2}. Missing but required: {x}",
            id="unknown inputs",
        ),
        pytest.param(
            request("default", key=2.0),
            Code.INVALID_ARGUMENT,
            "Signature input alias: x(feed name: ",
            id="another input name",
        ),
        pytest.param(
            request("default", x=True),
            Code.INVALID_ARGUMENT,
            "Expects arg[0] to be float but bool is provided",
            id="bool for float",
        ),
        pytest.param(
            request("default", x="any"),
            Code.INVALID_ARGUMENT,
            "to be float but string is provided",
            id="text for float",
        ),
        pytest.param(
            request("default", output_filter=["output_filter"], x=2.0),
            Code.INVALID_ARGUMENT,
            "output tensor alias not found in signature: output_filter",
            id="unknown output",
        ),
        pytest.param(
            request("default", output_filter=["y", "y"], x=2.0),
            Code.INVALID_ARGUMENT,
            "duplicate output tensor alias: y",
            id="repeated output",
        ),
        (request("default", 7), Code.NOT_FOUND, "Servable not found for request: Specific(default, 7)"),
        (request("default", signature="S"), Code.FAILED_PRECONDITION, 'Serving signature key "S" not found.'),
        (request("tf2", key=[2.0]), Code.INVALID_ARGUMENT, "Inputs contains invalid name."),
        (labelled(), Code.INVALID_ARGUMENT, "Unrecognized servable version label: stable"),
        (malformed(), Code.INVALID_ARGUMENT, "tensor parsing error: x"),
    ],
)
def test_a_bad_request_gets_tensorflow_servings_code_and_words(server, sent, code, text):
    actual = failure(server.predict, sent)
    assert actual[0] == code
    assert text in actual[1]


def test_status_lists_each_version_and_refuses_unknown_ones(server):
    def status(*arguments):
        return get_model_status_pb2.GetModelStatusRequest(model_spec=request(*arguments).model_spec)

    entries = server.status(status("both")).model_version_status
    assert {(e.version, e.state, e.status.error_code, e.status.error_message) for e in entries} == {
        (123, 30, 0, ""),
        (124, 30, 0, ""),
    }
    assert [entry.version for entry in server.status(status("both", 123)).model_version_status] == [123]
    assert failure(server.status, status("both", 125)) == (Code.NOT_FOUND, "Could not find version 125 of model both")
    assert failure(server.status, status("other")) == (Code.NOT_FOUND, "Could not find any versions of model other")
    assert failure(server.status, get_model_status_pb2.GetModelStatusRequest())[0] == Code.INVALID_ARGUMENT


def test_metadata_gives_the_signatures_only_when_they_are_asked_for(server):
    sent = get_model_metadata_pb2.GetModelMetadataRequest(model_spec=request("default").model_spec)
    assert failure(server.metadata, sent)[0] == Code.INVALID_ARGUMENT
    sent.metadata_field.append("signature_def")
    reply, signatures = server.metadata(sent), get_model_metadata_pb2.SignatureDefMap()
    assert (reply.model_spec.name, reply.model_spec.version.value, list(reply.metadata)) == (
        "default",
        123,
        ["signature_def"],
    )
    assert reply.metadata["signature_def"].Unpack(signatures)
    assert [dim.size for dim in signatures.signature_def["serving_default"].inputs["x"].tensor_shape.dim] == [-1, 1]


def test_the_health_service_says_serving(server):
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    assert health_pb2_grpc.HealthStub(server.channel).Check(health_pb2.HealthCheckRequest()).status == 1
