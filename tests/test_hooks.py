import asyncio
import shutil
import subprocess

import grpc
import pytest

from airflow_plugin.core.backends.runtime import RuntimeOptions
from airflow_plugin.core.serving.embedded.services import OpenInferenceServices, TensorFlowServingServices
from airflow_plugin.core.serving.embedded.versions import LoadedVersions
from airflow_plugin.core.serving.embedded.workers import Capacity

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("protocol", "services"), [("tensorflow_serving", TensorFlowServingServices), ("oip", OpenInferenceServices)]
)
def test_a_connection_carries_tls_and_a_token_that_is_never_stored(quantgate, zoo, monkeypatch, protocol, services):
    import json

    from airflow_plugin.hooks import TensorFlowServingHook

    key, certificate = quantgate.folder / "key.pem", quantgate.folder / "certificate.pem"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(
        ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject], check=True, capture_output=True
    )
    (quantgate.folder / "models" / "model" / "1").mkdir(parents=True)
    shutil.copy(zoo.dense(), quantgate.folder / "models" / "model" / "1" / "model.tflite")
    (versions := LoadedVersions(quantgate.folder / "models", RuntimeOptions(), Capacity(), 1)).refresh()

    async def refuse(_, context):
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, "no")

    class Guard(grpc.aio.ServerInterceptor):
        async def intercept_service(self, continuation, details):
            if ("authorization", "Bearer s3cret") in details.invocation_metadata:
                return await continuation(details)
            return grpc.unary_unary_rpc_method_handler(refuse)

    def use(port):
        for name, token, extra in [
            ("GOOD", "s3cret", {"ca_certificate": str(certificate)}),
            ("TOKEN", "x", {"ca_certificate": certificate.read_text()}),
            ("TRUST", "s3cret", {"tls": True}),
        ]:
            connection = {
                "conn_type": "tensorflow_serving",
                "host": "127.0.0.1",
                "port": port,
                "password": token,
                "extra": extra | {"protocol": protocol},
            }
            monkeypatch.setenv(f"AIRFLOW_CONN_{name}", json.dumps(connection))
            assert TensorFlowServingHook(name.lower()).test_connection()[0] == (name == "GOOD")
        credentials = TensorFlowServingHook("good")._credentials()
        assert quantgate.load_test(conn_id="good", name="model", requests=100, credentials=credentials).summary["valid"]

    async def serve():
        server = grpc.aio.server(handlers=services(versions).handlers(), interceptors=[Guard()])
        identity = grpc.ssl_server_credentials([(key.read_bytes(), certificate.read_bytes())])
        port = server.add_secure_port("127.0.0.1:0", identity)
        await server.start()
        try:
            await asyncio.to_thread(use, port)
        finally:
            await server.stop(0)

    asyncio.run(serve())
    assert not [path for path in quantgate.root.rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]
