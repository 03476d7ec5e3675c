"""The arguments of a stage that records, evaluates and judges models itself, ahead of the gate."""

from typing import Annotated

from pydantic import Field

from airflow_plugin.core.documents import check as codes
from airflow_plugin.core.options.limits import ignorable_in
from airflow_plugin.core.options.models import FeedingSpec, RuntimeSpec
from airflow_plugin.core.options.scoring import ScoringSpec
from airflow_plugin.core.stages.evaluate.spec import EvaluateSpec
from airflow_plugin.core.stages.gate.spec import GateSpec, ModelLimits


class TrialSpec(RuntimeSpec, FeedingSpec, ScoringSpec, ModelLimits):
    ignore: Annotated[list[str] | None, ignorable_in("evaluate", "gate")] = Field(
        None, description="Default checks to turn off, by their codes, as in evaluate and gate."
    )

    def evaluation(self) -> EvaluateSpec:
        """Return the arguments by which a model is compared with the float model."""
        arguments = self.model_dump(include={*ScoringSpec.model_fields, "ignore"})
        return EvaluateSpec.build({"reference": "float", "candidate": "trial", **arguments})

    def gate(self) -> GateSpec:
        """Return the arguments by which it is judged."""
        limits = self.model_dump(include={*ModelLimits.model_fields, "ignore"})
        limits["fail_on"] = [code for code in self.fail_on or () if code not in codes.ABOUT_THE_DATA]
        return GateSpec.build({"evaluation": "trial", **limits})
