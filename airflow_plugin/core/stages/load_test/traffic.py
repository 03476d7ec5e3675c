"""What to send during one window of a load test."""

from airflow_plugin.core.base.values import Value
from airflow_plugin.core.stages.load_test.spec import LoadTestSpec
from airflow_plugin.core.store.shards import even_share


class Traffic(Value):
    """A closed loop keeps `concurrency` requests in flight. An open loop sends at `rate`, however slow the answers are.

    It ends after `requests`, or after `duration_seconds`.
    """

    concurrency: int | None = None
    asynchronous: bool = False
    """Whether a closed loop's requests share one connection."""
    rate: float | None = None
    poisson: bool = False
    requests: int | None = None
    duration_seconds: float | None = None
    timeout_seconds: float
    seed: int = 0
    interval_seconds: float = 0.25
    """The resolution of the time series."""

    @property
    def synchronous_clients(self) -> int:
        """The number of clients that have a connection each. It is 0 where all requests share one."""
        return 0 if self.rate or self.asynchronous else self.concurrency or 1

    @staticmethod
    def of(spec: LoadTestSpec) -> "Traffic":
        duration_seconds = None if spec.requests else spec.duration_seconds or 10.0
        return Traffic(
            concurrency=None if spec.rate else spec.concurrency or 1,
            asynchronous=spec.asynchronous,
            rate=spec.rate,
            poisson=spec.arrivals == "poisson",
            requests=spec.requests,
            duration_seconds=duration_seconds,
            timeout_seconds=spec.timeout_seconds,
            seed=spec.seed,
            interval_seconds=max(0.1, duration_seconds / 100) if duration_seconds else 0.05,
        )

    def share(self, index: int, count: int) -> "Traffic":
        """Return the traffic of process `index` among `count`, with the load divided so that all end together."""
        share = self.model_copy()
        if self.rate:
            share.rate = self.rate / count
            if self.requests:
                share.requests = len(range(index, self.requests, count))
        else:
            all_clients = self.concurrency or 1
            clients = even_share(all_clients, index, count)
            share.concurrency = len(clients)
            if self.requests:
                share.requests = (
                    self.requests * clients.stop // all_clients - self.requests * clients.start // all_clients
                )
        return share
