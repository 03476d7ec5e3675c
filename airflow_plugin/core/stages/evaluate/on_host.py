"""Putting a loss down to quantisation or to a target's kernels, by way of the same file's outputs on the host."""

import tempfile
from pathlib import Path

import numpy as np

from airflow_plugin.core.data.blocks import Array
from airflow_plugin.core.documents.evaluation import Evaluation
from airflow_plugin.core.documents.model import Calibration
from airflow_plugin.core.documents.target import HostComparison
from airflow_plugin.core.job import Job
from airflow_plugin.core.metrics.intervals import with_interval
from airflow_plugin.core.stages.evaluate.comparing import compare_recordings
from airflow_plugin.core.stages.evaluate.findings import add_target_kernels
from airflow_plugin.core.stages.evaluate.pairing import Pairing, in_step
from airflow_plugin.core.stages.evaluate.spec import EvaluateSpec
from airflow_plugin.core.stages.record.reading import Recording

_VALUES_AT_A_TIME = 1 << 20
_NOT_NEEDED = ("unlabelled", "unlabelled_reference", "to_label", "labelled", "slice_by", "metric")


def compare_with_the_host(
    evaluation: Evaluation,
    pairing: Pairing,
    on_host: Recording | None,
    calibration: Calibration | None,
    spec: EvaluateSpec,
    job: Job,
) -> None:
    """Add the comparison to the evaluation of a target's recording, or say there why there is none."""
    if on_host is None or _run_of(on_host) != _run_of(pairing.candidate):
        evaluation.left_out.append(
            "The target is not compared with the host, which has no recording of this model on these samples."
        )
        return
    dataset = pairing.dataset.source if pairing.dataset else None
    plain, aside = spec.model_copy(update=dict.fromkeys(_NOT_NEEDED)), Path(tempfile.mkdtemp(dir=job.scratch))
    on_host, on_target = (Recording(side.source, side.index, side.folder) for side in (on_host, pairing.candidate))
    kernels = Pairing(on_host, on_target, dataset)
    by_quantization, by_kernels = (
        compare_recordings(pair, calibration, plain, job.without_notes(output=aside))
        for pair in (Pairing(pairing.reference, on_host, dataset, spec.output_map), kernels)
    )
    differences = {name: errors.max_absolute_error or 0 for name, errors in by_kernels.outputs.items()}
    steps = _output_steps(evaluation)
    first, second = by_quantization.main_metric, by_kernels.main_metric
    evaluation.on_host = HostComparison(
        samples=on_host.source.total(),
        different_samples=_different_samples(kernels),
        largest_difference=max(differences.values(), default=None),
        largest_steps=max(
            (differences[name] / step for name, step in steps.items() if name in differences), default=None
        ),
        sqnr_db=by_quantization.lowest_sqnr_db,
        by_quantization=first and with_interval(first),
        by_kernels=with_interval(second) if second and second.by_labels else None,
    )
    add_target_kernels(evaluation)


def _run_of(recording: Recording) -> object:
    index = recording.index
    return index and (index.model and index.model.digest, index.fed_checksum)


def _output_steps(evaluation: Evaluation) -> dict[str, float]:
    """Only outputs of 8 bits are counted in steps."""
    if evaluation.candidate is None or evaluation.candidate.structure.mode != "int8":
        return {}
    return {name: (high - low) / 255 for name, (low, high) in evaluation.candidate.structure.output_limits.items()}


def _different_samples(pairing: Pairing) -> int:
    def differs(one: Array, other: Array) -> Array:
        if one.shape != other.shape:
            return np.ones(len(one), bool)
        unequal = (one != other) & ((one == one) | (other == other))  # NaN on both sides is no difference.
        return np.asarray(unequal.reshape(len(one), one[0].size).any(axis=1))

    streams = [pairing.reference_outputs.read(), pairing.candidate_outputs.read()]
    return sum(
        int(np.any([differs(array, target.arrays[name]) for name, array in host.arrays.items()], axis=0).sum())
        for host, target in in_step(streams, _VALUES_AT_A_TIME)
    )
