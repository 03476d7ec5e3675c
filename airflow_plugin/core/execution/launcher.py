"""Launchers: where a stage runs.

A result depends on the libraries that made it, so the runner asks the launcher for their versions, and never looks
at its own.
"""

import abc
import contextlib
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from airflow_plugin.core.documents.base import Json
from airflow_plugin.core.documents.manifest import Host
from airflow_plugin.core.environment.host import describe_host, library_versions
from airflow_plugin.core.execution.job import StageRequest
from airflow_plugin.core.execution.reporter import Reporter
from airflow_plugin.core.execution.stage_process import StageProcess


@dataclass(frozen=True)
class Environment:
    """The Python installation and the machine that will run a stage."""

    python: str
    architecture: str
    host: Host
    libraries: dict[str, str]
    missing_libraries: list[str]
    """Those that were asked about and are not installed. A stage may list some that this model does not need."""


class RunningStage(Protocol):
    def send(self, request: StageRequest) -> Json:
        """Have the stage run a job or deliver a result, and return its answer. A failure raises QuantgateError."""


class Launcher(abc.ABC):
    @abc.abstractmethod
    def describe(self, libraries: Sequence[str]) -> Environment:
        """Describe the environment in which `start` runs stages, with the versions of the named libraries."""

    @abc.abstractmethod
    def start(self, stage: str, reporter: Reporter) -> contextlib.AbstractContextManager[RunningStage]:
        """Start the named module of `core.stages`. Leaving the context ends it, and all that it started."""

    @abc.abstractmethod
    def kill(self) -> None:
        """End the running stage, if there is one. It is called from a signal handler or another thread."""


class LocalLauncher(Launcher):
    """Runs each stage in a child process of this very interpreter."""

    def __init__(self) -> None:
        self._process: StageProcess | None = None

    def describe(self, libraries: Sequence[str]) -> Environment:
        versions = library_versions(libraries)
        return Environment(
            python=platform.python_version(),
            architecture=platform.machine(),
            host=describe_host(),
            libraries=versions,
            missing_libraries=[name for name in libraries if name not in versions],
        )

    def start(self, stage: str, reporter: Reporter) -> contextlib.AbstractContextManager[RunningStage]:
        self._process = StageProcess(stage, reporter)
        return self._process

    def kill(self) -> None:
        if self._process:
            self._process.kill()
