"""The chain itself: which stage follows which, and what each is given.

It never looks at a value beyond whether it is given, since in a DAG most are known only when a task runs.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from airflow_plugin.core.chain import options as groups
from airflow_plugin.core.environment.user_code import names_function
from airflow_plugin.core.specs.base import Spec
from airflow_plugin.core.specs.data import DatasetSpec, SampleSpec
from airflow_plugin.core.specs.judging import BaselineSpec, EvaluateSpec, GateSpec
from airflow_plugin.core.specs.models import ExportSpec, QuantizeSpec
from airflow_plugin.core.specs.recording import RecordSpec
from airflow_plugin.core.specs.repairing import RepairSpec
from airflow_plugin.core.specs.serving import LoadTestSpec
from airflow_plugin.core.wording.errors import InputError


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
    return _Chain(step, options).run()


class _Chain:
    def __init__(self, step: Step, options: Mapping[str, Any]) -> None:
        self._step, self._options = step, options

    def run(self) -> ChainEnds:
        # Usually the model tells the data its image size. A model that must be traced needs the data first.
        is_pytorch = names_function(str(self._options["model"]))
        if is_pytorch or "preprocess" in self._options:
            dataset, tuning = self._prepare_data(model=None)
            calibration = self._sample_calibration(dataset)
            exported, reference = self._export(examples=dataset if calibration is None else calibration)
        else:
            exported, reference = self._export(examples=None)
            dataset, tuning = self._prepare_data(model=reference)
            calibration = self._sample_calibration(dataset)
        # TensorFlow's converter has more modes for a SavedModel. PyTorch's would only make the reference once more.
        candidate = self._quantize(reference if is_pytorch else exported, calibration, tuning)
        recording, evaluation, baseline_evaluation = self._compare(reference, candidate, dataset)
        verdict = self._step(
            "gate",
            GateSpec,
            evaluation=evaluation,
            baseline_evaluation=baseline_evaluation,
            load_test=self._load_test(reference, candidate, dataset, recording),
            **self._given(groups.GATING),
        )
        return ChainEnds(candidate, verdict)

    def _given(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: self._options[name] for name in names if name in self._options}

    def _export(self, examples: Any) -> tuple[Any, Any]:
        """Return the model as its framework runs it, and the same in float in the candidate's format."""
        shared = {"dataset": examples, **self._given(["signature", "ignore"])}
        exported = self._step("export", ExportSpec, format="native", **self._given(["model", "weights"]), **shared)
        is_pytorch = names_function(model := str(self._options["model"])) or model.endswith(".pt2")
        target = self._options.get("format", "native" if is_pytorch and "candidate" in self._options else "auto")
        return exported, self._step("export_float", ExportSpec, model=exported, format=target, **shared)

    def _prepare_data(self, model: Any) -> tuple[Any, Any]:
        """Return the evaluation data, and the tuning data if there may be a repair."""
        arguments = {"source": self._options["dataset"], "model": model, **self._given(groups.PREPARING)}
        if "repair" not in self._options:
            return self._step("prepare_dataset", DatasetSpec, **arguments), None
        arguments |= self._given(["seed", "tuning_share", "group_by"])
        return (
            self._step("prepare_dataset", DatasetSpec, split="evaluation", **arguments),
            self._step("prepare_tuning", DatasetSpec, split="tuning", **arguments),
        )

    def _sample_calibration(self, dataset: Any) -> Any:
        if "calibration" not in self._options:
            return None
        return self._step(
            "sample_calibration",
            SampleSpec,
            dataset=self._options["calibration"],
            count=self._options.get("calibration_count", groups.DEFAULT_CALIBRATION_COUNT),
            allow_fewer=None if "calibration_count" in self._options else True,
            like=dataset,
            exclude=dataset,
            **self._given(["seed", *groups.PREPARING_THE_POOL]),
        )

    def _quantize(self, exported: Any, calibration: Any, tuning: Any) -> Any:
        if "candidate" in self._options:
            arguments = {"model": self._options["candidate"], **self._given(["signature"])}
            return self._step("quantize", QuantizeSpec, already_quantized=True, **arguments)
        arguments = {"model": exported, "calibration": calibration, **self._given(groups.QUANTIZING)}
        if tuning is None:
            return self._step("quantize", QuantizeSpec, already_quantized=False, **arguments)
        wanted = [*groups.SEARCHING, *groups.SCORING, *groups.GATING, *groups.RUNNING_THE_CANDIDATE]
        arguments |= self._given(name for name in wanted if name in RepairSpec.model_fields)
        arguments["fail_if_rejected"] = False  # The gate judges the closest model, so that there is a report.
        return self._step("quantize", RepairSpec, dataset=tuning, **arguments)

    def _compare(self, reference: Any, candidate: Any, dataset: Any) -> tuple[Any, Any, Any]:
        """Return the candidate's recording, and its evaluations against the reference and the promoted model."""
        recording = {"dataset": dataset, **self._given(groups.RECORDING)}
        expected = self._step("quality.record_reference", RecordSpec, model=reference, **recording)
        recording |= self._given(groups.RUNNING_THE_CANDIDATE)
        actual = self._step("quality.record_candidate", RecordSpec, model=candidate, **recording)
        compared = {"candidate": actual, "dataset": dataset}
        scoring, task = self._given(groups.SCORING), self._given(BaselineSpec.model_fields.keys() - compared.keys())
        return (
            actual,
            self._step("quality.evaluate", EvaluateSpec, reference=expected, **compared, **scoring),
            self._step("quality.compare_with_promoted", BaselineSpec, **compared, **task),
        )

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
            **self._given(["requests", *groups.LOADING, "kernels", "provider", "signature", "input_map"]),
        )


def _refuse_contradictions(options: Mapping[str, Any]) -> None:
    """Refuse an option that would otherwise do nothing, and leave the user believing that it did."""
    for name in ("model", "dataset"):
        if name not in options:
            raise InputError(f"{name} is required")
    needed_by = {
        "repair": ["tuning_share", *groups.SEARCHING],
        "calibration": ["repair", "calibration_count"],
        "requests": [*groups.LOADING, *groups.LIMITS_ON_LATENCY],
    }
    about_quantizing = ["calibration", "repair", "mode", "interface", "keep_float", "per_channel", "recipe"]
    for excluding, names in {"candidate": about_quantizing, "repair": ["recipe"]}.items():
        if excluding in options and (given := [name for name in names if name in options]):
            raise InputError(f"give either {excluding} or {given[0]}")
    for needed, names in needed_by.items():
        if needed not in options and (given := [name for name in names if name in options]):
            raise InputError(f"{given[0]} needs {needed}")
