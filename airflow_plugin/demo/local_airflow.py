"""An Airflow in a home of its own, on SQLite and on loopback only."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import ClassVar, Self

import psutil

from airflow_plugin.core.base.errors import QuantgateError
from airflow_plugin.core.base.host import free_port, usable_cores
from airflow_plugin.core.base.libraries import library_versions
from airflow_plugin.core.base.processes import GuardedProcess, describe_exit, last_lines, module_command
from airflow_plugin.core.base.tools import require_modules
from airflow_plugin.core.stages.load_test.spec import LOAD_TEST_POOL

_CREATE_POOL = ["pools", "set", LOAD_TEST_POOL, "1", "Keeps Quantgate's load tests from measuring each other."]


def create_pool() -> str:
    """Create the pool in the Airflow that this environment is configured for, unless it is there."""
    require_modules("airflow")
    for command in (["pools", "get", LOAD_TEST_POOL], _CREATE_POOL):
        outcome = subprocess.run(
            module_command("airflow", *command), capture_output=True, text=True, stdin=subprocess.DEVNULL
        )
        if outcome.returncode == 0:
            return LOAD_TEST_POOL
    last_line = (outcome.stderr.strip() or outcome.stdout.strip()).splitlines()[-1:]
    raise QuantgateError(
        f"cannot create the pool {LOAD_TEST_POOL} ({''.join(last_line)[:200]}); "
        "run `airflow db migrate`, then this again"
    )


class LocalAirflow(contextlib.ExitStack):
    """Entering it starts the components. `airflow standalone` would open log servers on every interface."""

    COMPONENTS: ClassVar = {
        "api-server": ["api-server"],
        "dag-processor": ["dag-processor"],
        "scheduler": ["scheduler", "--skip-serve-logs"],
    }

    def __init__(self, home: Path, settings: Mapping[str, str], port: int = 0) -> None:
        super().__init__()
        require_modules("airflow")
        self.home, self.dags = home, home / "dags"
        port = free_port(port)
        self.url = f"http://127.0.0.1:{port}"
        self._running: dict[str, GuardedProcess] = {}
        configuration = {
            "CORE__DAGS_FOLDER": self.dags,
            "CORE__LOAD_EXAMPLES": False,
            "CORE__EXECUTOR": "LocalExecutor",
            "CORE__PARALLELISM": min(8, max(2, usable_cores().number)),
            "CORE__EXECUTION_API_SERVER_URL": f"{self.url}/execution/",
            "CORE__SIMPLE_AUTH_MANAGER_USERS": "admin:admin",
            "CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": home / "passwords.json",
            "CORE__TEST_CONNECTION": "Enabled",
            "API__HOST": "127.0.0.1",
            "API__PORT": port,
            "API__BASE_URL": self.url,
            "API_AUTH__JWT_SECRET": secrets.token_urlsafe(64),
            "DAG_PROCESSOR__REFRESH_INTERVAL": 10,
            "DAG_PROCESSOR__PARSING_PROCESSES": 1,
            "EXECUTION_API__TIMEOUT": 60,
            "WORKERS__EXECUTION_API_TIMEOUT": 60,
        }
        # The user's own Airflow settings must not reach this one, or it would migrate their database.
        self.environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("AIRFLOW") or name.startswith("AIRFLOW_CONN_")
        }
        self.environment |= {f"AIRFLOW__{name}": str(value) for name, value in configuration.items()}
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
        bypass = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"]))
        self.environment |= {"AIRFLOW_HOME": str(home), "PATH": path, "no_proxy": bypass, **settings}
        home.mkdir(parents=True, exist_ok=True, mode=0o700)

    def run_to_file(self, arguments: Sequence[str], log: Path) -> int:
        with self._start(module_command("airflow", *arguments), log) as command:
            return command.process.wait()

    def run(self, *arguments: str) -> str:
        log = self.home / f"command-{secrets.token_hex(4)}.log"
        try:
            if status := self.run_to_file(arguments, log):
                raise QuantgateError(f"`airflow {' '.join(arguments[:2])}` {describe_exit(status)}:\n{last_lines(log)}")
            return log.read_text(errors="replace")
        finally:
            log.unlink(missing_ok=True)

    def _start(self, command: Sequence[str], log: Path, **environment: str) -> GuardedProcess:
        with log.open("wb") as output:
            return GuardedProcess(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=self.environment | environment,
                cwd=self.home,
            )

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        """Create the database and the pool, while the caller does other work."""

        def prepare() -> None:
            receipt, version = self.home / "prepared.txt", str(library_versions(["apache-airflow"]))
            if not receipt.is_file() or receipt.read_text() != version:
                self.run("db", "migrate")
                self.run(*_CREATE_POOL)
                receipt.write_text(version)

        with ThreadPoolExecutor(1) as pool:
            work = pool.submit(prepare)
            yield
            work.result()

    def password(self, user: str = "admin") -> str:
        return str(json.loads((self.home / "passwords.json").read_text())[user])

    def start_component(self, name: str, *arguments: str, **environment: str) -> GuardedProcess:
        component = self._start(module_command("airflow", *arguments), self.home / f"{name}.log", **environment)
        self._running[name] = component
        self.callback(self.stop_component, name)
        return component

    def stop_component(self, name: str) -> None:
        """Stop a component and all its descendants, since tasks and parsers start process groups of their own."""
        if component := self._running.pop(name, None):
            family = []
            with contextlib.suppress(psutil.Error):
                family = psutil.Process(component.process.pid).children(recursive=True)
            component.close()
            for process in family:
                with contextlib.suppress(psutil.Error):
                    if "airflow_plugin.core.serving.supervisor" in process.cmdline():
                        process.terminate()  # On SIGTERM, a supervisor removes its server's folder.
                    else:
                        process.kill()

    def check_running(self) -> None:
        for name, component in self._running.items():
            if (status := component.process.poll()) is not None:
                raise QuantgateError(
                    f"Airflow's {name} {describe_exit(status)}:\n{last_lines(self.home / f'{name}.log')}"
                )

    def __enter__(self) -> Self:
        try:
            for name, arguments in self.COMPONENTS.items():
                if name == "scheduler":  # Its first task needs the API server.
                    self._wait_until_healthy("metadatabase")
                self.start_component(name, *arguments)
            self._wait_until_healthy("scheduler")
        except BaseException:
            self.close()
            raise
        return self

    def _wait_until_healthy(self, part: str) -> None:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        deadline = time.monotonic() + 240
        while time.monotonic() < deadline:
            self.check_running()
            with contextlib.suppress(OSError), opener.open(f"{self.url}/api/v2/monitor/health", timeout=10) as reply:
                if json.load(reply)[part]["status"] == "healthy":
                    return
            time.sleep(0.5)
        raise QuantgateError(f"Airflow's {part} did not come up; see the logs in {self.home}")
