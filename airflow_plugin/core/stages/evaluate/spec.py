"""The arguments of `evaluate`."""

from typing import Annotated

from pydantic import Field

from airflow_plugin.core.options.limits import ignorable_in
from airflow_plugin.core.options.scoring import ScoringSpec
from airflow_plugin.core.options.spec import Input, OptionalInput


class EvaluateSpec(ScoringSpec):
    """Compare a candidate's recording with a reference's."""

    COMMAND = "evaluate"
    KIND = "evaluation"
    REVISION = 8
    LIBRARIES = ("numpy", "scipy", "pillow")

    reference: Input = Field(description="The float model's recording, or an .npz or .tfrec of outputs.")
    candidate: Input = Field(description="The quantised model's recording, or outputs captured on a device.")
    dataset: OptionalInput = Field(
        None,
        description="What both ran on. It gives labels, thumbnails, and the samples shared with the calibration set.",
    )
    calibration: OptionalInput = Field(None, description="The calibration set of a model quantised elsewhere.")
    output_map: dict[str, str] | None = Field(
        None, description="Which outputs correspond, as REFERENCE=CANDIDATE, where names do not tell."
    )
    ignore: Annotated[list[str] | None, ignorable_in("evaluate")] = Field(
        None,
        description="identical_samples counts every copy of a sample, and calibration_overlap the samples that were "
        "calibrated on. different_data accepts a dataset that is not what was recorded.",
    )
