"""Start a server for a model, or wait for the version that was staged on a standing one."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from airflow_plugin.core.backends.facts import model_facts
from airflow_plugin.core.backends.format import ModelFile, ModelFormat
from airflow_plugin.core.backends.runtime import DEFAULT_SIGNATURE
from airflow_plugin.core.backends.table import find_model
from airflow_plugin.core.base.errors import InputError, QuantgateError
from airflow_plugin.core.base.host import free_port, usable_cores
from airflow_plugin.core.base.processes import child_environment, last_lines, module_command
from airflow_plugin.core.base.temporary import removed_if_killed, system_temporary_folder
from airflow_plugin.core.documents.endpoint import DEFAULT_PROTOCOL, Credentials, Endpoint
from airflow_plugin.core.documents.model import ModelFacts
from airflow_plugin.core.documents.tensor import fixed_batch, shapes_fit
from airflow_plugin.core.job import Job
from airflow_plugin.core.serving import supervisor
from airflow_plugin.core.serving.embedded import server as embedded_server
from airflow_plugin.core.serving.embedded.workers import Capacity
from airflow_plugin.core.serving.served_runtime import wait_for_first_answer
from airflow_plugin.core.serving.tensorflow_model_server import (
    SOCKET_FILE,
    can_load,
    copy_for_serving,
    find_binary,
    model_server_command,
)
from airflow_plugin.core.stages.serve.spec import ServerOptions, ServeSpec
from airflow_plugin.core.store.inputs import LocalInput

_EVERY_INTERFACE = ("0.0.0.0", "::", "[::]")


def start_server(spec: ServeSpec, item: LocalInput | None, job: Job, owner_pid: int | None) -> Endpoint:
    """Return once the model has answered. With an owner, the server lives as long as that process."""
    model = None if spec.repository else find_model(item)
    facts = model_facts(model, item, spec.signature) if model else None
    binary = _choose_binary(spec, model.format, job) if model else None
    capacity = _plan_capacity(spec, facts)
    port = free_port(spec.port) if binary and spec.port is not None else spec.port  # The binary cannot pick one itself.
    with _new_folder() as folder:
        if model:
            (copy_for_serving if binary else ModelFile.copy_to)(model, folder / "models" / spec.name / "1")
        if binary and model and facts:
            command = model_server_command(
                binary, folder, spec.name, model.format, port, capacity, _rows_to_pad_to(facts)
            )
        else:
            command = _embedded_command(spec, folder, capacity)
        _start_supervisor(
            folder, supervisor.SupervisorOrder(command=command, lease_seconds=spec.lease_seconds, owner_pid=owner_pid)
        )
    try:
        with supervisor.renewing(folder):
            raise_if_server_died = _startup_check(folder, spec.startup_timeout_seconds)
            endpoint = _wait_for_endpoint(spec, folder, port, binary is None, raise_if_server_died)
            endpoint.max_batch_size = capacity.max_batch_size
            if facts:
                endpoint = with_model_facts(endpoint, facts, version=1)
                # The check's own timeout comes first, since its message has the server's log.
                wait_for_first_answer(
                    endpoint, spec.startup_timeout_seconds + 1, Credentials(), job.note, raise_if_server_died
                )
            return endpoint
    except BaseException:
        supervisor.withdraw(folder)
        raise


@contextlib.contextmanager
def temporary_server(options: ServerOptions, item: LocalInput | None, job: Job) -> Iterator[Endpoint]:
    """Serve a model until the block ends, or until this process dies."""
    spec = ServeSpec(model="model", **options.model_dump(include=set(ServerOptions.model_fields)))
    endpoint = start_server(spec, item, job, owner_pid=os.getpid())
    try:
        yield endpoint
    finally:
        supervisor.withdraw(Path(str(endpoint.folder)))


def with_model_facts(endpoint: Endpoint, facts: ModelFacts, version: int) -> Endpoint:
    """Return the endpoint with what a client cannot learn from the server."""
    rows = _rows_to_pad_to(facts)
    model_fields = {
        "version": version,
        "model_digest": facts.digest,
        "simulated_int8": facts.structure.simulated_int8,
        "fixed_batch": rows if rows > 1 and not endpoint.max_batch_size else None,  # A batching server pads by itself.
        "inputs": facts.inputs,
        "outputs": facts.outputs,
    }
    return endpoint.model_copy(update=model_fields)


def _rows_to_pad_to(facts: ModelFacts) -> int:
    """Return the model's fixed batch size. The inputs' first axis is no batch if an output cannot have it too."""
    rows = fixed_batch(facts.inputs)
    has_rows = all(shapes_fit(tensor.shape and tensor.shape[:1], [rows]) for tensor in facts.outputs)
    return rows if has_rows else 1


def _choose_binary(spec: ServeSpec, model_format: ModelFormat, job: Job) -> Path | None:
    """Return the path of tensorflow_model_server, or None for the embedded server."""
    if spec.server == "embedded":
        return None
    is_insisted_on = spec.server == "tensorflow_serving" or spec.server_binary is not None
    if spec.protocol not in (None, DEFAULT_PROTOCOL):
        if is_insisted_on:
            raise InputError(f"protocol is {spec.protocol}, which TensorFlow Serving does not speak")
        return None
    if not can_load(model_format):
        if is_insisted_on:
            raise InputError(
                f"TensorFlow Serving cannot load {model_format.description}; "
                "use the embedded server, or export to tflite"
            )
        return None
    if spec.signature not in (None, DEFAULT_SIGNATURE):
        if is_insisted_on:
            raise InputError(
                "signature is for the embedded server; for TensorFlow Serving, export that signature alone"
            )
        return None
    binary = find_binary(spec.server_binary, job.server_binary)
    if binary is None and is_insisted_on:
        raise InputError(
            "tensorflow_model_server was not found; set server_binary or TF_SERVING_PATH, or put it on PATH"
        )
    if binary and spec.port is not None and spec.bind not in _EVERY_INTERFACE:
        problem = "tensorflow_model_server opens its port on every interface"
        if is_insisted_on:
            raise InputError(f"{problem}; set bind to 0.0.0.0 to accept that, or leave port out for a private socket")
        job.note(f"{problem}, so the embedded server is used; set bind to 0.0.0.0 to accept that")
        return None
    return binary


def _plan_capacity(spec: ServeSpec, facts: ModelFacts | None) -> Capacity:
    max_batch_size = spec.max_batch_size
    rows = _rows_to_pad_to(facts) if facts else 1
    if rows > 1:
        if max_batch_size not in (None, rows):
            raise InputError(f"max_batch_size is {max_batch_size}, but the model's batch is fixed at {rows}")
        max_batch_size = rows
    return Capacity(spec.server_workers or usable_cores().number, spec.max_queue, max_batch_size, spec.batch_timeout_ms)


@contextlib.contextmanager
def _new_folder() -> Iterator[Path]:
    """Yield a private folder, which is removed only if the block fails. After that, the supervisor removes it."""
    parent = system_temporary_folder()
    is_too_deep = len(str(parent)) > 60  # A socket's path holds about a hundred bytes.
    folder = Path(tempfile.mkdtemp(prefix="quantgate-", dir="/tmp" if is_too_deep else parent))
    try:
        with removed_if_killed(folder):
            yield folder
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _embedded_command(spec: ServeSpec, folder: Path, capacity: Capacity) -> list[str]:
    repository = Path(spec.repository).expanduser().absolute() if spec.repository else folder / "models"
    if not repository.is_dir():
        raise InputError(f'repository is "{spec.repository}", which is not a folder on this machine')
    config = embedded_server.EmbeddedConfig(
        address=f"unix:{folder / SOCKET_FILE}" if spec.port is None else _address(spec.bind or "127.0.0.1", spec.port),
        repository=repository,
        watch=spec.repository is not None,
        loaded_versions=spec.loaded_versions,
        signature=spec.signature,
        kernels=spec.kernels,
        provider=spec.provider,
        threads=max(1, usable_cores().number // capacity.workers),
        capacity=capacity,
    )
    (folder / "embedded.json").write_text(config.model_dump_json())
    return module_command(embedded_server.__name__, str(folder / "embedded.json"))


def _address(host: str, port: int) -> str:
    is_bare_ipv6 = ":" in host and not host.startswith("[")
    return f"[{host}]:{port}" if is_bare_ipv6 else f"{host}:{port}"


def _start_supervisor(folder: Path, order: supervisor.SupervisorOrder) -> None:
    (folder / supervisor.ORDER_FILE).write_text(order.model_dump_json())
    (folder / supervisor.LEASE_FILE).touch()
    # It must not hold the task's output open, or Airflow's worker would wait for it.
    subprocess.Popen(
        module_command(supervisor.__name__, str(folder)),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=child_environment() | {"TMPDIR": str(folder)},  # The stage's own goes with the stage.
        start_new_session=True,
    )


def _startup_check(folder: Path, timeout_seconds: float) -> Callable[[], None]:
    """Return a function that raises once the server has crashed, or has taken too long."""
    deadline = time.monotonic() + timeout_seconds

    def check() -> None:
        if crash := supervisor.crash_of(folder):
            raise crash
        if not folder.exists():
            raise QuantgateError("the server could not be started: its supervisor ended at once")
        if time.monotonic() > deadline:
            log = last_lines(folder / supervisor.LOG_FILE)
            raise QuantgateError(f"the server is not ready after {timeout_seconds:g} s. Its log:\n{log}")

    return check


def _wait_for_endpoint(
    spec: ServeSpec, folder: Path, port: int | None, is_embedded: bool, raise_if_server_died: Callable[[], None]
) -> Endpoint:
    """Wait until the server's address and process id are known. The embedded server tells its port once it listens."""
    while not (folder / (embedded_server.PORT_FILE if is_embedded else supervisor.PID_FILE)).exists():
        raise_if_server_died()
        time.sleep(0.02)
    target = f"unix:{folder / SOCKET_FILE}"
    if port is not None:
        host = spec.bind if spec.bind and spec.bind not in _EVERY_INTERFACE else "127.0.0.1"
        target = _address(host, int((folder / embedded_server.PORT_FILE).read_text()) if is_embedded else port)
    return Endpoint(
        target=target,
        name=spec.name,
        protocol=spec.protocol or DEFAULT_PROTOCOL,
        server="embedded" if is_embedded else "tensorflow_serving",
        host=socket.gethostname(),
        folder=str(folder),
        pid=int((folder / supervisor.PID_FILE).read_text()),
    )


def run(spec: ServeSpec, job: Job) -> Endpoint:
    item = job.inputs.get("model")
    if not spec.conn_id:
        return start_server(spec, item, job, job.context.owner_pid)
    facts = model_facts(find_model(item), item)
    assert job.context.staged_version is not None
    standing_server = Endpoint(target=str(job.credentials.target), name=spec.name, conn_id=spec.conn_id, staged=True)
    standing_server.protocol = spec.protocol or job.credentials.protocol
    endpoint = with_model_facts(standing_server, facts, job.context.staged_version)
    wait_for_first_answer(endpoint, spec.startup_timeout_seconds, job.credentials, job.note)
    return endpoint
