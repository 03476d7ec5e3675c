"""The one path by which operators and commands run a stage."""

import platform
import sys
import time
import uuid
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from airflow_plugin import __version__
from airflow_plugin.core.artifacts.artifact import Artifact
from airflow_plugin.core.artifacts.digests import digest_json
from airflow_plugin.core.artifacts.inputs import InputFetcher, LocalInput
from airflow_plugin.core.artifacts.roots import confine
from airflow_plugin.core.artifacts.store import Store, describe_files
from airflow_plugin.core.documents.base import Json
from airflow_plugin.core.documents.manifest import Manifest
from airflow_plugin.core.environment.host import describe_host, library_versions
from airflow_plugin.core.environment.tools import tool_versions
from airflow_plugin.core.execution.job import Credentials, Job
from airflow_plugin.core.execution.reporter import Reporter
from airflow_plugin.core.execution.stage_process import Child
from airflow_plugin.core.specs.base import Spec
from airflow_plugin.core.wording.errors import InputError, QuantgateError, from_os_error


@dataclass(frozen=True)
class Result:
    artifact: Artifact | None
    reused: bool
    summary: Json

    @property
    def uri(self) -> str | None:
        return self.artifact.uri if self.artifact else None

    def to_json(self) -> Json:
        return {"uri": self.uri, "reused": self.reused, "summary": self.summary}


@dataclass
class Runner:
    store: Store
    reporter: Reporter = field(default_factory=Reporter)
    reuse: bool | None = None
    """None reuses what is safe to, True also what called user code, and False nothing."""
    untrusted: Collection[str] = ()
    """Arguments whose values came from a run's parameters."""
    credentials: Credentials = field(default_factory=Credentials)
    _child: Child | None = None

    def run(self, spec: Spec, *, output: Path | None = None, context: Json | None = None) -> Result:
        """Run or reuse the stage. With `output`, also write the result there."""
        if output:
            spec.check_output(output)
        try:
            with Child(spec.STAGE, self.reporter) as child, InputFetcher(self.store) as fetcher:
                self._child = child
                inputs = {name: fetcher.fetch(name, text, spec.shard_of(name)) for name, text in spec.inputs().items()}
                for item in inputs.values():
                    ours = item.origin.artifact is not None
                    item.trusted = ours or item.argument.partition(".")[0] not in self.untrusted
                result = self._produce(spec, inputs, fetcher, child, context or {})
                if output and result.uri:
                    source = fetcher.fetch("result", result.uri).model_dump(mode="json")
                    child.call({"spec": spec.to_json(), "deliver": source, "to": str(output.absolute())})
                return result
        except OSError as error:
            raise from_os_error(error) from error
        finally:
            self._child = None
            self.reporter.close()

    def kill(self) -> None:
        """End the running stage, from a signal handler or another thread."""
        if child := self._child:
            child.kill()

    def check_trust(self, spec: Spec) -> None:
        if names := sorted(spec.code_arguments() & set(self.untrusted)):
            raise InputError(f"{names[0]} is for the DAG's author to set; it cannot come from a run's parameters")
        for name, text in spec.inputs().items():
            if name.partition(".")[0] in self.untrusted:
                confine(name, text, [*self.store.settings.roots, f"{self.store.root}/artifacts"])

    def _produce(
        self, spec: Spec, inputs: dict[str, LocalInput], fetcher: InputFetcher, child: Child, context: Json
    ) -> Result:
        libraries = library_versions(spec.LIBRARIES) | tool_versions(self.store.settings.tools, spec.TOOLS)
        digests = {name: item.origin.digest for name, item in inputs.items()}
        key = digest_json([spec.COMMAND, spec.REVISION, spec.identity(), digests, libraries, platform.machine()])[:32]
        reuse = spec.is_derived() and (not spec.calls_user_code() if self.reuse is None else self.reuse)
        # Runs that race for one key queue up here, and all but the first find the result.
        with self.store.workspace(key if reuse else uuid.uuid4().hex) as work:
            if reuse and spec.KIND and (found := self.store.find(spec.KIND, key)):
                return Result(found, True, found.manifest.summary)
            job = Job(
                inputs=inputs,
                output=work / "output",
                scratch=work / "scratch",
                checkpoints=work.parent / "checkpoints",
                tools=self.store.settings.tools,
                server_binary=self.store.settings.server_binary,
                credentials=self.credentials,
                context=context,
            )
            job.output.mkdir()
            job.scratch.mkdir()
            started = time.monotonic()
            request = {"spec": spec.to_json(), "job": job.model_dump(mode="json")}
            try:
                summary = child.call(request | {"import_path": sys.path if spec.calls_user_code() else []})
            finally:
                self._check_inputs(fetcher, job)
            if spec.KIND is None:
                return Result(None, False, summary)
            manifest = Manifest(
                kind=spec.KIND,
                command=spec.COMMAND,
                revision=spec.REVISION,
                key=key,
                spec=spec.to_json(),
                inputs={name: item.origin for name, item in inputs.items()},
                members=spec.members(),
                files=describe_files(job.output),
                summary=summary,
                libraries={"quantgate": __version__, "python": platform.python_version(), **libraries},
                host=describe_host(),
                created=datetime.now(UTC).isoformat(timespec="seconds"),
                duration_seconds=round(time.monotonic() - started, 3),
            )
            return Result(self.store.commit(job.output, manifest), False, summary)

    @staticmethod
    def _check_inputs(fetcher: InputFetcher, job: Job) -> None:
        """A changed input spoils the result and the checkpoints, and explains any failure."""
        try:
            fetcher.check_unchanged()
        except QuantgateError:
            for checkpoint in job.checkpoints.glob("*"):
                checkpoint.unlink()
            raise
