"""Which stage follows which, and what each is given. The command, `api.check` and the task groups all take this way.

It looks at little more than whether a value is given, since in a DAG most are known only when a task runs.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Protocol, get_args

from airflow_plugin.core.backends.gguf.format import GGUF
from airflow_plugin.core.backends.onnx.format import ONNX
from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.user_code import names_function
from airflow_plugin.core.check_options import (
    DEFAULT_CALIBRATION_COUNT,
    FEEDING,
    GATING,
    LABELLING,
    LOADING,
    PREPARING,
    PREPARING_THE_POOL,
    QUANTIZING,
    RECORDING,
    RUNNING_THE_CANDIDATE,
    SCORING,
    SEARCHING,
)
from airflow_plugin.core.documents.model import CALIBRATED_MODES, GGUF_TYPES, LANGUAGE_MODEL, Mode
from airflow_plugin.core.documents.target import MODES_OF_TFLITE_MICRO, TFLITE_MICRO
from airflow_plugin.core.options.scoring import NightSpec
from airflow_plugin.core.options.spec import Spec
from airflow_plugin.core.stages.baseline.spec import BaselineSpec
from airflow_plugin.core.stages.dataset.spec import DEFAULT_TUNING_SHARE, DatasetSpec
from airflow_plugin.core.stages.evaluate.spec import EvaluateSpec
from airflow_plugin.core.stages.export.spec import ExportSpec
from airflow_plugin.core.stages.gate.spec import GateSpec
from airflow_plugin.core.stages.load_test.spec import LoadTestSpec
from airflow_plugin.core.stages.preflight.spec import PreflightSpec
from airflow_plugin.core.stages.quantize.spec import QuantizeSpec
from airflow_plugin.core.stages.record.spec import RecordSpec
from airflow_plugin.core.stages.repair.spec import RepairSpec
from airflow_plugin.core.stages.sample.spec import SampleSpec
from airflow_plugin.core.stages.speed.spec import SpeedSpec

_MODES_WITHOUT_CALIBRATION = set(get_args(Mode)) - set(CALIBRATED_MODES)
_LIMITS_ON_LATENCY = ["max_p50_ms", "max_p99_ms", "min_samples_per_second", "min_throughput_ratio"]


class Step(Protocol):
    def __call__(self, name: str, spec_class: type[Spec], /, **arguments: Any) -> Any:
        """Run a stage, or add it to a DAG, and return what later steps take as its result.

        A name such as "quality.evaluate" begins with its group.
        """


@dataclass(frozen=True)
class ChainEnds:
    model: Any
    verdict: Any


def run_chain(step: Step, options: Mapping[str, Any]) -> ChainEnds:
    """Take every step. `options` holds only those that were given."""
    _refuse_contradictions(options)
    return (
        _run_for_a_language_model(step, options) if _is_for_a_language_model(options) else _Chain(step, options).run()
    )


def compare_models(
    step: Step,
    options: Mapping[str, Any],
    reference: Any,
    make_candidate: Callable[[], Any],
    dataset: Any,
    unlabelled: Any = None,
) -> tuple[Any, Any, Any]:
    """Return the candidate's recording, and its evaluations against the reference and the promoted model.

    The reference's recording is begun before the candidate is made, so that the two can overlap.
    `unlabelled` is other data than `dataset`, or the very same.
    """

    def record(data: Any, suffix: str = "", **more: Any) -> tuple[Any, Any]:
        arguments = {"dataset": data, **_among(options, RECORDING)} | more
        expected = step(f"quality.record_reference{suffix}", RecordSpec, model=reference, **arguments)
        arguments |= _among(options, RUNNING_THE_CANDIDATE)
        return expected, step(f"quality.record_candidate{suffix}", RecordSpec, model=make_candidate(), **arguments)

    expected, actual = record(dataset)
    labelling = {} if unlabelled is None else {"unlabelled": unlabelled, **_among(options, [*LABELLING, "pipeline"])}
    if unlabelled is not None and unlabelled is not dataset:
        recordings = record(unlabelled, "_unlabelled", layer_samples=0)
        labelling |= dict(zip(("unlabelled_reference", "unlabelled_candidate"), recordings, strict=True))
    compared = {"candidate": actual, "dataset": dataset}
    scoring, task = _among(options, SCORING), _among(options, BaselineSpec.model_fields.keys() - compared.keys())
    return (
        actual,
        step("quality.evaluate", EvaluateSpec, reference=expected, **compared, **scoring, **labelling),
        step("quality.compare_with_promoted", BaselineSpec, **compared, **task),
    )


def _among(options: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}


class _Chain:
    def __init__(self, step: Step, options: Mapping[str, Any]) -> None:
        self._step, self._options, self._given = step, options, partial(_among, options)

    def run(self) -> ChainEnds:
        # Usually the model tells the data its image size. A model that must be traced needs the data first.
        is_pytorch = names_function(str(self._options["model"]))
        if is_pytorch or "preprocess" in self._options:
            dataset, tuning, unlabelled = self._prepare_data(model=None)
            calibration = self._sample_calibration(dataset, unlabelled)
            exported, reference = self._export(examples=dataset if calibration is None else calibration)
        else:
            exported, reference = self._export(examples=None)
            dataset, tuning, unlabelled = self._prepare_data(model=reference)
            calibration = self._sample_calibration(dataset, unlabelled)
        given = self._take_candidate()
        trial = self._given(PreflightSpec.model_fields) | {
            "model": reference,
            "dataset": dataset,
            "candidate": given,
            "is_unlabelled": unlabelled is dataset or None,
        }
        self._step("preflight", PreflightSpec, **trial)
        # TensorFlow's converter has more modes for a SavedModel. PyTorch's would only make the reference once more.
        source = reference if is_pytorch else exported
        make_candidate = cache(lambda: self._quantize(source, calibration, tuning) if given is None else given)
        recording, evaluation, baseline_evaluation = compare_models(
            self._step, self._options, reference, make_candidate, dataset, unlabelled
        )
        candidate = make_candidate()
        timing = self._given(["threads", *FEEDING, *RUNNING_THE_CANDIDATE])
        verdict = self._step(
            "gate",
            GateSpec,
            evaluation=evaluation,
            baseline_evaluation=baseline_evaluation,
            speed=self._step("speed", SpeedSpec, model=candidate, baseline_model=reference, dataset=dataset, **timing),
            load_test=self._load_test(reference, candidate, dataset, recording),
            **self._given(GATING),
        )
        return ChainEnds(candidate, verdict)

    def _export(self, examples: Any) -> tuple[Any, Any]:
        """Return the model as its framework runs it, and the same in float in the candidate's format."""
        shared = {"dataset": examples, **self._given(["signature", "ignore"])}
        exported = self._step(
            "export",
            ExportSpec,
            format="native",
            headed_for=self._options.get("format"),
            **self._given(["model", "weights"]),
            **shared,
        )
        is_pytorch = names_function(model := str(self._options["model"])) or model.endswith(".pt2")
        target = self._options.get("format", "native" if is_pytorch and "candidate" in self._options else "auto")
        return exported, self._step("export_float", ExportSpec, model=exported, format=target, **shared)

    def _prepare_data(self, model: Any) -> tuple[Any, Any, Any]:
        """Return the evaluation data, any tuning data and any unlabelled data, which may be the evaluation data too."""
        dataset, tuning = self._prepare_dataset(model) if "dataset" in self._options else (None, None)
        if "unlabelled" not in self._options:
            return dataset, tuning, None
        if dataset is None:
            arguments = self._given([*PREPARING, "task"])
        else:
            names = [name for name in PREPARING_THE_POOL if not name.startswith("label_")]
            arguments = {"like": dataset, **self._given(names + ["metadata"] * ("group_by" in self._options))}
        arguments |= {"source": self._options["unlabelled"], "model": model, "without_labels": True}
        unlabelled = self._step("prepare_unlabelled", DatasetSpec, **arguments)
        return unlabelled if dataset is None else dataset, tuning, unlabelled

    def _prepare_dataset(self, model: Any) -> tuple[Any, Any]:
        """Return the evaluation data, and the tuning data if there may be a repair."""
        arguments = {"source": self._options["dataset"], "model": model, **self._given([*PREPARING, "task"])}
        if "repair" not in self._options:
            return self._step("prepare_dataset", DatasetSpec, **arguments), None
        arguments |= self._given(["seed", "tuning_share", "group_by"])
        return (
            self._step("prepare_dataset", DatasetSpec, split="evaluation", **arguments),
            self._step("prepare_tuning", DatasetSpec, split="tuning", **arguments),
        )

    def _sample_calibration(self, dataset: Any, unlabelled: Any) -> Any:
        if "calibration" in self._options:
            pool = {"dataset": self._options["calibration"], "like": dataset, "exclude": dataset}
            pool |= self._given(PREPARING_THE_POOL)
        elif "candidate" in self._options or (
            str(self._options.get("mode")) in _MODES_WITHOUT_CALIBRATION and "repair" not in self._options
        ):
            return None
        else:
            pool = {
                "dataset": dataset if unlabelled is None else unlabelled,
                "set_aside": True,
                **self._given(["group_by"]),
            }
        return self._step(
            "sample_calibration",
            SampleSpec,
            count=self._options.get("calibration_count", DEFAULT_CALIBRATION_COUNT),
            allow_fewer=None if "calibration_count" in self._options else True,
            **pool,
            **self._given(["seed"]),
        )

    def _take_candidate(self) -> Any:
        if "candidate" not in self._options:
            return None
        arguments = {"model": self._options["candidate"], **self._given(["signature"])}
        return self._step("quantize", QuantizeSpec, already_quantized=True, **arguments)

    def _quantize(self, exported: Any, calibration: Any, tuning: Any) -> Any:
        arguments = {"model": exported, "calibration": calibration, **self._given(QUANTIZING)}
        if tuning is None:
            return self._step("quantize", QuantizeSpec, already_quantized=False, **arguments)
        wanted = [*SEARCHING, *SCORING, *GATING, *FEEDING, *RUNNING_THE_CANDIDATE]
        arguments |= self._given(name for name in wanted if name in RepairSpec.model_fields)
        arguments["fail_if_rejected"] = False  # The gate judges the closest model, so that there is a report.
        return self._step("quantize", RepairSpec, dataset=tuning, **arguments)

    def _load_test(self, reference: Any, candidate: Any, dataset: Any, recording: Any) -> Any:
        if "requests" not in self._options:
            return None
        return self._step(
            "load_test",
            LoadTestSpec,
            model=candidate,
            baseline_model=reference,
            dataset=dataset,
            recording=recording,
            fail_if_invalid=False,
            **self._given(["requests", *LOADING, "kernels", "signature", "input_map"]),
            **self._given([] if _is_known(self._options.get("target")) else ["provider"]),  # It is the device's.
        )


def _is_for_a_language_model(options: Mapping[str, Any]) -> bool:
    """Such a chain has other steps, so in a DAG one of these must be a plain value."""
    task, model_format, mode, *files = (
        str(options.get(name)) for name in ("task", "format", "mode", "model", "candidate")
    )
    has_a_gguf = any(file.lower().endswith(GGUF.suffix) for file in files)
    return task == LANGUAGE_MODEL or model_format == GGUF.name or mode.upper() in GGUF_TYPES or has_a_gguf


def _run_for_a_language_model(step: Step, options: Mapping[str, Any]) -> ChainEnds:
    """Nothing is prepared or recorded, since `evaluate` runs both models on the text itself."""
    given, task = partial(_among, options), {"task": LANGUAGE_MODEL}
    reading = {**given(["dataset", "slice_by", "group_by", "max_tokens"]), **task}
    quantizing = given(["calibration", "mode", "format", "recipe"])
    searching = given(["tuning_share", "max_trials", "max_seconds"])
    used = {*reading, *quantizing, *searching, *GATING, "model", "candidate", "repair", "tokenizer", "threads"}
    if unused := [name for name in options if name not in used]:
        raise InputError(f"{unused[0]} does not apply to a language model; leave it out")
    is_beside_onnx = str(options.get("candidate")).lower().endswith(ONNX.suffix) or options.get("mode") == "int4"
    headed_for = options.get("format", ONNX.name if is_beside_onnx else None)
    exporting = {"format": "native", **task, **given(["ignore"])}
    reference = step("export", ExportSpec, headed_for=headed_for, **given(["model", "tokenizer"]), **exporting)
    if "candidate" in options:
        candidate = step("quantize", ExportSpec, model=options["candidate"], **exporting)
    elif "repair" in options:
        limits = given(name for name in GATING if name in RepairSpec.model_fields) | {"fail_if_rejected": False}
        searching = {"tuning_share": DEFAULT_TUNING_SHARE} | searching
        candidate = step("quantize", RepairSpec, model=reference, **quantizing, **reading, **searching, **limits)
    else:
        candidate = step("quantize", QuantizeSpec, model=reference, already_quantized=False, **quantizing)
    own = given(["ignore", *["calibration"] * ("candidate" in options)])
    verdict = step(
        "gate",
        GateSpec,
        evaluation=step("quality.evaluate", EvaluateSpec, reference=reference, candidate=candidate, **reading, **own),
        baseline_evaluation=step(
            "quality.compare_with_promoted",
            BaselineSpec,
            candidate=candidate,
            **reading,
            **given(NightSpec.model_fields),
        ),
        speed=step("speed", SpeedSpec, model=candidate, baseline_model=reference, **given(["dataset", "threads"])),
        **given(GATING),
    )
    return ChainEnds(candidate, verdict)


def _refuse_contradictions(options: Mapping[str, Any]) -> None:
    """Refuse an option that would otherwise do nothing, and leave the user believing that it did."""
    for names in (["model"], ["dataset", "unlabelled"]):
        if options.keys().isdisjoint(names):
            raise InputError(f"{names[0]} is required")
    needed_by = {
        "dataset": ["repair", "labels"],
        "unlabelled": LABELLING,
        "repair": ["tuning_share", *SEARCHING],
        "requests": LOADING,
    }
    about_quantizing = [
        "calibration",
        "calibration_count",
        "repair",
        "mode",
        "interface",
        "keep_float",
        "per_channel",
        "recipe",
    ]
    if _is_for_a_language_model(options):  # The text of someone else's importance matrix must not judge either.
        about_quantizing.remove("calibration")
    for excluding, names in {"candidate": about_quantizing, "repair": ["recipe"]}.items():
        if excluding in options and (given := [name for name in names if name in options]):
            raise InputError(f"give either {excluding} or {given[0]}")
    for needed, names in needed_by.items():
        if needed not in options and (given := [name for name in names if name in options]):
            raise InputError(f"{given[0]} needs {needed}")
    mode = options.get("mode")
    if options.get("target") == TFLITE_MICRO and _is_known(mode) and mode not in MODES_OF_TFLITE_MICRO:
        raise InputError(f"mode is {mode}, but TFLite Micro has kernels only for {' and '.join(MODES_OF_TFLITE_MICRO)}")
    if unmeasured := why_unmeasured(options, options):
        raise InputError(" ".join(unmeasured))


def why_unmeasured(limits: Collection[str], options: Mapping[str, Any]) -> tuple[str, str] | None:
    """Return a limit that no step would measure, and what it needs. A DAG's target may be of either kind."""
    target = options.get("target")
    may_be_micro = target == TFLITE_MICRO or (target is not None and not _is_known(target))
    may_be_a_device = target not in (None, TFLITE_MICRO)
    is_timed = may_be_a_device or (target is None and "requests" in options)
    a_timing = "a device as its target" if target else "requests, or a device as its target"
    needs = {
        "max_arena_bytes": (may_be_micro, "the target tflite-micro"),
        "max_memory_bytes": (may_be_a_device, "a device as its target"),
        "max_error_rate": ("requests" in options, "requests"),
        "max_latency_ratio": (target != TFLITE_MICRO, a_timing),
        **dict.fromkeys(_LIMITS_ON_LATENCY, (is_timed, a_timing)),
    }
    # A DAG's parameter for a limit may be empty, and so contradicts nothing.
    given = [name for name in needs if name in limits and (_is_known(options.get(name, 0)) or target is None)]
    return next(((name, f"needs {needs[name][1]}") for name in given if not needs[name][0]), None)


def _is_known(value: Any) -> bool:
    """Tell a plain value from a template, or from anything else that has its value only when a task runs."""
    return isinstance(value, str | int | float) and "{" not in str(value)
