"""The arguments of `gate`."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from airflow_plugin.core.base.values import Json
from airflow_plugin.core.documents import check as codes
from airflow_plugin.core.documents.verdict import VerdictSummary
from airflow_plugin.core.options.limits import (
    Budget,
    LargestShare,
    RelativeBudget,
    SmallestShare,
    codes_among,
    for_all_or_by_output,
    ignorable_in,
)
from airflow_plugin.core.options.scoring import NightSpec
from airflow_plugin.core.options.spec import OptionalInput, Role, Spec

DEFAULT_MAX_ACCURACY_DROP = 0.01
_OutputLimit = float | dict[str, float] | None
_BY_OUTPUT = "For each output: NAME=X,NAME=X, with * for the rest."


class ModelLimits(Spec):
    """The limits on a model's quality and size, which the gate checks and a repair aims for."""

    limits: Annotated[str | None, Role.INPUT, Role.AUTHOR] = Field(
        None,
        description="A TOML file of the gate's limits. An argument replaces its limit on the same figure.",
    )
    max_accuracy_drop: LargestShare | None = Field(
        None,
        description="Largest drop in the main metric: 0.01 or 1% is one point of a top-1 or a word error rate, "
        "and else 1% of the reference's value. Default: 1%, unless another budget names that metric.",
    )
    min_relative_accuracy: SmallestShare | None = Field(
        None, description="Share of the reference's main metric to keep: 99%."
    )
    max_drop: dict[str, Budget] | None = Field(
        None,
        description="Largest drop of each metric, as NAME=X, in its own unit. For an error, % is of the reference's.",
    )
    max_relative_drop: dict[str, RelativeBudget] | None = Field(
        None, description="Largest drop of each metric, as a share of the reference's value: NAME=2%."
    )
    max_slice_drop: Budget | None = Field(
        None,
        description="Fail if any slice's main metric is shown to fall by more, written as for max_drop. Default: 20%.",
    )
    max_class_drop: LargestShare | None = Field(
        None,
        description="Fail if any class's recall or own main metric is shown to fall by more, or the error in one of a "
        "regression's values to rise by that share. Default: 20%, or less for a weak class.",
    )
    max_metric_drop: NonNegativeFloat | None = Field(None, description="Largest drop in the mean of your own metric.")
    confidence: float = Field(0.95, ge=0.5, lt=1, description="Level of the two-sided intervals.")
    fail_on: Annotated[list[str] | None, codes_among(codes.FINDINGS | codes.WARNINGS)] = Field(
        None, description="Findings and warnings that fail the verdict, by their codes."
    )
    min_reference_accuracy: SmallestShare | None = Field(
        None, description="Lowest main metric of the reference. Default: clearly above chance."
    )
    min_agreement: SmallestShare | None = Field(None, description="Lowest share of samples with the same top class.")
    max_absolute_error: Annotated[_OutputLimit, for_all_or_by_output(ge=0)] = Field(
        None, description=f"Largest error in any output. {_BY_OUTPUT}"
    )
    max_mean_absolute_error: Annotated[_OutputLimit, for_all_or_by_output(ge=0)] = Field(
        None, description=f"Largest mean error of any output. {_BY_OUTPUT}"
    )
    min_sqnr_db: Annotated[_OutputLimit, for_all_or_by_output()] = Field(
        None, description=f"Lowest signal to quantisation noise ratio of any output. {_BY_OUTPUT}"
    )
    min_cosine: Annotated[_OutputLimit, for_all_or_by_output(ge=-1, le=1)] = Field(
        None,
        description=f"Lowest cosine similarity of any output, pooled over all samples, so one may be far lower. "
        f"{_BY_OUTPUT}",
    )
    max_size_bytes: NonNegativeInt | None = Field(None, description="Largest size of the candidate.")
    max_size_ratio: PositiveFloat | None = Field(None, description="Largest size as a share of the reference's.")
    max_float_operators: NonNegativeInt | None = Field(None, description="Most operators left in float.")
    max_arena_bytes: PositiveInt | None = Field(None, description="Largest arena on the target tflite-micro.")


class GateSpec(ModelLimits, NightSpec):
    """Decide whether the candidate may ship, and write the report."""

    COMMAND = "gate"
    KIND = "verdict"
    REVISION = 5
    LIBRARIES = ("numpy", "scipy")
    OUTPUT_SUFFIXES = (".html", ".md", ".xml", ".json")

    evaluation: OptionalInput = Field(None, description="The candidate against its float reference.")
    load_test: OptionalInput = Field(None, description="The candidate's load test.")
    speed: OptionalInput = Field(None, description="The candidate's timing beside the float model's.")
    compilation: OptionalInput = Field(None, description="The candidate's NPU estimates.")
    baseline_evaluation: OptionalInput = Field(None, description="The candidate against the last promoted model.")
    max_baseline_drop: LargestShare | None = Field(
        None,
        description="As max_accuracy_drop, but from the promoted model. "
        "Default: fail only if the candidate is shown to be worse than that by more than the main metric's budget.",
    )
    allow_inconclusive: bool = Field(False, description="Let an inconclusive verdict succeed, and be promoted.")
    ignore: Annotated[list[str] | None, ignorable_in("gate")] = Field(
        None, description="Default checks and warnings to turn off, by their codes."
    )
    max_p50_ms: PositiveFloat | None = Field(
        None, description="Highest median latency: on the device, if the target is one, and else in the load test."
    )
    max_p99_ms: PositiveFloat | None = Field(None, description="Highest 99th percentile latency.")
    min_samples_per_second: PositiveFloat | None = Field(None, description="Lowest throughput.")
    max_memory_bytes: PositiveInt | None = Field(None, description="Highest peak memory of the process on a device.")
    max_error_rate: LargestShare | None = Field(None, description="Highest share of failed requests. Default: 0.")
    max_latency_ratio: PositiveFloat | None = Field(
        None, description="Highest median latency, divided by the float model's: in the load test if that has both."
    )
    min_throughput_ratio: PositiveFloat | None = Field(
        None, description="Lowest throughput, divided by the baseline's."
    )
    max_npu_cycles: NonNegativeInt | None = Field(None, description="Most estimated cycles per inference.")
    max_sram_kib: NonNegativeFloat | None = Field(None, description="Most estimated SRAM.")
    max_flash_kib: NonNegativeFloat | None = Field(None, description="Most estimated flash, or DRAM in its place.")
    max_cpu_operators: NonNegativeInt | None = Field(
        None, description="Most operators that fall back from the NPU. Default: 0."
    )
    fail_if_rejected: bool = Field(
        True,
        description="Fail if the verdict is not accepted. Turn it off where a later task compares several verdicts.",
    )

    @model_validator(mode="after")
    def _require_an_input(self) -> Self:
        if not (self.evaluation or self.load_test or self.compilation):
            raise ValueError("give at least one of evaluation, load_test and compilation")
        return self

    @model_validator(mode="after")
    def _ignore_only_what_is_not_asked_for(self) -> Self:
        limits = [name for name in codes.DEFAULT_BUDGETS if getattr(self, name) is not None]
        asked_for = {*(self.fail_on or ()), *limits}
        if both := sorted(asked_for.intersection(self.ignore or ())):
            raise ValueError(f"{both[0]} is both asked for and in ignore; leave one out")
        return self

    @classmethod
    def limit_names(cls) -> list[str]:
        """Return the arguments that can change what the verdict is."""
        others = {*cls.arguments_with(Role.INPUT), "pipeline", "date", "fail_if_rejected"}
        return [name for name in cls.model_fields if name not in others]

    def ignores(self, code: str) -> bool:
        return code in (self.ignore or ())

    def is_reusable(self) -> bool:
        return False

    def failure_message(self, summary: Json) -> str | None:
        verdict = VerdictSummary.model_validate(summary)
        if verdict.accepted or not self.fail_if_rejected:
            return None
        return f"verdict {verdict.verdict}: {verdict.reason}"
