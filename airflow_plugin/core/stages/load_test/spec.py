"""The arguments of `load-test`."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from airflow_plugin.core.base.values import Json
from airflow_plugin.core.documents.endpoint import Endpoint
from airflow_plugin.core.documents.load_test import LoadFigures
from airflow_plugin.core.options.models import InputMap
from airflow_plugin.core.options.spec import OptionalInput, Role
from airflow_plugin.core.stages.serve.spec import ServerOptions

LOAD_TEST_POOL = "quantgate_load_test"
"""A pool of one slot, which `quantgate init` creates, so that parallel runs do not measure each other."""


class LoadTestSpec(ServerOptions):
    """Load a server over gRPC, and measure latency and throughput."""

    COMMAND = "load-test"
    KIND = "load_test"

    endpoint: Annotated[Endpoint | None, Role.AUTHOR] = Field(None, description="What StartServerOperator returned.")
    target: Annotated[str | None, Role.AUTHOR] = Field(None, description="Or a running server's HOST:PORT.")
    conn_id: Annotated[str | None, Role.AUTHOR] = Field(None, description="Or a standing server's connection.")
    model: OptionalInput = Field(None, description="Or a model, served for the length of the test.")
    name: str | None = Field(None, description="The model's name on a target or a standing server.")
    version: int | None = Field(None, ge=0, description="Its version there. Default: the latest at the start.")
    baseline_model: OptionalInput = Field(None, description="A second model, measured in alternating windows.")
    dataset: OptionalInput = Field(None, description="Samples to send. Default: synthetic ones.")
    input_map: InputMap = None
    recording: OptionalInput = Field(None, description="The dataset's recording, which every answer must match.")
    answer_tolerance: float | None = Field(
        None, ge=0, description="Largest difference from the recording. Default: rounding error in float only."
    )
    concurrency: int | None = Field(
        None, ge=1, le=4096, description="Closed loop: requests in flight. Default: 1, unless a rate is given."
    )
    asynchronous: bool = Field(False, description="Keep them in flight on one connection, not on one each.")
    rate: float | None = Field(None, gt=0, le=1e6, description="Open loop: requests a second.")
    arrivals: Literal["constant", "poisson"] = Field("constant", description="Spacing of an open loop's requests.")
    requests: PositiveInt | None = Field(None, description="Requests to measure.")
    duration_seconds: PositiveFloat | None = Field(None, description="Or seconds to measure. Default: 10.")
    warmup_requests: int = Field(10, ge=0, description="Requests of each client that are sent first, unmeasured.")
    timeout_seconds: PositiveFloat = Field(30.0, description="Deadline of each request.")
    batch_size: PositiveInt = Field(1, description="Samples in each request.")
    processes: int = Field(1, ge=1, le=256, description="Client processes, which share the load.")
    transfer_uint8: bool = Field(False, description="Send whole-numbered pixels as uint8, to a model that takes it.")
    sweep_concurrency: list[Annotated[int, Field(ge=1, le=4096)]] | None = Field(
        None, description="Also measure at each of these concurrencies."
    )
    sweep_rate: list[PositiveFloat] | None = Field(None, description="Also measure at each of these rates.")
    search_p99_ms: PositiveFloat | None = Field(None, description="Also find the highest rate within this p99.")
    seed: int = Field(0, ge=0, lt=2**63, description="Seed of synthetic data and of Poisson arrivals.")
    fail_if_invalid: bool = Field(True, description="Turn it off where a gate judges the result.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if sum(item is not None for item in (self.endpoint, self.target, self.conn_id, self.model)) != 1:
            raise ValueError("give exactly one of model, target, endpoint and conn_id")
        if (self.target or self.conn_id) and not self.name:
            raise ValueError("name is required with target or conn_id")
        if self.signature and not (self.model or self.baseline_model):
            raise ValueError("signature is for a model that is served for the test; give it where the server starts")
        if self.endpoint and self.protocol not in (None, self.endpoint.protocol):
            raise ValueError(f"protocol is {self.protocol}, but the endpoint's is {self.endpoint.protocol}")
        if self.concurrency and self.rate:
            raise ValueError("give either concurrency or rate")
        if self.requests and self.duration_seconds:
            raise ValueError("give either requests or duration_seconds")
        if self.recording and not self.dataset:
            raise ValueError("recording needs the dataset that it was made from")
        if self.processes > 1 and not self.rate and (self.concurrency or 1) < self.processes:
            raise ValueError(f"{self.processes} processes need a concurrency of at least {self.processes}")
        return self

    def failure_message(self, summary: Json) -> str | None:
        figures = LoadFigures.model_validate(summary)
        if figures.valid or not self.fail_if_invalid:
            return None
        return f"the load test is invalid: {'; '.join(figures.invalid_reasons)}"
