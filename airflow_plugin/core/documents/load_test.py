"""load_test.json: what a server did under load. docs/reference/serving.md says how to read it."""

from airflow_plugin.core.base.values import Value
from airflow_plugin.core.documents.base import Document, Summary

_MAX_OTHER_CPU_SHARE = 0.25


class Distribution(Value):
    """Times in milliseconds. All are None where nothing was timed."""

    mean: float | None
    min: float | None
    p50: float | None
    p90: float | None
    p95: float | None
    p99: float | None
    max: float | None


class LoadFigures(Value):
    """The outcome of one measurement, at one concurrency or one rate."""

    concurrency: int | None
    rate: float | None
    valid: bool
    invalid_reasons: list[str]
    sent: int
    completed: int
    failed: int
    errors: dict[str, int]
    """The failed requests, counted by gRPC status code."""
    first_error: str | None
    answers_checked: int
    wrong_answers: int
    duration_seconds: float
    requests_per_second: float
    samples_per_second: float
    latency_ms: Distribution
    send_lag_ms: Distribution | None
    """How late the requests of an open loop left."""

    def invalidate(self, reason: str) -> None:
        self.valid = False
        self.invalid_reasons.append(reason)


class BaselineRatios(Value):
    """The model's figures over its baseline's. Each ratio is the median over pairs of neighbouring windows."""

    latency_ratio: float | None
    throughput_ratio: float | None
    windows: int


class BaselineLoad(BaselineRatios):
    figures: LoadFigures
    """The baseline's own."""


class Resources(Value):
    """What the test used. The server's share is known only for a server that Quantgate started."""

    client_cpu_cores: float
    client_cpu_ms_per_request: float
    client_memory_mb: float
    server_cpu_cores: float | None
    server_memory_mb: float | None
    other_cpu_share: float | None = None
    """The share of the machine's processors that was busy with anything but the clients and the server."""

    @property
    def was_disturbed(self) -> bool:
        return (self.other_cpu_share or 0) > _MAX_OTHER_CPU_SHARE


class SeriesPoint(Value):
    """The requests that ended within one short interval of the test."""

    start_seconds: float
    completed: int
    failed: int
    mean_ms: float | None
    max_ms: float | None


class SearchStep(Value):
    rate: float
    p99_ms: float | None
    within: bool


class RateSearch(Value):
    """The search for the highest rate whose 99th percentile stays within `p99_ms`."""

    p99_ms: float
    highest_rate: float | None
    limited_by: str | None
    steps: list[SearchStep]


class LoadSetup(Value):
    """What was tested, and how."""

    server: str
    name: str
    version: int
    """0 where the server does not number its versions."""
    protocol: str | None = None
    """None for TensorFlow Serving's."""
    model_digest: str | None
    """Known if Quantgate started or staged the model, or if its answers match a recording's."""
    simulated_int8: bool
    synthetic: bool
    batch_size: int
    processes: int
    request_bytes: int


class LoadTest(LoadSetup, Document):
    FORMAT = "quantgate.load_test"
    FILE_NAME = "load_test.json"

    figures: LoadFigures
    resources: Resources
    percentiles: list[tuple[float, float | None]]
    """Pairs of a percentile and its latency in milliseconds."""
    series: list[SeriesPoint]
    sweep: list[LoadFigures] = []
    search: RateSearch | None = None
    baseline: BaselineLoad | None = None


class BriefLoadFigures(Value):
    concurrency: int | None
    rate: float | None
    valid: bool
    failed: int
    samples_per_second: float
    latency_ms: Distribution


class BaselineLoadSummary(BriefLoadFigures, BaselineRatios):
    """The ratios, and the baseline's own figures in brief."""


class LoadTestSummary(LoadSetup, LoadFigures, Summary):
    resources: Resources
    sweep: list[BriefLoadFigures]
    search: RateSearch | None
    baseline: BaselineLoadSummary | None

    @staticmethod
    def of(test: LoadTest) -> "LoadTestSummary":
        """Put the main figures at the top level. Validation drops the fields that a summary does not have."""
        fields = test.model_dump() | test.figures.model_dump()
        if test.baseline:
            fields["baseline"] = test.baseline.model_dump() | test.baseline.figures.model_dump()
        return LoadTestSummary.model_validate(fields)
