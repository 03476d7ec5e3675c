"""What this machine is, and how much of it a process may use."""

import contextlib
import importlib.metadata
import math
import os
import platform
import socket
from collections.abc import Iterable
from pathlib import Path

import psutil

from airflow_plugin.core.documents.base import Value
from airflow_plugin.core.wording.errors import QuantgateError


class Host(Value):
    name: str
    system: str
    processor: str
    cores: int


def describe_host() -> Host:
    processor = platform.machine()
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        processor = next((line.split(":", 1)[1].strip() for line in lines if "model name" in line), processor)
    system = f"{platform.system()} {platform.machine()}"
    return Host(name=socket.gethostname(), system=system, processor=processor, cores=usable_cores()[0])


def library_versions(names: Iterable[str]) -> dict[str, str]:
    """Versions of those distributions that are installed, without importing them."""
    versions = {}
    for name in names:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def free_port(wanted: int = 0) -> int:
    """The wanted port, or for 0 any port, if nothing listens on it."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", wanted))
        except (OSError, OverflowError) as error:
            raise QuantgateError(f"cannot listen on port {wanted}: {error}; choose another") from None
        return int(probe.getsockname()[1])


def usable_cores() -> tuple[int, str]:
    """The physical cores within the affinity mask and the cgroup quota, and which of them set the count."""
    limits = [(psutil.cpu_count(logical=False) or psutil.cpu_count() or 1, "physical cores")]
    if hasattr(os, "sched_getaffinity"):
        limits.append((len(os.sched_getaffinity(0)), "CPU affinity"))
    if quota := cgroup_quota():
        limits.append((max(1, math.ceil(quota - 0.01)), "cgroup quota"))
    return min(limits, key=lambda limit: limit[0])


def cgroup_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float | None:
    """The tightest CPU quota, in cores, on this process's cgroup or any above it (v1 or v2)."""
    try:
        entries = [line.split(":", 2) for line in membership.read_text().splitlines()]
    except OSError:
        return None
    quotas = []
    for _, controllers, name in entries:
        if controllers and "cpu" not in controllers.split(","):
            continue
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # No such file, or "max": no limit here.
                if controllers:
                    files = [root / "cpu" / group / f"cpu.cfs_{part}_us" for part in ("quota", "period")]
                    quota, period = (int(file.read_text()) for file in files)
                else:
                    quota, period = map(int, (root / group / "cpu.max").read_text().split())
                if quota > 0:
                    quotas.append(quota / period)
    return min(quotas, default=None)
