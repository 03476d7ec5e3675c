"""A served model as a `Runtime`, so that it is recorded and fed like any other."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import grpc

from airflow_plugin.core.backends.examples import answers_made_up_inputs, made_up_inputs
from airflow_plugin.core.backends.runtime import Runtime
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.data.blocks import Arrays
from airflow_plugin.core.data.opening import open_dataset
from airflow_plugin.core.data.tensor_matching import match_tensors
from airflow_plugin.core.documents.endpoint import Credentials, Endpoint
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.job import Job
from airflow_plugin.core.serving import supervisor
from airflow_plugin.core.serving.client import Client


class ServedRuntime(Runtime):
    """Calls the version that the endpoint names. If it names none, that is the latest at construction."""

    def __init__(self, client: Client, example: Callable[[], Arrays] | None = None) -> None:
        """`example` gives a request's inputs, for a server that does not describe its model."""
        self._client, self._endpoint = client, client.endpoint
        self.served_model = client.protocol.describe_model(self._send, self._endpoint.name, self._endpoint.version)
        served = self.served_model.inputs, self.served_model.outputs
        if all(served):
            self.inputs, self.outputs = map(with_facts_of_file, served, (self._endpoint.inputs, self._endpoint.outputs))
        elif self._endpoint.inputs:
            self.inputs, self.outputs = self._endpoint.inputs, self._endpoint.outputs
        elif example:
            inputs = example()
            self.inputs, self.outputs = _tensors_like(inputs), _tensors_like(self.run(inputs))
        else:
            raise InputError(
                f'the server does not describe the inputs and outputs of "{self._endpoint.name}"; '
                "give dataset, whose arrays are then sent under their own names, or those of input_map"
            )

    @property
    def fixed_batch(self) -> int:
        return self._endpoint.fixed_batch or super().fixed_batch

    def build_request(self, inputs: Arrays) -> bytes:
        return self._client.protocol.build_request(self.served_model, inputs)

    def run(self, inputs: Arrays) -> Arrays:
        protocol = self._client.protocol
        reply = self._send(protocol.predict_method, self.build_request(inputs))
        try:
            return protocol.read_reply(reply)
        except ValueError as error:
            raise InputError(f"the server at {self._endpoint.target} is faulty: {error}") from None

    def _send(self, method: str, request: bytes) -> bytes:
        try:
            return self._client.send(method, request)
        except grpc.RpcError as error:
            supervisor_folder = self._endpoint.folder  # Only a server that Quantgate started has one.
            crash = supervisor.crash_of(Path(supervisor_folder)) if supervisor_folder else None
            if crash:
                raise crash from None
            raise self._client.explain(error) from None


def _tensors_like(arrays: Arrays) -> list[Tensor]:
    return [Tensor(name=name, dtype=array.dtype.name, shape=(-1,) * array.ndim) for name, array in arrays.items()]


def example_from(job: Job, input_map: Mapping[str, str] | None) -> Callable[[], Arrays] | None:
    def first_sample() -> Arrays:
        arrays = open_dataset(job.inputs["dataset"]).first_sample().arrays
        inputs = {array: model_input for model_input, array in (input_map or {}).items()}
        return {inputs.get(name, name): values for name, values in arrays.items()}

    return first_sample if "dataset" in job.inputs else None


def with_facts_of_file(served: list[Tensor], in_file: list[Tensor]) -> list[Tensor]:
    """Add what only the model's own file says of the served tensors: their scales and their signature keys."""
    file_tensor_by_served_name = match_tensors(served, in_file)
    tensors = []
    for tensor in served:
        file_tensor = file_tensor_by_served_name.get(tensor.name)
        if file_tensor and file_tensor.dtype == tensor.dtype:
            tensor = tensor.model_copy(
                update={
                    "scale": file_tensor.scale,
                    "zero_point": file_tensor.zero_point,
                    "signature_key": file_tensor.name,
                }
            )
        tensors.append(tensor)
    return tensors


@contextlib.contextmanager
def connect(
    endpoint: Endpoint, credentials: Credentials, example: Callable[[], Arrays] | None = None
) -> Iterator[ServedRuntime]:
    """Yield the endpoint as a runtime. A server that Quantgate started is kept from timing out meanwhile."""
    supervisor.check_host(endpoint)
    renewal = supervisor.renewing(Path(endpoint.folder)) if endpoint.folder else contextlib.nullcontext()
    with renewal, Client(endpoint, credentials) as client:
        yield ServedRuntime(client, example)


def wait_for_first_answer(
    endpoint: Endpoint,
    timeout_seconds: float,
    credentials: Credentials,
    note: Callable[[str], None],
    raise_if_server_died: Callable[[], None] = lambda: None,
) -> None:
    """Wait until the server has loaded this very version, and then has answered one real request."""
    with Client(endpoint, credentials) as client:
        client.wait_until_ready(timeout_seconds, raise_if_server_died)
        runtime = ServedRuntime(client)
        if inputs := made_up_inputs(runtime):
            answers_made_up_inputs(runtime, inputs, note)
        else:
            note("the model's inputs have no fixed size, so no request was sent to check the server")
