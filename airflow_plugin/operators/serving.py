"""Operators that serve a model and load it."""

from typing import TYPE_CHECKING, Any

from airflow_plugin.core.stages.load_test.spec import LoadTestSpec
from airflow_plugin.core.stages.serve.spec import ServeSpec
from airflow_plugin.core.stages.stop.spec import StopSpec
from airflow_plugin.operators.base import Arg, StageOperator

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_plugin.core.base.settings import Settings
    from airflow_plugin.core.execution.invocation import Result


class StartServerOperator(StageOperator):
    """Start a server for a model, wait until it answers, and return its endpoint."""

    SPEC = ServeSpec
    template_fields = tuple(SPEC.model_fields)

    def __init__(
        self,
        *,
        model: Arg[str] = None,
        repository: Arg[str] = None,
        loaded_versions: Arg[int] = None,
        name: Arg[str] = None,
        port: Arg[int] = None,
        bind: Arg[str] = None,
        lease_seconds: Arg[float] = None,
        conn_id: Arg[str] = None,
        signature: Arg[str] = None,
        server: Arg[str] = None,
        server_binary: Arg[str] = None,
        server_workers: Arg[int] = None,
        kernels: Arg[str] = None,
        provider: Arg[str] = None,
        protocol: Arg[str] = None,
        max_batch_size: Arg[int] = None,
        batch_timeout_ms: Arg[float] = None,
        max_queue: Arg[int] = None,
        startup_timeout_seconds: Arg[float] = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._keep(locals())

    def _defaults(self, settings: "Settings") -> dict[str, Any]:
        return {} if self._as_written["repository"] else {"conn_id": settings.serving_conn_id}

    def _finish(self, result: "Result", context: "Context") -> Any:
        return {name: value for name, value in result.summary.items() if name != "notes"}


class StopServerOperator(StageOperator):
    """Stop a server, or take a staged version off a standing one."""

    SPEC = StopSpec
    template_fields = tuple(SPEC.model_fields)

    def __init__(self, *, endpoint: Arg[dict[str, Any]] = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._keep(locals())


class LoadTestOperator(StageOperator):
    """Load a server over gRPC, and measure latency and throughput."""

    SPEC = LoadTestSpec
    template_fields = tuple(SPEC.model_fields)

    def __init__(
        self,
        *,
        endpoint: Arg[dict[str, Any]] = None,
        target: Arg[str] = None,
        conn_id: Arg[str] = None,
        model: Arg[str] = None,
        name: Arg[str] = None,
        version: Arg[int] = None,
        baseline_model: Arg[str] = None,
        dataset: Arg[str] = None,
        input_map: Arg[dict[str, str]] = None,
        recording: Arg[str] = None,
        answer_tolerance: Arg[float] = None,
        concurrency: Arg[int] = None,
        asynchronous: Arg[bool] = None,
        rate: Arg[float] = None,
        arrivals: Arg[str] = None,
        requests: Arg[int] = None,
        duration_seconds: Arg[float] = None,
        warmup_requests: Arg[int] = None,
        timeout_seconds: Arg[float] = None,
        batch_size: Arg[int] = None,
        processes: Arg[int] = None,
        transfer_uint8: Arg[bool] = None,
        sweep_concurrency: Arg[list[int]] = None,
        sweep_rate: Arg[list[float]] = None,
        search_p99_ms: Arg[float] = None,
        seed: Arg[int] = None,
        fail_if_invalid: Arg[bool] = None,
        signature: Arg[str] = None,
        server: Arg[str] = None,
        server_binary: Arg[str] = None,
        server_workers: Arg[int] = None,
        kernels: Arg[str] = None,
        provider: Arg[str] = None,
        protocol: Arg[str] = None,
        max_batch_size: Arg[int] = None,
        batch_timeout_ms: Arg[float] = None,
        max_queue: Arg[int] = None,
        startup_timeout_seconds: Arg[float] = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._keep(locals())
