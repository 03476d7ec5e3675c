"""The options of a check, and which of them each stage takes. `chain.py` hands them on."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import Field, PositiveInt
from pydantic.fields import FieldInfo

from airflow_plugin.core.base.errors import InputError, did_you_mean
from airflow_plugin.core.options.models import FeedingSpec, RuntimeSpec
from airflow_plugin.core.options.scoring import NightSpec, ScoringSpec
from airflow_plugin.core.options.source import SourceSpec
from airflow_plugin.core.options.spec import Input, OptionalInput, Spec
from airflow_plugin.core.stages.dataset.spec import DatasetSpec
from airflow_plugin.core.stages.evaluate.spec import EvaluateSpec
from airflow_plugin.core.stages.gate.spec import GateSpec
from airflow_plugin.core.stages.load_test.spec import LoadTestSpec
from airflow_plugin.core.stages.quantize.spec import QuantizeSpec
from airflow_plugin.core.stages.record.spec import RecordSpec
from airflow_plugin.core.stages.repair.spec import RepairSpec

DEFAULT_CALIBRATION_COUNT = 200


class _OwnOptions(Spec):
    model: Input = Field(
        description="The float model: a file, hf://ORG/NAME, an MLflow URI, or a PyTorch module:function."
    )
    dataset: OptionalInput = Field(None, description="The samples that both models are judged on.")
    unlabelled: OptionalInput = Field(
        None,
        description="Samples with no labels, beside dataset or in its place. Disagreements on them bound the drop.",
    )
    calibration: OptionalInput = Field(
        None,
        description="Other samples to calibrate on. Default: a part of the data, which then does not judge.",
    )
    candidate: OptionalInput = Field(None, description="Or a model that is quantised already.")
    repair: bool = Field(
        False, description="Search for a model within the limits, on a part of the dataset. The rest then judges it."
    )
    calibration_count: PositiveInt | None = Field(
        None, description=f"Samples to calibrate on. Default: {DEFAULT_CALIBRATION_COUNT}, or all if there are fewer."
    )
    seed: int = Field(0, description="Another seed picks other calibration samples, and splits the dataset otherwise.")
    requests: PositiveInt | None = Field(
        None, description="Also serve the model, and measure its latency with this many requests."
    )
    ignore: list[str] | None = Field(None, description="Default checks and warnings of any stage to turn off.")


PREPARING = [name for name in SourceSpec.model_fields if name != "like"]
PREPARING_THE_POOL = [
    "label_offset", "image_feature", "label_feature", "columns", "preprocess", "skip_bad_images", "workers",
]  # fmt: skip
"""The pool gets the rest of its preprocessing from the prepared dataset. Labels in files of their own are not its."""
QUANTIZING = [
    name for name in QuantizeSpec.model_fields if name not in ("model", "calibration", "weights", "already_quantized")
]
SEARCHING = ["integer_only", "allow_int16", "max_trials", "max_seconds"]
FEEDING = [*FeedingSpec.model_fields]
RECORDING = ["workers", "threads", *FEEDING, "ignore"]
RUNNING_THE_CANDIDATE = [*RuntimeSpec.model_fields]
SCORING = [*ScoringSpec.model_fields, "output_map", "ignore"]
LABELLING = ["to_label", "labelled"]
LOADING = ["concurrency", "server", "protocol"]
GATING = ["limits", *GateSpec.limit_names(), *NightSpec.model_fields, "fail_if_rejected"]
_LIMITS_ON_AN_NPU = ("max_npu_cycles", "max_sram_kib", "max_flash_kib", "max_cpu_operators")
_ONLY_IN_THE_GATE = (*_LIMITS_ON_AN_NPU, "min_samples_per_second", "min_throughput_ratio")
"""A check compiles nothing, and its limits on latency say what those on throughput would. A limits file takes these."""


def _fields(spec_class: type[Spec], names: list[str]) -> dict[str, FieldInfo]:
    return {name: spec_class.model_fields[name] for name in names if name not in _OwnOptions.model_fields}


OPTIONS_BY_STAGE = {
    "check": _OwnOptions.model_fields,
    "dataset": _fields(DatasetSpec, PREPARING),
    "quantize": _fields(QuantizeSpec, ["weights", *QUANTIZING]),
    "repair": _fields(DatasetSpec, ["tuning_share"]) | _fields(RepairSpec, SEARCHING),
    "record": _fields(RecordSpec, ["threads", "batch_size", "padding", "pooling", *RUNNING_THE_CANDIDATE]),
    "evaluate": _fields(EvaluateSpec, [*SCORING, *LABELLING]),
    "load-test": _fields(LoadTestSpec, LOADING),
    "gate": _fields(GateSpec, [name for name in GATING if name not in _ONLY_IN_THE_GATE]),
}
OPTIONS = {name: field for fields in OPTIONS_BY_STAGE.values() for name, field in fields.items()}
_OPTIONS_BY_ARGUMENT = {
    "prepare_dataset": {"source": "dataset"},
    "prepare_tuning": {"source": "dataset"},
    "prepare_unlabelled": {"source": "unlabelled"},
    "sample_calibration": {"dataset": "calibration", "count": "calibration_count"},
}
"""For each step: the arguments that the user knows under another name."""


def option_names(step: str, options: Mapping[str, Any]) -> Mapping[str, str]:
    return (
        {"model": "candidate"} if step == "quantize" and "candidate" in options else _OPTIONS_BY_ARGUMENT.get(step, {})
    )


def refuse_unknown_options(names: Iterable[str]) -> None:
    for name in names:
        if name not in OPTIONS:
            raise InputError(f'"{name}" is no option of check{did_you_mean(name, OPTIONS)}')
