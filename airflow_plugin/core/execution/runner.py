"""The one path by which a stage runs: fetch its inputs, compute its key, reuse or run it, and commit the result."""

import datetime
import shutil
import time
import uuid
from pathlib import Path

from airflow_plugin import __version__
from airflow_plugin.core.backends.format import ModelFormat
from airflow_plugin.core.backends.table import FORMATS, may_hold
from airflow_plugin.core.base.errors import InputError, QuantgateError, from_os_error
from airflow_plugin.core.base.values import Json, digest_json
from airflow_plugin.core.documents.manifest import Manifest, StoredFile
from airflow_plugin.core.execution.invocation import Invocation, Result
from airflow_plugin.core.execution.launcher import StageProcess
from airflow_plugin.core.execution.reuse import EarlierResults, Identity, LastListing
from airflow_plugin.core.job import Delivery, Job, JobContext, StageRequest
from airflow_plugin.core.options.models import TargetSpec
from airflow_plugin.core.options.spec import Spec
from airflow_plugin.core.store.inputs import InputFetcher, is_registry_uri
from airflow_plugin.core.store.locations import is_url


def run_stage(
    spec: Spec, invocation: Invocation, context: JobContext | None = None, circumstances: Json | None = None
) -> Result:
    """Return the stage's result, from the store if an earlier run had the same key.

    A stage whose result does not follow from its inputs alone is reused only if `circumstances` names all the rest.
    """
    try:
        with (
            invocation.launcher.start(spec.stage(), invocation.reporter) as stage,
            invocation.reporter.at_work(spec.COMMAND),
            InputFetcher(invocation.store, invocation.untrusted, invocation.reporter.note) as fetcher,
        ):
            last_listing = _last_listing(spec, invocation) if circumstances is None else None
            if last_listing and (unchanged := last_listing.unchanged_result()):
                artifact, inputs = unchanged
                result = Result(artifact.manifest.summary, artifact, reused=True, inputs=inputs)
            else:
                run = _StageRun(spec, invocation, stage, fetcher, circumstances)
                listings = list(fetcher.listings)  # The run adds an earlier result's, which decides nothing.
                result = run.reuse_or_run(context or JobContext())
                if last_listing and result.artifact:
                    last_listing.keep(result.artifact, dict(result.inputs), listings)
            spec.check_result(result.summary)
            if invocation.output and spec.is_unfit_to_ship(result.summary):
                invocation.reporter.note(f"{invocation.output} is not written; the closest model is at {result.uri}")
            elif invocation.output and result.uri:
                delivery = Delivery(
                    result=fetcher.fetch("result", result.uri),
                    kind=str(spec.KIND),
                    path=invocation.output.absolute(),
                    dequantize=getattr(spec, "dequantize", False),
                    with_samples=invocation.store.settings.show_samples == "everywhere",
                )
                stage.send(StageRequest(delivery=delivery))
            return result
    except OSError as error:
        raise from_os_error(error) from error


def write_out(kind: str, location: str, path: Path, invocation: Invocation, only_facts: bool = False) -> None:
    """Write a stored result, or a model's file, to the path. A stage's process has the libraries for it."""
    with (
        invocation.launcher.start(None, invocation.reporter) as stage,
        InputFetcher(invocation.store, invocation.untrusted) as fetcher,
    ):
        delivery = Delivery(
            result=fetcher.fetch(kind, location), kind=kind, path=path.absolute(), only_facts=only_facts
        )
        delivery.with_samples = invocation.store.settings.show_samples == "everywhere"
        stage.send(StageRequest(delivery=delivery))


def _wants_reuse(spec: Spec, invocation: Invocation) -> bool:
    return not spec.calls_user_code() if invocation.reuse is None else invocation.reuse


def _last_listing(spec: Spec, invocation: Invocation) -> LastListing | None:
    """There is one only for a reusable stage with no target, whose store and inputs are all in object storage."""
    store, inputs = invocation.store, spec.inputs()
    is_all_remote = not store.root.local and all(is_url(text) and not is_registry_uri(text) for text in inputs.values())
    if not (is_all_remote and spec.is_reusable() and _wants_reuse(spec, invocation)) or getattr(spec, "target", None):
        return None
    identity = Identity.of(spec, FORMATS, invocation)  # The model's format is unknown.
    return LastListing(store, identity.key({**inputs, "quantgate": __version__}))


class _StageRun:
    def __init__(
        self, spec: Spec, invocation: Invocation, stage: StageProcess, fetcher: InputFetcher, circumstances: Json | None
    ) -> None:
        self._spec, self._invocation, self._stage, self._fetcher = spec, invocation, stage, fetcher
        self._store = invocation.store
        self._inputs = {name: fetcher.fetch(name, text, spec.shard_of(name)) for name, text in spec.inputs().items()}
        self._target_identity = self._identify_target()
        self._identity = Identity.of(spec, filter(self._meets, FORMATS), invocation, self._target_identity)
        self._environment = self._identity.environment
        self._origins = {name: item.origin for name, item in self._inputs.items()}
        digests = {name: origin.digest for name, origin in self._origins.items()}
        self._is_reusable = spec.is_reusable() or circumstances is not None
        if circumstances is not None:
            uris, host = [origin.uri for origin in self._origins.values()], self._environment.host.to_json()
            digests["circumstances"] = digest_json([circumstances, uris, host, __version__])
        self._key = self._identity.key(digests)

    def _identify_target(self) -> dict[str, str]:
        """The stage's process asks, since it has the libraries for that."""
        if not (isinstance(self._spec, TargetSpec) and self._spec.target):
            return {}
        spec = self._spec.model_dump(include=set(TargetSpec.model_fields))
        return self._stage.send(StageRequest(spec=spec, identify_with=self._invocation.credentials))

    def _meets(self, model_format: ModelFormat) -> bool:
        """Tell whether the stage writes or runs a model of this format."""
        if not model_format.rounds_by_machine_with:
            return False
        models = [self._inputs[name].path for name in self._spec.models_that_it_runs() if name in self._inputs]
        is_run = any(may_hold(path, model_format) for path in models)
        return is_run or getattr(self._spec, "format", None) == model_format.name

    def reuse_or_run(self, context: JobContext) -> Result:
        kind, may_reuse = self._spec.KIND, self._is_reusable and _wants_reuse(self._spec, self._invocation)
        # Runs that race for one key queue up here, and all but the first find its result.
        with self._store.workspace(self._key if may_reuse else uuid.uuid4().hex) as workspace:
            earlier = self._store.find(kind, self._key) if kind and may_reuse else None
            if earlier:
                return Result(earlier.manifest.summary, earlier, reused=True, inputs=self._origins)
            job = self._prepare_job(workspace, context)
            earlier_results = self._earlier_results()
            if earlier_results and may_reuse:
                job.earlier_result = earlier_results.fetch(self._fetcher, self._spec.MATCHING_FILE)
            started = time.monotonic()
            summary = self._run(job)
            if kind is None:
                return Result(summary, inputs=self._origins)
            files = self._store.describe_files(job.output)
            artifact = self._store.commit(job.output, self._manifest(kind, files, summary, time.monotonic() - started))
            if earlier_results and self._spec.MATCHING_FILE in files:
                earlier_results.follow_with(artifact)
            return Result(summary, artifact, inputs=self._origins)

    def _earlier_results(self) -> EarlierResults | None:
        if (data := self._inputs.get(self._spec.GROWING_INPUT or "")) and self._spec.is_reusable():
            return EarlierResults(self._store, self._identity.key_of_one_sample(self._origins), data)
        return None

    def _prepare_job(self, workspace: Path, context: JobContext) -> Job:
        job = Job(
            inputs=self._inputs,
            output=workspace / "output",
            scratch=workspace / "scratch",
            checkpoints=workspace.parent / "checkpoints",
            tools=self._store.settings.tools,
            server_binary=self._store.settings.server_binary,
            file_digests=self._fetcher.file_digests("source"),
            credentials=self._invocation.credentials,
            target_identity=self._target_identity,
            context=context,
        )
        job.output.mkdir()
        job.scratch.mkdir()
        return job

    def _run(self, job: Job) -> Json:
        spec = self._spec
        import_path = self._invocation.launcher.folders_of_user_code() if spec.calls_user_code() else []
        try:
            return self._stage.send(
                StageRequest(stage=spec.stage(), spec=spec.to_json(), job=job, import_path=import_path)
            )
        except InputError:
            # Damage by the disk leaves a file's state as it was, so its remembered digest would hide it from each run.
            for item in filter(None, [*job.inputs.values(), job.earlier_result]):
                self._store.known_digests.forget(item.path, list(item.manifest.files if item.manifest else ()))
            raise
        finally:
            self._refuse_changed_inputs(job)

    def _refuse_changed_inputs(self, job: Job) -> None:
        """An input that changed while the stage ran spoils the result and the checkpoints, and explains any failure."""
        try:
            self._fetcher.check_unchanged()
        except QuantgateError:
            shutil.rmtree(job.checkpoints, ignore_errors=True)
            raise

    def _manifest(self, kind: str, files: dict[str, StoredFile], summary: Json, seconds: float) -> Manifest:
        return Manifest(
            kind=kind,
            command=self._spec.COMMAND,
            revision=self._spec.REVISION,
            key=self._key,
            spec=self._spec.to_json(),
            inputs=self._origins,
            members=self._spec.members(),
            files=files,
            summary=summary,
            libraries={"quantgate": __version__, "python": self._environment.python, **self._identity.versions},
            host=self._environment.host,
            created=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            duration_seconds=round(seconds, 3),
        )
