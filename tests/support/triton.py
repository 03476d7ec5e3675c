"""NVIDIA's Triton, from NVIDIA's own wheel.

That build has only the Python backend, so a few lines of Python stand in for the backend "onnxruntime". All else is
Triton's own: reading the repository and the configuration, checking shapes, batching, and loading versions.
"""

import contextlib
import sys
import sysconfig

import onnxruntime
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from airflow_plugin.core.base.host import free_port
from airflow_plugin.core.base.processes import GuardedProcess
from tests.support.environments import VirtualEnvironment
from tests.support.running import wait_for

_BACKEND = """
import pathlib, onnxruntime, triton_python_backend_utils as triton

class TritonPythonModel:
    def initialize(self, arguments):
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        path = pathlib.Path(arguments["model_repository"], arguments["model_version"], "model.onnx")
        self.session = onnxruntime.InferenceSession(path, options)
        print("Opened", path, flush=True)

    def execute(self, requests):
        inputs = ({tensor.name(): tensor.as_numpy() for tensor in request.inputs()} for request in requests)
        names = [output.name for output in self.session.get_outputs()]
        answers = (map(triton.Tensor, names, self.session.run(None, each)) for each in inputs)
        return [triton.InferenceResponse(list(tensors)) for tensors in answers]
"""


@contextlib.contextmanager
def running_triton(folder, flags):
    """Yield the gRPC address and the HTTP one. The log is `triton.log` in the folder."""
    environment = VirtualEnvironment(folder / "venv")
    environment.install("nvidia-pytriton==0.7.0", f"onnxruntime=={onnxruntime.__version__}")
    (packages,) = environment.folder.glob("lib/*/site-packages")
    home = packages / "pytriton/tritonserver"
    stub = home / f"python_backend_stubs/3.{sys.version_info.minor}/triton_python_backend_stub"
    (home / "backends/python" / stub.name).symlink_to(stub)
    (home / "backends/onnxruntime").mkdir()
    (home / "backends/onnxruntime/model.py").write_text(_BACKEND)
    ports = {"grpc": free_port(), "http": free_port()}
    command = [home / "bin/tritonserver", *flags, f"--backend-directory={home}/backends"]
    command += [f"--{kind}-{flag}" for kind, port in ports.items() for flag in (f"port={port}", "address=127.0.0.1")]
    command += ["--allow-metrics=false", "--exit-timeout-secs=1"]
    # Its embedded interpreter takes the libraries of the first python on PATH.
    variables = {
        "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
        "PATH": f"{environment.python.parent}:/usr/bin:/bin",
    }
    target = f"127.0.0.1:{ports['grpc']}"
    with (
        (folder / "triton.log").open("w") as log,
        GuardedProcess(command, env=variables, stdout=log, stderr=log) as server,
    ):

        def is_ready():
            assert server.process.poll() is None, (folder / "triton.log").read_text()
            with (
                contextlib.suppress(InferenceServerException),
                tritonclient.grpc.InferenceServerClient(target) as client,
            ):
                return client.is_server_ready()

        try:
            wait_for(is_ready, 120, 0.3)
            yield target, f"127.0.0.1:{ports['http']}"
        finally:
            server.process.terminate()  # It then removes its shared memory.
            server.process.wait(30)
