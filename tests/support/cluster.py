"""The topology of docker-compose.yml as plain processes on loopback, with that file's own settings."""

import contextlib
import json
import os
import pwd
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from airflow_plugin.core.base.host import free_port
from airflow_plugin.core.base.processes import GuardedProcess
from tests.support.airflow_site import Site
from tests.support.documents import ROOT
from tests.support.running import COMMAND, wait_for


def program(name):
    places = [
        os.environ["PATH"],
        str(Path(sys.prefix, "cluster", "bin")),
        *map(str, Path("/usr/lib/postgresql").glob("*/bin")),
    ]
    path = shutil.which(name, path=os.pathsep.join(places))
    assert path, f"{name} is not installed; see docs/developing.md"
    return path


def compose_config(folder):
    subprocess.run([sys.executable, ROOT / "docker" / "write_secrets.py", folder / "env"], check=True)
    command = [program("docker-compose"), "--env-file", folder / "env", "config", "--format", "json"]
    return json.loads(subprocess.check_output(command, cwd=ROOT))["services"]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Cluster(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.services, self.site = folder, compose_config(folder), Site(folder)
        self.secrets = dict(line.split("=", 1) for line in (folder / "env").read_text().splitlines())
        self.ports = {name: free_port() for name in ("postgres", "redis", "storage", "staging")}
        self._storage_ports = {
            f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        }
        self._storage_ports["s3.port"] = self.ports["storage"]
        airflow = self.site.airflow
        self._places = {
            "postgres:5432": f"127.0.0.1:{self.ports['postgres']}",
            "redis:6379": f"127.0.0.1:{self.ports['redis']}",
            "storage:8333": f"127.0.0.1:{self.ports['storage']}",
            '"staging", "port": 8500': f'"127.0.0.1", "port": {self.ports["staging"]}',
            "http://api-server:8080": airflow.url,
            "/opt/airflow": str(airflow.home),
            "/opt/shared": str(airflow.home),
            "/opt/quantgate": str(ROOT),
            "/models": str(folder / "models"),
            "/data": str(folder / "objects"),
            "0.0.0.0": "127.0.0.1",
        }
        airflow.environment |= self.environment("scheduler")

    def _native(self, text):
        inside = "|".join(map(re.escape, self._places))
        return text if text.startswith("s3://") else re.sub(inside, lambda match: self._places[match[0]], text)

    def environment(self, service):
        return {name: self._native(value) for name, value in self.services[service].get("environment", {}).items()}

    def command(self, service):
        return list(map(self._native, self.services[service]["command"]))

    def _start(self, name, command, port, **options):
        with (self.folder / f"{name}.log").open("ab") as log:
            process = self.enter_context(GuardedProcess(list(map(str, command)), stdout=log, stderr=log, **options))
        wait_for(lambda: listens(port) or process.process.poll() is not None, 120, 0.2)
        assert listens(port), (self.folder / f"{name}.log").read_text()
        return process

    def start_storage(self):
        (self.folder / "objects").mkdir(exist_ok=True)
        ports = [f"-{name}={port}" for name, port in self._storage_ports.items()]
        command = [program("weed"), *self.command("storage"), *ports]
        self.storage = self._start(
            "storage", command, self.ports["storage"], env=os.environ | self.environment("storage"), cwd=self.folder
        )

    def _start_postgres(self):
        home = Path(self.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        (home / "password").write_text(self.secrets["POSTGRES_PASSWORD"])
        options = {"cwd": home}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            options["user"] = pwd.getpwnam("postgres").pw_uid
            os.chown(home, options["user"], -1)
        create = [
            program("initdb"),
            "data",
            "--username=airflow",
            "--pwfile=password",
            "--auth=scram-sha-256",
            "--encoding=UTF8",
        ]
        subprocess.run(create, check=True, capture_output=True, **options)
        single = [program("postgres"), "--single", "-D", "data", "postgres"]
        subprocess.run(single, input=b"CREATE DATABASE airflow", check=True, capture_output=True, **options)
        command = [program("postgres"), "-D", "data", "-h", "127.0.0.1", "-p", self.ports["postgres"], "-k", home, "-F"]
        server = self._start("postgres", command, self.ports["postgres"], **options).process
        self.callback(lambda: (server.send_signal(3), server.wait(30)))  # SIGQUIT also ends its children.

    def start_worker(self, name):
        command = [*self.command("worker")[1:-1], str(self.folder / f"{name}.pid"), "--celery-hostname", name]
        (self.folder / f"{name}.pid").unlink(missing_ok=True)
        self.site.airflow.start_component(name, *command, QUANTGATE_HOME=str(self.folder / name))

    def run_as_init(self, *command):
        environment = self.site.airflow.environment | self.environment("init")
        return subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, cwd=self.folder)

    def start(self):
        self._start_postgres()
        redis = [
            program("redis-server"),
            *self.command("redis")[1:],
            "--bind",
            "127.0.0.1",
            "--port",
            self.ports["redis"],
        ]
        self._start("redis", [*redis, "--save", ""], self.ports["redis"], cwd=self.folder)
        self.start_storage()
        done = self.run_as_init(*self.command("init"))
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        # The embedded server stands in for the tensorflow/serving image.
        staging = ["serve", "--repository", self.folder / "models" / "staged", "--port", self.ports["staging"]]
        self._start("staging", [*COMMAND, *staging], self.ports["staging"])
        airflow = self.enter_context(self.site.airflow)
        assert [self.command(name)[1:] for name in airflow.COMPONENTS] == list(airflow.COMPONENTS.values())
        for name in ("worker-a", "worker-b"):
            self.start_worker(name)
