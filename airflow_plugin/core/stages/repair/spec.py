"""The arguments of `repair`."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from airflow_plugin.core.base.values import Json
from airflow_plugin.core.documents.repair import RepairSummary
from airflow_plugin.core.options.limits import Share
from airflow_plugin.core.options.models import (
    QuantizingSpec,
)
from airflow_plugin.core.options.scoring import ContextSpec, NightSpec
from airflow_plugin.core.options.spec import Input, Role, Spec
from airflow_plugin.core.stages.gate.spec import GateSpec
from airflow_plugin.core.stages.gate.trial_spec import TrialSpec


class RepairSwitch(Spec):
    enabled: Annotated[bool, Role.TUNING] = Field(
        True, description="Turn it off to only quantise, as QuantizeModelOperator does, with no need for dataset."
    )


class RepairSpec(RepairSwitch, QuantizingSpec, TrialSpec, ContextSpec, NightSpec):
    """Search for the cheapest quantised model that stays within the gate's budgets."""

    COMMAND = "repair"
    REVISION = 10
    LIBRARIES = (*QuantizingSpec.LIBRARIES, "scipy")

    model: Input = Field(description="A float model.")
    dataset: Input = Field(description="The tuning data. It must share no sample with the gate's evaluation.")
    tuning_share: Annotated[Share, Field(gt=0, le=1)] | None = Field(
        None,
        description="For a language model: the share of dataset to tune on, which then does not judge. Default: all.",
    )
    integer_only: bool = Field(False, description="Leave no operator in float, as an NPU or a microcontroller needs.")
    allow_int16: bool = Field(True, description="Try 16-bit activations, which are small, but slow on a CPU.")
    max_trials: PositiveInt = Field(30, description="Most models to measure on all of the tuning data.")
    max_seconds: PositiveFloat = Field(3600, description="The time after which nothing new is tried.")
    fail_if_rejected: Annotated[bool, Role.TUNING] = Field(
        True, description="Fail if nothing fits. Turn it off to let the gate judge the closest trial."
    )

    def allows_mode(self, mode: str) -> bool:
        if self.keep_float and mode != "int8":  # No other mode can leave those layers as they are.
            return False
        return not self.why_interface_rules_out(mode) and (self.allow_int16 or mode != "int16")

    def gate(self) -> GateSpec:
        return super().gate().model_copy(update={"max_float_operators": 0} if self.integer_only else {})

    def deciding_settings(self) -> Json:
        # The night only tells where to find an earlier recipe. With the same inputs, last night's result still holds.
        settings = super().deciding_settings()
        return {name: value for name, value in settings.items() if name not in NightSpec.model_fields}

    def is_unfit_to_ship(self, summary: Json) -> bool:
        return not summary["within_budget"]

    def failure_message(self, summary: Json) -> str | None:
        repair = RepairSummary.model_validate(summary)
        return None if repair.within_budget or not self.fail_if_rejected else repair.reason
