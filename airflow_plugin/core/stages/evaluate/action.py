"""Evaluate with the labels that the store remembers, add the new ones to those, and hand out the list to label."""

from dataclasses import replace

from airflow_plugin.core.backends.gguf.format import GGUF
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.values import digest_json
from airflow_plugin.core.documents.labels import LIST_FILE, PAGE_FILE, LabelsFile
from airflow_plugin.core.documents.model import LANGUAGE_MODEL, ModelFacts
from airflow_plugin.core.documents.recording import RecordingIndex
from airflow_plugin.core.execution.invocation import Invocation, Result
from airflow_plugin.core.execution.runner import run_stage
from airflow_plugin.core.history.labels import RememberedLabels
from airflow_plugin.core.job import JobContext
from airflow_plugin.core.options.models import FeedingSpec
from airflow_plugin.core.report.labelling import is_for_labelling
from airflow_plugin.core.stages.evaluate.spec import EvaluateSpec
from airflow_plugin.core.stages.record.spec import RecordSpec
from airflow_plugin.core.store.artifact import ARTIFACT_PATH, Artifact
from airflow_plugin.core.store.inputs import stored_model
from airflow_plugin.core.store.store import Store


def perform(spec: EvaluateSpec, invocation: Invocation) -> Result:
    if spec.task is None and (
        spec.reference.lower().endswith(GGUF.suffix) or _is_a_stored_language_model(spec, invocation.store)
    ):
        spec = spec.model_copy(update={"task": LANGUAGE_MODEL})
    spec = spec.model_copy(update={"on_host": spec.on_host or _record_on_the_host(spec, invocation)})
    if not spec.counts_disagreements:
        return run_stage(spec, invocation)
    store = invocation.store
    if spec.to_label and spec.labelled and store.locate(spec.to_label).uri == store.locate(spec.labelled).uri:
        raise InputError("to_label is the same file as labelled; choose another, so that no label is lost")
    if (
        spec.labelled
        and (folder := store.locate(spec.labelled).local)
        and folder.is_dir()
        and not any(folder.iterdir())
    ):
        spec = spec.model_copy(update={"labelled": None, "unlabelled": spec.unlabelled or spec.dataset})
    pipeline = spec.pipeline or invocation.airflow_run.dag_id
    owner = pipeline or _float_model(spec, store)
    memory = RememberedLabels(store, owner, is_a_pipeline=bool(pipeline)) if owner else None
    context = JobContext(
        labels=memory.read(with_lists=bool(spec.labelled)) if memory else [],
        keeps_samples=store.settings.show_samples != "nowhere",
    )
    result = run_stage(spec, invocation, context, circumstances={"context": digest_json(context.to_json())})
    assert result.artifact
    if memory and LabelsFile.FILE_NAME in result.artifact.manifest.files:
        learned = result.artifact.read_document(LabelsFile)
        if "labelled" in invocation.untrusted:  # Whoever may trigger a run must not decide later nights.
            learned.labels = None
        memory.add(learned)
    if spec.to_label:
        _hand_out(result.artifact, spec.to_label, invocation)
    return result


def _is_a_stored_language_model(spec: EvaluateSpec, store: Store) -> bool:
    model = stored_model(spec.reference, store) if "/artifacts/model/" in spec.reference else None
    return model is not None and model.read_document(ModelFacts).is_a_language_model


def _record_on_the_host(spec: EvaluateSpec, invocation: Invocation) -> str | None:
    """If the candidate's recording is a target's, make the same again without the target."""
    store = invocation.store
    recording = Artifact.at(store.locate(spec.candidate)) if ARTIFACT_PATH.search(spec.candidate) else None
    if not (recording and recording.manifest.summary.get("target") and store.holds(recording)):
        return None
    manifest = next(iter(recording.members()), recording).manifest
    inputs = {
        name: (store.root / item.artifact).uri if item.artifact else item.uri for name, item in manifest.inputs.items()
    }
    settings = {
        name: value for name, value in manifest.spec.items() if name in (*FeedingSpec.model_fields, "kernels", "ignore")
    }
    try:  # The files may have been replaced since, so they are not trusted to hold code.
        return run_stage(RecordSpec.build(settings | inputs), replace(invocation, output=None, untrusted=inputs)).uri
    except InputError as error:
        invocation.reporter.note(f"the candidate cannot be recorded on the host, to compare the target with: {error}")
        return None


def _float_model(spec: EvaluateSpec, store: Store) -> str | None:
    """Another model may ask another question of the same samples."""
    recording = Artifact.at(store.locate(spec.reference))
    model = (
        recording.read_document(RecordingIndex).model if recording and recording.manifest.kind == "recording" else None
    )
    return f"model={model.source_digest or model.digest}" if model else None


def _hand_out(evaluation: Artifact, path: str, invocation: Invocation) -> None:
    """A list into which someone has typed labels stays as it is."""
    if LIST_FILE not in evaluation.manifest.files:
        return
    target = invocation.store.locate(path)
    if any(not line.endswith(b",") for line in (target.read() or b"").splitlines()[1:] if line.strip()):
        raise InputError(f"to_label is {target}, which may hold labels; give it as labelled, and name another file")
    page = target.parent / f"{target.name[: -len('.csv')]}.html"
    if (other := page.read()) and not is_for_labelling(other):
        raise InputError(f"the page that goes with to_label would replace {page}; give to_label another name")
    target.write((evaluation.location / LIST_FILE).read() or b"")
    if PAGE_FILE in evaluation.manifest.files:
        page.write((evaluation.location / PAGE_FILE).read() or b"")
        invocation.reporter.note(f"label the disagreements in {target}, or on the page {page}")
    else:  # An earlier page would go on asking its old questions.
        page.remove()
