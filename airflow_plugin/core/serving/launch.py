"""Starting a server on this machine, under a keeper."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from airflow_plugin.core.artifacts.inputs import LocalInput
from airflow_plugin.core.documents.tensor import fixed_batch
from airflow_plugin.core.environment.host import free_port, usable_cores
from airflow_plugin.core.environment.processes import child_environment, last_lines, module_command
from airflow_plugin.core.execution.job import Credentials, Job
from airflow_plugin.core.runtimes.facts import ModelFacts, describe_model, stored_facts
from airflow_plugin.core.runtimes.model_files import find_model
from airflow_plugin.core.runtimes.opening import open_runtime
from airflow_plugin.core.serving import keeper, lease
from airflow_plugin.core.serving.client import Client, ServedRuntime
from airflow_plugin.core.serving.embedded import PORT_FILE, EmbeddedConfig
from airflow_plugin.core.serving.servable import Capacity
from airflow_plugin.core.serving.tensorflow_serving import find_binary, server_command
from airflow_plugin.core.specs.serving import Endpoint, ServerOptions, ServeSpec
from airflow_plugin.core.wording.errors import InputError, QuantgateError

_EVERY_INTERFACE = ("0.0.0.0", "::", "[::]")


def facts_of(item: LocalInput | None) -> ModelFacts:
    model = find_model(item)
    return stored_facts(item) or describe_model(model, open_runtime(model))


def start_server(spec: ServeSpec, item: LocalInput | None, job: Job, owner: int | None) -> Endpoint:
    """Return once the model has answered. With an `owner`, the server lives as long as that process."""
    facts = None if spec.repository else facts_of(item)
    binary = _choose_binary(spec, facts, job)
    fixed = fixed_batch(facts.inputs) if facts else 1
    if fixed > 1 and spec.max_batch_size not in (None, fixed):
        raise InputError(f"max_batch_size is {spec.max_batch_size}, but the model's batch is fixed at {fixed}")
    workers = spec.server_workers or usable_cores()[0]
    capacity = Capacity(workers, spec.max_queue, fixed if fixed > 1 else spec.max_batch_size, spec.batch_timeout_ms)
    # A socket's path holds about a hundred bytes.
    folder = Path(tempfile.mkdtemp(prefix="quantgate-", dir="/tmp" if len(tempfile.gettempdir()) > 60 else None))
    host, port = spec.bind or "127.0.0.1", spec.port
    try:
        if facts:
            find_model(item).copy_to(folder / "models" / spec.name / "1")
        if binary and facts:
            port = port if port is None else free_port(port)
            command = server_command(binary, folder, spec.name, facts.model_format, port, capacity, fixed)
        else:
            address = f"unix:{folder}/grpc.sock" if port is None else f"{host}:{port}"
            command = _embedded_command(spec, folder, address, capacity)
        launch = {"command": command, "lease_seconds": spec.lease_seconds, "owner": owner}
        (folder / keeper.LAUNCH).write_text(json.dumps(launch))
        (folder / keeper.LEASE).touch()
        # It must not hold the task's output open, or Airflow's worker would wait for it.
        subprocess.Popen(
            module_command(keeper.__name__, str(folder)),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=child_environment(),
            start_new_session=True,
        )
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    endpoint = Endpoint(
        target=f"unix:{folder}/grpc.sock",
        name=spec.name,
        server="tensorflow_serving" if binary else "embedded",
        host=socket.gethostname(),
        folder=str(folder),
        max_batch_size=capacity.max_batch_size,
    )
    try:
        with lease.renewing(folder):
            check = _watchdog(folder, spec.startup_timeout_seconds)
            while not (folder / (keeper.PID if binary else PORT_FILE)).exists():
                check()
                time.sleep(0.02)
            if port is not None:
                port = port if binary else int((folder / PORT_FILE).read_text())
                endpoint.target = f"{'127.0.0.1' if host in _EVERY_INTERFACE else host}:{port}"
            endpoint.pid = int((folder / keeper.PID).read_text())
            if facts:
                endpoint = ready(
                    with_model(endpoint, facts, 1), spec.startup_timeout_seconds + 1, Credentials(), job, check
                )
            return endpoint
    except BaseException:
        lease.withdraw(folder)
        raise


def with_model(endpoint: Endpoint, facts: ModelFacts, version: int) -> Endpoint:
    fixed = fixed_batch(facts.inputs)
    known = {
        "version": version,
        "model_digest": facts.digest,
        "simulated_int8": facts.structure.simulated_int8,
        "fixed_batch": fixed if fixed > 1 and not endpoint.max_batch_size else None,
        "inputs": facts.inputs,
        "outputs": facts.outputs,
    }
    return endpoint.model_copy(update=known)


def ready(
    endpoint: Endpoint,
    timeout_seconds: float,
    credentials: Credentials,
    job: Job,
    check: Callable[[], None] = lambda: None,
) -> Endpoint:
    """Wait for this very version, then for one real answer."""
    assert endpoint.version is not None
    with Client(endpoint.target, credentials) as client:
        client.wait_until_available(endpoint.name, endpoint.version, timeout_seconds, check)
        if not ServedRuntime(client, endpoint).prove():
            job.note("the model's inputs have no fixed size, so no request was sent to check the server")
    return endpoint


@contextlib.contextmanager
def temporary_server(options: ServerOptions, item: LocalInput | None, job: Job) -> Iterator[Endpoint]:
    spec = ServeSpec(model="model", **options.model_dump(include=set(ServerOptions.model_fields)))
    endpoint = start_server(spec, item, job, os.getpid())
    try:
        yield endpoint
    finally:
        lease.withdraw(Path(str(endpoint.folder)))


def refuse_pytorch(facts: ModelFacts) -> None:
    if facts.model_format == "pt2":
        raise InputError("TensorFlow Serving cannot load a PyTorch model; use the embedded server, or export to tflite")


def _choose_binary(spec: ServeSpec, facts: ModelFacts | None, job: Job) -> Path | None:
    insisted = spec.server == "tensorflow_serving" or spec.server_binary is not None
    if facts is None or spec.server == "embedded" or (facts.model_format == "pt2" and not insisted):
        return None
    refuse_pytorch(facts)
    binary = find_binary(spec.server_binary, job.server_binary)
    if binary is None and insisted:
        raise InputError(
            "tensorflow_model_server was not found; set server_binary or TF_SERVING_PATH, or put it on PATH"
        )
    if binary and spec.port is not None and spec.bind not in _EVERY_INTERFACE:
        problem = "tensorflow_model_server opens its port on every interface"
        if insisted:
            raise InputError(f"{problem}; set bind to 0.0.0.0 to accept that, or leave port out for a private socket")
        job.note(f"{problem}, so the embedded server is used; set bind to 0.0.0.0 to accept that")
        return None
    return binary


def _embedded_command(spec: ServeSpec, folder: Path, address: str, capacity: Capacity) -> list[str]:
    repository = Path(spec.repository).expanduser().absolute() if spec.repository else folder / "models"
    if not repository.is_dir():
        raise InputError(f'repository is "{spec.repository}", which is not a folder on this machine')
    config = EmbeddedConfig(
        address=address,
        repository=repository,
        watch=spec.repository is not None,
        loaded_versions=spec.loaded_versions,
        kernels=spec.kernels,
        threads=max(1, usable_cores()[0] // capacity.workers),
        capacity=capacity,
    )
    (folder / "embedded.json").write_text(config.model_dump_json())
    return module_command("airflow_plugin.core.serving.embedded", str(folder / "embedded.json"))


def _watchdog(folder: Path, timeout_seconds: float) -> Callable[[], None]:
    deadline = time.monotonic() + timeout_seconds

    def check() -> None:
        if crash := lease.crash(folder):
            raise (InputError if "cannot load" in crash else QuantgateError)(crash)
        if not folder.exists():
            raise QuantgateError("the server could not be started: its keeper ended at once")
        if time.monotonic() > deadline:
            raise QuantgateError(
                f"the server is not ready after {timeout_seconds:g} s. Its log:\n{last_lines(folder / keeper.LOG)}"
            )

    return check
