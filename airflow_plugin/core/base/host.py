"""The machine that this runs on, and using its cores."""

import contextlib
import math
import os
import platform
import socket
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.values import Json, Value

_KERNEL_INSTRUCTIONS = (
    "avx", "avx2", "avx512f", "avx512_vnni", "avx_vnni", "avx_vnni_int8", "amx_int8", "asimddp", "i8mm", "sve", "sme",
)  # fmt: skip
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Host(Value):
    name: str
    system: str
    processor: str
    cores: int

    def hardware(self) -> Json:
        """Return all but the name, which cannot change a result, and is new at every start of a container."""
        return self.model_dump(exclude={"name"})


class Cores(NamedTuple):
    number: int
    limited_by: str


def describe_host() -> Host:
    system = f"{platform.system()} {platform.machine()}"
    processor = _processor_fact("model name") or platform.machine()
    return Host(name=socket.gethostname(), system=system, processor=processor, cores=usable_cores().number)


def integer_instructions() -> str:
    """Name the processor's instructions by which ONNX Runtime chooses its kernels, whose results differ."""
    present = set(_processor_fact("flags", "Features").split())
    return " ".join(name for name in _KERNEL_INSTRUCTIONS if name in present) or "none known"


def _processor_fact(*headings: str) -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith(headings):
                return line.split(":", 1)[1].strip()
    return ""


def free_port(requested_port: int = 0) -> int:
    """Return the wanted port, or for 0 any port, after checking that nothing listens on it."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", requested_port))
        except (OSError, OverflowError) as error:
            raise InputError(f"cannot listen on port {requested_port}: {error}; choose another") from None
        return int(probe.getsockname()[1])


def usable_cores() -> Cores:
    """Count the physical cores that this process may use. A container often gets fewer than the machine has."""
    limits = [Cores(psutil.cpu_count(logical=False) or psutil.cpu_count() or 1, "physical cores")]
    if hasattr(os, "sched_getaffinity"):
        limits.append(Cores(len(os.sched_getaffinity(0)), "CPU affinity"))
    if quota := cgroup_quota():
        limits.append(Cores(max(1, math.ceil(quota - 0.01)), "cgroup quota"))
    return min(limits, key=lambda limit: limit.number)


def cgroup_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float | None:
    """Return the tightest CPU quota, in cores, on this process's control group or any above it."""
    try:
        entries = [line.split(":", 2) for line in membership.read_text().splitlines()]
    except OSError:
        return None
    quotas = []
    for _, controllers, name in entries:
        if controllers and "cpu" not in controllers.split(","):
            continue
        own_group = Path(name.lstrip("/"))
        for group in (own_group, *own_group.parents):
            with contextlib.suppress(OSError, ValueError):  # There is no such file, or it says "max": no limit here.
                # Only version 1 of control groups names its controllers.
                quotas.append(_version_1_quota(root / "cpu" / group) if controllers else _version_2_quota(root / group))
    return min((quota for quota in quotas if quota > 0), default=None)


def _version_1_quota(group: Path) -> float:
    return int((group / "cpu.cfs_quota_us").read_text()) / int((group / "cpu.cfs_period_us").read_text())


def _version_2_quota(group: Path) -> float:
    quota, period = (group / "cpu.max").read_text().split()
    return int(quota) / int(period)


def map_in_order(
    function: Callable[[_Item], _Result],
    items: Iterable[_Item],
    workers: int,
    new_pool: Callable[[int], Executor] = ThreadPoolExecutor,
) -> Iterator[_Result]:
    """Apply the function on several threads, and yield the results in the order of the items.

    Unlike `Executor.map`, it takes only a few items ahead, so a dataset larger than memory can stream through.
    """
    pool = new_pool(workers)
    pending: deque[Future[_Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * workers + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
