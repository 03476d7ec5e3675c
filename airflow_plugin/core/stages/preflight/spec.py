"""The arguments of `preflight`."""

from pydantic import Field

from airflow_plugin.core.base.values import Json
from airflow_plugin.core.options.spec import Input, OptionalInput
from airflow_plugin.core.stages.evaluate.spec import EvaluateSpec
from airflow_plugin.core.stages.gate.spec import ModelLimits
from airflow_plugin.core.stages.gate.trial_spec import TrialSpec
from airflow_plugin.core.stages.record.spec import RecordSpec

_NEED_NO_SAMPLES = (
    "max_size_bytes",
    "max_size_ratio",
    "max_float_operators",
    "max_arena_bytes",
    "confidence",
    "fail_on",
)


class PreflightSpec(TrialSpec):
    """Record, evaluate and judge a few samples, and refuse a model, labels or a limit that could give no verdict."""

    COMMAND = "preflight"
    KIND = "preflight"
    LIBRARIES = (*RecordSpec.LIBRARIES, "scipy")

    model: Input = Field(description="The float model.")
    dataset: Input = Field(description="The samples that will be judged.")
    candidate: OptionalInput = Field(None, description="The quantised model, if there is one already.")
    is_unlabelled: bool | None = Field(
        None, description="The samples have no labels, and disagreements bound the drop."
    )
    output_map: dict[str, str] | None = Field(None, description=EvaluateSpec.model_fields["output_map"].description)

    def deciding_settings(self) -> Json:
        """Only the figure that a limit is about counts here, so another budget does not open the models again."""
        settings = super().deciding_settings()
        limits = {name: settings.pop(name) for name in ModelLimits.model_fields if name in settings}
        figures = {name: sorted(limit) if isinstance(limit, dict) else None for name, limit in limits.items()}
        return settings | {name: names for name, names in figures.items() if name not in _NEED_NO_SAMPLES}

    def evaluation(self) -> EvaluateSpec:
        more = {"output_map": self.output_map if self.candidate else None, "unlabelled": self.is_unlabelled and "trial"}
        return super().evaluation().model_copy(update=more)
