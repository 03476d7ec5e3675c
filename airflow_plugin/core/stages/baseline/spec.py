"""The arguments of `baseline`."""

from pydantic import Field

from airflow_plugin.core.options.models import DELEGATE_HELP, DELEGATE_OPTIONS_HELP, Delegate, DelegateOptions
from airflow_plugin.core.options.scoring import NightSpec, ScoringSpec
from airflow_plugin.core.options.spec import Input


class BaselineSpec(ScoringSpec, NightSpec):
    """Compare the candidate with the last promoted model, on tonight's data."""

    COMMAND = "baseline"

    candidate: Input = Field(description="The candidate's recording.")
    dataset: Input = Field(description="The dataset that the candidate was recorded on.")
    delegate: Delegate = Field(None, description=DELEGATE_HELP)
    delegate_options: DelegateOptions = Field(None, description=DELEGATE_OPTIONS_HELP)
