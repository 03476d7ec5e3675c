"""Compare tonight's candidate with the model that the pipeline ships, by recording that model on tonight's data.

Data that is prepared in a new way can mean something else to that model, which then flatters any candidate. No list of
settings could cover every such change, so it is told by its effect. Where there is no result here, the gate holds the
candidate to what the promoted model scored on its own night.
"""

import contextlib

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.wording import show
from airflow_plugin.core.documents.base import Summary
from airflow_plugin.core.documents.check import OTHER_TEXT
from airflow_plugin.core.documents.evaluation import Evaluation
from airflow_plugin.core.documents.history import Promotion
from airflow_plugin.core.documents.measurements import (
    Measurement,
)
from airflow_plugin.core.documents.model import LANGUAGE_MODEL
from airflow_plugin.core.documents.recording import RecordingIndex
from airflow_plugin.core.execution.invocation import Invocation, Result
from airflow_plugin.core.execution.runner import run_stage
from airflow_plugin.core.history.origins import Ancestry
from airflow_plugin.core.history.promotions import Ledger
from airflow_plugin.core.metrics.intervals import unpaired_drop
from airflow_plugin.core.options.models import TargetSpec
from airflow_plugin.core.options.scoring import ScoringSpec
from airflow_plugin.core.stages.baseline.spec import BaselineSpec
from airflow_plugin.core.stages.evaluate.spec import EvaluateSpec
from airflow_plugin.core.stages.gate.rules.budgets import like_the_default
from airflow_plugin.core.stages.gate.rules.promoted import in_the_unit_of
from airflow_plugin.core.stages.gate.spec import DEFAULT_MAX_ACCURACY_DROP
from airflow_plugin.core.stages.record.spec import RecordSpec
from airflow_plugin.core.store.artifact import Artifact


class SkippedBaselineSummary(Summary):
    """What `baseline` gives where there is no promoted model to compare with."""

    compared: bool = False
    reason: str


def perform(spec: BaselineSpec, invocation: Invocation) -> Result:
    store, airflow_run = invocation.store, invocation.airflow_run
    if (pipeline := spec.pipeline or airflow_run.dag_id) is None:
        raise InputError("pipeline is required")
    ledger = Ledger(store, pipeline)
    promoted = ledger.latest(airflow_run.last_visible_date(airflow_run.night(spec.date)))
    if promoted is None:
        return _skip("no model was promoted before this night", invocation)
    if spec.task == LANGUAGE_MODEL:
        return _compare_language_models(spec, promoted, invocation)
    recording = store.open_in_this_store(spec.candidate, argument="candidate", kind="recording")
    comparer = _Comparer(spec, recording, invocation)
    if (target := comparer.index.target and comparer.index.target.name) != spec.target:
        raise InputError(f"target must be that of the candidate's recording, which is {target or 'none'}")
    if comparer.index.model and comparer.index.model.digest == promoted.model_digest:
        return _skip(f"the candidate is version {promoted.version} itself", invocation)
    try:
        expected = comparer.record(store.open_path(promoted.model), spec.dataset)
        result = comparer.evaluate(expected, spec.candidate, spec.dataset)
    except InputError as error:  # A model with new inputs or classes must still be able to ship.
        return _skip(
            f"version {promoted.version} cannot be run on tonight's data, or gives other outputs: {error}", invocation
        )
    own_night = ledger.own_night(promoted)
    doubt = own_night and own_night.metric and _why_it_may_flatter(result, own_night.metric)
    if doubt and not comparer.is_as_good_on_the_data_of(ledger.own_verdict(promoted)):
        return _skip(f"version {promoted.version} {doubt}, so its own night's result counts", invocation)
    return result


def _compare_language_models(spec: BaselineSpec, promoted: Promotion, invocation: Invocation) -> Result:
    """Perplexities can be compared only on the same tokens."""
    store = invocation.store
    candidate = store.open_in_this_store(spec.candidate, argument="candidate", kind="model")
    if candidate.manifest.summary["digest"] == promoted.model_digest:
        return _skip(f"the candidate is version {promoted.version} itself", invocation)
    arguments = spec.model_dump(include={*ScoringSpec.model_fields, "max_tokens", "candidate", "dataset"})
    try:
        result = run_stage(
            EvaluateSpec.build({"reference": store.open_path(promoted.model).uri, **arguments}), invocation
        )
    except InputError as error:
        return _skip(f"version {promoted.version} cannot be run beside the candidate: {error}", invocation)
    if any(finding["code"] in OTHER_TEXT for finding in result.summary["findings"]):
        return _skip(f"version {promoted.version} reads text otherwise, so its own night's result counts", invocation)
    return result


def _why_it_may_flatter(result: Result, earlier: Measurement) -> str | None:
    """Tell whether the promoted model has fallen since its own night, and so hides a loss of the candidate's."""
    evaluation = _evaluation_in(result)
    tonight = evaluation.metric_by_labels
    if tonight is None or tonight.title != earlier.title or tonight.reference is None or tonight.candidate is None:
        return None if _is_shown_to_be_worse(result) else f"has no {earlier.title} tonight"
    earlier = in_the_unit_of(tonight, earlier)
    count = evaluation.independent_count
    fall = unpaired_drop(earlier, tonight.reference, tonight.reference_error, count)
    loss_by_stored_results = unpaired_drop(earlier, tonight.candidate, tonight.candidate_error, count).lower
    if fall.lower <= 0 or _shown_loss(result, tonight) >= loss_by_stored_results:
        return None
    return (
        f"scores {show(tonight.reference, tonight.unit)} tonight, where it had {show(earlier.candidate, earlier.unit)}"
    )


class _Comparer:
    def __init__(self, spec: BaselineSpec, recording: Artifact, invocation: Invocation) -> None:
        self._spec, self._recording, self._invocation = spec, recording, invocation
        self.index = recording.read_document(RecordingIndex)

    def record(self, model: Artifact, dataset: str) -> str:
        """Run a model as the candidate was run. A stored file must not be able to name code or a host."""
        settings = self.index.settings | self._spec.model_dump(include=set(TargetSpec.model_fields))
        spec = RecordSpec.build({"model": model.uri, "dataset": dataset, **settings})
        return str(run_stage(spec, self._invocation).uri)

    def evaluate(self, reference: str, candidate: str, dataset: str) -> Result:
        arguments = self._spec.model_dump(include=set(ScoringSpec.model_fields))
        spec = EvaluateSpec.build({"reference": reference, "candidate": candidate, "dataset": dataset, **arguments})
        return run_stage(spec, self._invocation)

    def is_as_good_on_the_data_of(self, own_verdict: str) -> bool:
        """If it is, both models read that data alike, and tonight's is only harder."""
        store = self._invocation.store
        with contextlib.suppress(InputError):
            verdict = store.open_path(own_verdict)
            expected, dataset = (verdict.follow_inputs("evaluation", name) for name in ("candidate", "dataset"))
            if expected and dataset and (model := Ancestry(store).model(self._recording.uri)):
                result = self.evaluate(expected.uri, self.record(model, dataset.uri), dataset.uri)
                return bool(_evaluation_in(result).metric_by_labels) and not _is_shown_to_be_worse(result)
        return False


def _evaluation_in(result: Result) -> Evaluation:
    assert result.artifact
    return result.artifact.read_document(Evaluation)


def _is_shown_to_be_worse(result: Result) -> bool:
    evaluation = _evaluation_in(result)
    if (metric := evaluation.metric_by_labels) is None:
        return False
    return _shown_loss(result, metric) > like_the_default("", metric, DEFAULT_MAX_ACCURACY_DROP, evaluation).allowed


def _shown_loss(result: Result, metric: Measurement) -> float:
    """Read it from the summary, since this process may have no SciPy to compute it with."""
    interval = result.summary["metrics"][metric.name]["drop"]
    return float(interval["lower"]) if interval else 0.0


def _skip(reason: str, invocation: Invocation) -> Result:
    invocation.reporter.note(f"no comparison on the same samples: {reason}")
    return Result(SkippedBaselineSummary(reason=reason).to_json())
