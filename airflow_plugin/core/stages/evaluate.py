"""Compare a candidate's recording with a reference's, streaming over all samples."""

from dataclasses import dataclass

import numpy as np

from airflow_plugin.core.converters.calibration import describe_calibration
from airflow_plugin.core.data.blocks import Array, Arrays, Block
from airflow_plugin.core.data.labels import check_same_classes
from airflow_plugin.core.data.opening import open_dataset
from airflow_plugin.core.data.source import Source
from airflow_plugin.core.documents.base import Json
from airflow_plugin.core.documents.tensor import Tensor, format_shape, pair_tensors, shapes_fit
from airflow_plugin.core.evaluation.classification import Flip
from airflow_plugin.core.evaluation.differences import Differences
from airflow_plugin.core.evaluation.evaluation import EVALUATION, Evaluation
from airflow_plugin.core.evaluation.findings import diagnose
from airflow_plugin.core.evaluation.layer_errors import LayerError, compare_layers
from airflow_plugin.core.evaluation.own_metric import OwnMetric
from airflow_plugin.core.evaluation.pairing import in_step, read_in_order, row_order
from airflow_plugin.core.evaluation.pictures import picture
from airflow_plugin.core.evaluation.scores import choose_scores, start_classification
from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.recording.reading import Recording, open_recording
from airflow_plugin.core.recording.tracing import read_layer_values
from airflow_plugin.core.runtimes.facts import Calibration, ModelFacts
from airflow_plugin.core.runtimes.quantization import dequantize
from airflow_plugin.core.specs.judging import EvaluateSpec
from airflow_plugin.core.wording.errors import InputError, quoted

_VALUES_AT_ONCE = 1 << 16
"""Few enough that the intermediate arrays stay in the processor's cache."""


@dataclass(frozen=True)
class _Data:
    """The dataset, lined up with the reference."""

    source: Source
    order: Array | None
    labels: Array | None
    fingerprints: Array


def run(spec: EvaluateSpec, job: Job) -> Json:
    reference, candidate = (_open(job, name) for name in ("reference", "candidate"))
    ours, theirs = reference.source, candidate.source
    pairs = _pair_outputs(spec, ours, theirs)
    order = row_order(ours, theirs, "candidate")
    data = _open_data(job, ours)
    labels = _labels(reference, candidate, order, data)
    described = [source.description for source in (data and data.source, ours, theirs) if source]
    about = next((item for item in described if item.classes), described[0])
    calibration = _calibration(job, candidate.model)
    for name, other in (("candidate", theirs.description), ("the calibration set", calibration)):
        if other and other.classes and about.classes and len(other.classes) == len(about.classes):
            check_same_classes("the dataset", about.classes, name, other.classes)

    scores = choose_scores(ours.description.tensors, spec.scores_output, labels, job.note)
    classification = scores and start_classification(ours, scores, labels, about)
    metric = OwnMetric(spec.metric) if spec.metric else None
    limits = candidate.model.structure.output_limits if candidate.model else {}
    differences = {name: Differences(limits.get(tensor.name)) for name, (_, tensor) in pairs.items()}
    streams = [
        ours.read(),
        read_in_order(theirs, order),
        *([read_in_order(data.source, data.order)] if data and metric else []),
    ]
    done = 0
    for first, second, *inputs in in_step(streams, _VALUES_AT_ONCE):
        wanted, found = _floats(first, pairs, 0), _floats(second, pairs, 1)
        for name, accumulator in differences.items():
            _check_shapes(name, wanted[name].shape[1:], found[name].shape[1:])
            accumulator.add(first.ids, wanted[name], found[name])
        if classification and scores:
            classification.add(wanted[scores.name], found[scores.name])
        if metric:
            metric.add(wanted, found, inputs[0].arrays if inputs else {}, labels)
        job.progress(done := done + len(first), ours.count)

    indexes = [recording.index for recording in (reference, candidate) if recording.index]
    probabilities = scores.name if scores and classification and classification.probabilities else None
    evaluation = Evaluation(
        count=done,
        labelled=labels is not None,
        synthetic=any(item.synthetic for item in described),
        classes=about.classes,
        dataset_digest=indexes[0].dataset_digest if indexes else job.inputs["dataset"].origin.digest if data else None,
        same_dataset=len({index.dataset_digest for index in indexes}) < 2,
        settings=candidate.index.settings if candidate.index else {},
        reference=_without_calibration(reference.model),
        candidate=_without_calibration(candidate.model),
        calibration=calibration and calibration.model_copy(update={"fingerprints": "", "classes": None}),
        inputs=candidate.index.inputs if candidate.index else {},
        outputs={name: found.result(name == probabilities) for name, found in differences.items()},
        scores_output=scores and scores.name,
        agreement=classification and classification.agreement(),
        confidence=classification and classification.confidence(),
        accuracy=classification and classification.accuracy(about.classes),
        metric=metric and metric.result(),
        flips=_with_pictures(classification.flips(ours.ids()), data) if classification else [],
        layers=_layers(reference, candidate) if order is None else [],
        calibration_overlap=_overlap(calibration, data),
    )
    evaluation.findings = diagnose(evaluation)
    (job.output / EVALUATION).write_bytes(evaluation.to_bytes())
    return evaluation.summary()


def _open(job: Job, name: str) -> Recording:
    recording = open_recording(job.inputs[name])
    if recording.index and recording.index.shard_count > 1:
        raise InputError(f"{name} is one of {recording.index.shard_count} shards; join them first")
    if complex_ := [tensor.name for tensor in recording.source.description.tensors if "complex" in tensor.dtype]:
        raise InputError(f"{name} has the complex outputs {quoted(complex_)}; give their real and imaginary parts")
    return recording


def _pair_outputs(spec: EvaluateSpec, reference: Source, candidate: Source) -> dict[str, tuple[Tensor, Tensor]]:
    ours, theirs = reference.description.tensors, candidate.description.tensors
    partners = pair_tensors(ours, theirs, lambda a, b: shapes_fit(a.shape, b.shape), spec.output_map, "output_map")
    if missing := [tensor.name for tensor in ours if tensor.name not in partners]:
        raise InputError(
            f"the reference's outputs {quoted(missing)} have no clear partner among the candidate's "
            f"{quoted(tensor.name for tensor in theirs)}; set output_map, as REFERENCE=CANDIDATE"
        )
    pairs = {tensor.name: (tensor, partners[tensor.name]) for tensor in ours}
    for name, pair in pairs.items():
        raw = [tensor for tensor in pair if tensor.dtype in ("int8", "uint8", "int16") and tensor.scale is None]
        if len(raw) == 1:
            other = pair[1] if raw[0] is pair[0] else pair[0]
            if other.dtype == raw[0].dtype:  # A device's raw outputs, against a recording of the same model.
                pairs[name] = (
                    other.model_copy(update={"name": pair[0].name}),
                    other.model_copy(update={"name": pair[1].name}),
                )
            elif other.scale or other.dtype.startswith("float"):
                raise InputError(
                    f'"{raw[0].name}" is raw {raw[0].dtype} with no scale, and its partner is not; '
                    "give the recording's URI, or outputs that were written with --dequantize"
                )
    return pairs


def _floats(block: Block, pairs: dict[str, tuple[Tensor, Tensor]], side: int) -> Arrays:
    tensors = {name: pair[side] for name, pair in pairs.items()}
    return {name: dequantize(block.arrays[t.name], t.scale, t.zero_point) for name, t in tensors.items()}


def _check_shapes(name: str, ours: tuple[int, ...], theirs: tuple[int, ...]) -> None:
    if ours != theirs:
        raise InputError(
            f'each sample of "{name}" is {format_shape(ours)} in reference, but {format_shape(theirs)} in candidate; '
            "nothing is broadcast, so store both in one shape"
        )


def _open_data(job: Job, reference: Source) -> _Data | None:
    if "dataset" not in job.inputs:
        return None
    source = open_dataset(job.inputs["dataset"], job.note)
    order = row_order(reference, source, "dataset")
    rows = slice(None) if order is None else order
    catalog = [(block.labels, block.source_fingerprints()) for block in source.catalog()]
    labels = (
        np.concatenate([found for found, _ in catalog if found is not None])[rows]
        if source.description.labelled
        else None
    )
    return _Data(source, order, labels, np.concatenate([found for _, found in catalog]))


def _labels(reference: Recording, candidate: Recording, order: Array | None, data: _Data | None) -> Array | None:
    found = [
        np.concatenate([block.labels for block in source.catalog() if block.labels is not None])[rows]
        for source, rows in (
            (reference.source, slice(None)),
            (candidate.source, slice(None) if order is None else order),
        )
        if source.description.labelled
    ]
    found += [data.labels] if data and data.labels is not None else []
    if not all(np.array_equal(found[0], labels) for labels in found):
        raise InputError("the recordings and the dataset hold different labels; use one dataset for all of them")
    return found[0] if found else None


def _calibration(job: Job, model: ModelFacts | None) -> Calibration | None:
    if "calibration" in job.inputs:
        return describe_calibration(job.inputs["calibration"], open_dataset(job.inputs["calibration"], job.note))
    return model.calibration if model else None


def _without_calibration(model: ModelFacts | None) -> ModelFacts | None:
    return model and model.model_copy(update={"calibration": None})


def _overlap(calibration: Calibration | None, data: _Data | None) -> int | None:
    if not (calibration and data):
        return None
    used = np.frombuffer(bytes.fromhex(calibration.fingerprints), ">u8").astype(np.uint64)
    return int(np.isin(data.fingerprints, used).sum())


def _layers(reference: Recording, candidate: Recording) -> list[LayerError]:
    if not (reference.index and reference.index.layers and candidate.index and candidate.index.layers):
        return []
    assert reference.folder and candidate.folder
    values = read_layer_values(reference.folder), read_layer_values(candidate.folder)
    return compare_layers(reference.index.layers, values[0], candidate.index.layers, values[1])


def _with_pictures(flips: list[Flip], data: _Data | None) -> list[Flip]:
    if data and flips:
        by_row = {flip.row if data.order is None else int(data.order[flip.row]): flip for flip in flips}
        rows = sorted(by_row)
        samples = (block[row : row + 1] for block in data.source.read(np.array(rows)) for row in range(len(block)))
        for row, sample in zip(rows, samples, strict=False):
            by_row[row].picture = next(filter(None, (picture(array[0]) for array in sample.arrays.values())), None)
    return flips
