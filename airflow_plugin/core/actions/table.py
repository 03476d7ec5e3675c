"""What a spec needs around its stage: the history, the ledger or a standing server's repository.

Operators and commands both come through `perform`.
"""

import json
from pathlib import Path

from airflow_plugin.core.artifacts.artifact import Artifact
from airflow_plugin.core.documents.base import Json
from airflow_plugin.core.execution.runner import Result, Runner
from airflow_plugin.core.history.dag_results import DagResults
from airflow_plugin.core.history.nights import AirflowRun, History, Night, today
from airflow_plugin.core.history.promotions import Ledger, Promotion
from airflow_plugin.core.history.pruning import prune
from airflow_plugin.core.serving import lease
from airflow_plugin.core.serving.staging import model_folder, stage_version
from airflow_plugin.core.specs.base import Spec
from airflow_plugin.core.specs.judging import BaselineSpec, EvaluateSpec, GateSpec, PromoteSpec, PruneSpec
from airflow_plugin.core.specs.recording import RecordSpec
from airflow_plugin.core.specs.serving import ServeSpec, StopSpec
from airflow_plugin.core.wording.errors import InputError, from_os_error


def perform(spec: Spec, runner: Runner, airflow_run: AirflowRun, output: Path | None = None) -> Result:
    runner.check_trust(spec)
    try:
        match spec:
            case GateSpec():
                return _gate(spec, runner, airflow_run, output)
            case BaselineSpec():
                return _baseline(spec, runner, airflow_run)
            case PromoteSpec():
                return Result(None, False, _promote(spec, runner, airflow_run))
            case PruneSpec():
                return Result(None, False, prune(runner.store, spec))
            case ServeSpec() if spec.conn_id:
                return _stage(spec, runner)
            case StopSpec():
                return Result(None, False, {"stopped": _stop(spec, runner)})
        return runner.run(spec, output=output)
    except OSError as error:
        raise from_os_error(error) from error


def _gate(spec: GateSpec, runner: Runner, airflow_run: AirflowRun, output: Path | None) -> Result:
    store, pipeline, date = (
        runner.store,
        spec.pipeline or airflow_run.dag_id,
        spec.date or airflow_run.date or today(),
    )
    spec = spec.model_copy(update={"pipeline": pipeline, "date": date})
    if pipeline is None:
        return runner.run(spec, output=output)
    history, up_to = History(store, pipeline), airflow_run.last_visible(date)
    found = {"last_good": history.last_good(up_to), "promoted": Ledger(store, pipeline).latest(up_to)}
    result = runner.run(spec, output=output, context={name: item and item.to_json() for name, item in found.items()})
    assert result.artifact
    place = {"artifact": result.artifact.path_in_store, "dag_id": airflow_run.dag_id, "run_id": airflow_run.run_id}
    history.add(Night.model_validate(result.summary | place))
    if airflow_run.dag_id:
        DagResults(store, airflow_run.dag_id).add_pipeline(pipeline)
    return result


def _baseline(spec: BaselineSpec, runner: Runner, airflow_run: AirflowRun) -> Result:
    def nothing(reason: str) -> Result:
        runner.reporter.note(f"no comparison: {reason}")
        return Result(None, False, {"compared": False, "reason": reason})

    store, pipeline = runner.store, spec.pipeline or airflow_run.dag_id
    if pipeline is None:
        raise InputError("pipeline is required")
    promoted = Ledger(store, pipeline).latest(airflow_run.last_visible(spec.date or airflow_run.date or today()))
    if promoted is None:
        return nothing("no model was promoted before this night")
    index = _read_json(_own_artifact(runner, "candidate", spec.candidate, "recording"), "recording.json")
    if (index["model"] or {}).get("digest") == promoted.model_digest:
        return nothing(f"the candidate is version {promoted.version} itself")
    settings = {name: value for name, value in index["settings"].items() if name != "delegate"}
    model = store.open((store.root / promoted.model).uri)
    try:
        recording = runner.run(RecordSpec.build({"model": model.uri, "dataset": spec.dataset, **settings})).uri
        values = spec.model_dump(include={"candidate", "dataset", "scores_output"})
        return runner.run(EvaluateSpec.build({"reference": recording, **values}))
    except InputError as error:  # A model with new inputs or classes must still be able to ship.
        return nothing(f"version {promoted.version} does not fit tonight's data or outputs: {error}")


def _own_artifact(runner: Runner, argument: str, uri: str, kind: str) -> Artifact:
    artifact = Artifact.at(runner.store.locate(uri))
    if artifact is None or artifact.manifest.kind != kind or not runner.store.holds(artifact):
        hint = "; `quantize` takes a file in as it is" if kind == "model" else ""
        raise InputError(
            f"{argument} is {uri}, but it must be the URI of a {kind} in the store {runner.store.root}{hint}"
        )
    runner.store.mark_used(artifact)
    return artifact


def _read_json(artifact: Artifact, name: str) -> Json:
    try:
        return dict(json.loads((artifact.location / name).read() or b""))
    except ValueError:
        raise InputError(f"the artifact {artifact.uri} is damaged; run the stage that made it again") from None


def _promote(spec: PromoteSpec, runner: Runner, airflow_run: AirflowRun) -> Json:
    verdict = _own_artifact(runner, "verdict", spec.verdict, "verdict")
    model = _own_artifact(runner, "model", spec.model, "model")
    with runner.store.local_copy(verdict), runner.store.local_copy(model):  # Both are as they were written.
        decided, digest = _read_json(verdict, "verdict.json"), _read_json(model, "model.json")["digest"]
    if not decided["accepted"]:
        raise InputError(
            f"only a model that passed can be promoted, and the verdict is {decided['verdict']}: {decided['reason']}"
        )
    if decided["provenance"]["candidate"] != digest:
        raise InputError(f"the verdict is not about the model {model.uri}; evaluate and gate that very model")
    if not (pipeline := spec.pipeline or decided["pipeline"]):
        raise InputError("pipeline is required, since the verdict has none")
    ledger = Ledger(runner.store, pipeline)
    wanted = Promotion(
        version=0,
        date=decided["date"],
        model_digest=digest,
        model=str(model.path_in_store),
        verdict=str(verdict.path_in_store),
        run_id=airflow_run.run_id,
    )
    entry, reason = ledger.promote(wanted)
    return {
        "pipeline": pipeline,
        "published": not reason,
        "reason": reason or None,
        "version": entry.version,
        "location": (ledger.repository / str(entry.version)).uri,
        "model_digest": entry.model_digest,
        "date": entry.date,
    }


def _stage(spec: ServeSpec, runner: Runner) -> Result:
    assert spec.model
    base = model_folder(runner.store, runner.credentials, spec.name)
    version = stage_version(runner.store, spec.model, base, "model" not in runner.untrusted)
    try:
        return runner.run(spec, context={"version": version})
    except BaseException:
        (base / str(version)).remove()
        raise


def _stop(spec: StopSpec, runner: Runner) -> bool:
    if (endpoint := spec.endpoint) and endpoint.staged:
        (model_folder(runner.store, runner.credentials, endpoint.name) / str(endpoint.version)).remove()
        return True
    if endpoint and endpoint.folder:
        lease.check_host(endpoint)
        return lease.withdraw(Path(endpoint.folder))
    return False
