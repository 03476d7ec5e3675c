"""The arguments of `baseline`."""

from pydantic import Field

from airflow_plugin.core.options.models import TargetSpec
from airflow_plugin.core.options.scoring import ContextSpec, NightSpec, ScoringSpec
from airflow_plugin.core.options.spec import Input


class BaselineSpec(TargetSpec, ScoringSpec, ContextSpec, NightSpec):
    """Compare the candidate with the last promoted model, on tonight's data."""

    COMMAND = "baseline"

    candidate: Input = Field(description="The candidate's recording, or a stored language model itself.")
    dataset: Input = Field(description="The dataset that the candidate was recorded on.")
