"""Compare tonight's candidate with the model that the pipeline ships, by recording that model on tonight's data."""

import contextlib

from airflow_plugin.core.artifacts.store import Store
from airflow_plugin.core.documents.dataset import Description, Preprocessing
from airflow_plugin.core.documents.evaluation import Evaluation, SkippedBaselineSummary
from airflow_plugin.core.documents.promotion import Promotion
from airflow_plugin.core.documents.recording import RecordingIndex
from airflow_plugin.core.execution.invocation import Invocation, Result
from airflow_plugin.core.execution.runner import run_stage
from airflow_plugin.core.history.changes import describe_differences
from airflow_plugin.core.history.promotions import Ledger
from airflow_plugin.core.specs.judging import BaselineSpec, EvaluateSpec, TaskSpec
from airflow_plugin.core.specs.recording import RecordSpec
from airflow_plugin.core.wording.errors import InputError

_STEPS = {"preset", "image_size", "resize", "fit", "pad_value", "channel_order", "divide_by", "mean", "std"}
"""Another type, layout or number of channels is left out, since the model itself refuses it."""


def perform(spec: BaselineSpec, invocation: Invocation) -> Result:
    promoted = _promoted_model(spec, invocation)
    if promoted is None:
        return _skip("no model was promoted before this night", invocation)
    recording_artifact = invocation.store.open_in_this_store(spec.candidate, argument="candidate", kind="recording")
    candidate = recording_artifact.read_document(RecordingIndex)
    if candidate.model and candidate.model.digest == promoted.model_digest:
        return _skip(f"the candidate is version {promoted.version} itself", invocation)

    if changes := _changes_since(promoted, spec, candidate.dataset, invocation.store):
        return _skip(f"version {promoted.version} was judged otherwise: {'; '.join(changes)}", invocation)

    model = invocation.store.open_path(promoted.model)
    # A delegate is code, which a stored file must not be able to name.
    settings = {name: value for name, value in candidate.settings.items() if name != "delegate"}
    try:
        recording = run_stage(RecordSpec.build({"model": model.uri, "dataset": spec.dataset, **settings}), invocation)
        arguments = spec.model_dump(include={"candidate", "dataset", *TaskSpec.model_fields})
        return run_stage(EvaluateSpec.build({"reference": recording.uri, **arguments}), invocation)
    except InputError as error:  # A model with new inputs or classes must still be able to ship.
        return _skip(
            f"version {promoted.version} cannot be run on tonight's data, or gives other outputs: {error}", invocation
        )


def _promoted_model(spec: BaselineSpec, invocation: Invocation) -> Promotion | None:
    airflow_run = invocation.airflow_run
    pipeline = spec.pipeline or airflow_run.dag_id
    if pipeline is None:
        raise InputError("pipeline is required")
    up_to = airflow_run.last_visible_date(airflow_run.night(spec.date))
    return Ledger(invocation.store, pipeline).latest(up_to)


def _changes_since(promoted: Promotion, spec: BaselineSpec, data: Description, store: Store) -> list[str]:
    """Name the changes under which the promoted model still runs, but scores worse, and so flatters any candidate."""
    changes: list[str] = []
    with contextlib.suppress(InputError):  # What it was judged on has been deleted by hand.
        if evaluation := store.open_path(promoted.verdict).follow_inputs("evaluation"):
            changes += _changes_in_reading(evaluation.read_document(Evaluation), spec)
            if recording := evaluation.follow_inputs("candidate"):
                changes += _changes_in_data(recording.read_document(RecordingIndex).dataset, data)
    return changes


def _changes_in_reading(before: Evaluation, tonight: BaselineSpec) -> list[str]:
    earlier = {
        "task": before.task,
        "scores_output": before.scores_output,
        "decoder": before.task_settings.get("decoder"),
    }
    given = tonight.model_dump(include={name for name, value in earlier.items() if value}, exclude_none=True)
    return describe_differences({name: earlier[name] for name in given}, given)


def _changes_in_data(before: Description, tonight: Description) -> list[str]:
    steps = [
        (side.preprocessing or Preprocessing()).model_dump(include=_STEPS, exclude_none=True)
        for side in (before, tonight)
    ]
    changes = describe_differences(*steps)
    for what in ("classes", "features"):
        earlier_places = {name: place for place, name in enumerate(getattr(before, what) or ())}
        if any(earlier_places.get(name, place) != place for place, name in enumerate(getattr(tonight, what) or ())):
            changes.append(f"the {what} are in another order")
    return changes


def _skip(reason: str, invocation: Invocation) -> Result:
    invocation.reporter.note(f"no comparison: {reason}")
    return Result(SkippedBaselineSummary(reason=reason).to_json())
