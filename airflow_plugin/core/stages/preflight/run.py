"""Take a few samples through the recorder, the evaluation and the gate's rules, before the long stages start.

It refuses only what more samples could not mend, and never judges a figure.
"""

import tempfile
import time
from pathlib import Path

import numpy as np

from airflow_plugin.core.backends.examples import first_call
from airflow_plugin.core.backends.facts import model_facts
from airflow_plugin.core.backends.runtime import Runtime, RuntimeOptions
from airflow_plugin.core.backends.table import find_model
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.data.opening import open_dataset
from airflow_plugin.core.data.source import SomeRows, Source
from airflow_plugin.core.documents.base import Document, Summary
from airflow_plugin.core.documents.check import Check
from airflow_plugin.core.documents.evaluation import Evaluation
from airflow_plugin.core.job import Job
from airflow_plugin.core.stages.evaluate.comparing import compare_recordings
from airflow_plugin.core.stages.evaluate.pairing import Pairing
from airflow_plugin.core.stages.gate.rules.case import Case
from airflow_plugin.core.stages.gate.rules.outputs import ERROR_LIMITS
from airflow_plugin.core.stages.gate.rules.table import OF_QUALITY, judge
from airflow_plugin.core.stages.preflight.spec import PreflightSpec
from airflow_plugin.core.stages.record.recorder import record_aside
from airflow_plugin.core.targets.table import open_target
from airflow_plugin.core.tasks.task import SAMPLES_TO_LOOK_AT, MisfitError, TooLittleDataError

_SECONDS = 1.0
_ABOUT_THE_SETUP = ("labels_unused", "quality_limit")


class PreflightSummary(Summary):
    samples: int
    task: str | None = None


class Preflight(Document, PreflightSummary):
    FORMAT = "quantgate.preflight"
    FILE_NAME = "preflight.json"


def run(spec: PreflightSpec, job: Job) -> PreflightSummary:
    model = find_model(job.inputs["model"])
    runtimes = {"model": model.open(RuntimeOptions(spec.signature))}
    with open_target(spec, job) as target:
        if spec.candidate:
            options = RuntimeOptions.of(spec, spec.signature)
            runtimes["candidate"] = target.open(find_model(job.inputs["candidate"]), options)
        else:
            target.refuse_if_unfit(model, spec.signature)
        return _try_out(runtimes, spec, job)


def _try_out(runtimes: dict[str, Runtime], spec: PreflightSpec, job: Job) -> PreflightSummary:
    source = open_dataset(job.inputs["dataset"], job.note, runtimes["model"].inputs, runtimes["model"].card)
    # A slow model gets fewer samples. A task that misreads so few gets as many as it will look at later.
    counts = sorted({_samples_in_a_moment(runtimes["model"], source, spec), SAMPLES_TO_LOOK_AT})
    result = Preflight(samples=0)
    for count in counts:
        try:
            evaluation = _evaluate(runtimes, _some_of(source, count), spec, job)
        except TooLittleDataError:
            continue
        except MisfitError:
            if count == counts[-1]:
                raise
        else:
            _refuse_what_cannot_be_judged(evaluation, spec)
            result = Preflight(samples=evaluation.total, task=evaluation.task if evaluation.metrics else None)
            break
    result.write_into(job.output)
    return PreflightSummary(**dict(result))


def _samples_in_a_moment(runtime: Runtime, source: Source, spec: PreflightSpec) -> int:
    inputs, start = first_call(runtime, source, spec.input_map), time.perf_counter()
    runtime.run(inputs)
    return max(2, min(SAMPLES_TO_LOOK_AT, int(_SECONDS / (time.perf_counter() - start))))


def _some_of(source: Source, count: int) -> Source:
    """Take the first samples, and some with the lowest and the highest labels, since the data may be sorted."""
    rows, labels = np.arange(min(count, source.total())), source.whole_catalog().labels
    if labels is not None:
        firsts = np.unique(labels, return_index=True)[1]
        rows = np.union1d(rows, [*firsts[:2], firsts[-1]])
    return SomeRows(source, rows)


def _evaluate(runtimes: dict[str, Runtime], samples: Source, spec: PreflightSpec, job: Job) -> Evaluation:
    """Until there is a candidate, the float model stands in for it."""
    one_at_a_time, recordings = spec.model_copy(update={"batch_size": 1}), []
    for name, runtime in runtimes.items():
        facts, folder = (
            model_facts(find_model(job.inputs[name]), job.inputs[name]),
            Path(tempfile.mkdtemp(dir=job.scratch)),
        )
        recordings.append(record_aside(runtime, facts, samples, one_at_a_time, job, folder))
    pairing = Pairing(recordings[0], recordings[-1], samples, spec.evaluation().output_map)
    return compare_recordings(
        pairing, None, spec.evaluation(), job.without_notes(output=Path(tempfile.mkdtemp(dir=job.scratch)))
    )


def _refuse_what_cannot_be_judged(evaluation: Evaluation, spec: PreflightSpec) -> None:
    def has_no_figure(check: Check) -> bool:
        is_possible = {"min_agreement": evaluation.agreement is not None, "max_metric_drop": spec.metric is not None}
        is_possible |= dict.fromkeys((argument for argument, *_ in ERROR_LIMITS), True)
        is_unknown = check.status == "fail" and check.value is None and check.limit is not None
        return is_unknown and not is_possible.get(check.name, bool(evaluation.metrics))

    for check in judge(Case(spec.gate(), evaluation), OF_QUALITY).checks:
        if check.name == "labels_in_range" and evaluation.accuracy:
            raise InputError(
                f"dataset has labels beyond the model's {evaluation.accuracy.classes:,} classes, which count from 0; "
                "set label_offset if yours count from 1, or give the model's list as classes"
            )
        if check.name in _ABOUT_THE_SETUP and check.status == "fail":
            raise InputError(check.in_full)
        if has_no_figure(check):
            raise InputError(f"{check.name} is set, but cannot be measured. {check.detail}")
