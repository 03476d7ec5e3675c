"""The arguments of `evaluate`."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from airflow_plugin.core.base.tools import LLAMA_CPP
from airflow_plugin.core.documents.model import LANGUAGE_MODEL
from airflow_plugin.core.options.limits import ignorable_in
from airflow_plugin.core.options.scoring import ContextSpec, ScoringSpec
from airflow_plugin.core.options.spec import NAME_PATTERN, Input, OptionalInput, Role


class EvaluateSpec(ScoringSpec, ContextSpec):
    """Compare a candidate's recording with a reference's."""

    COMMAND = "evaluate"
    KIND = "evaluation"
    REVISION = 11
    LIBRARIES = ("numpy", "scipy", "pillow")
    TOOLS = (LLAMA_CPP,)

    reference: Input = Field(
        description="The float model's recording, an .npz or .tfrec of outputs, or a file of transcripts. "
        "For a language model, that model itself, or the samples that lm-evaluation-harness logged."
    )
    candidate: Input = Field(description="The quantised model's recording, or outputs captured on a device.")
    dataset: OptionalInput = Field(
        None,
        description="What both ran on. It gives labels, thumbnails, and the samples shared with the calibration set.",
    )
    calibration: OptionalInput = Field(None, description="The calibration set of a model quantised elsewhere.")
    on_host: OptionalInput = Field(
        None,
        description="Where candidate was recorded on a target: the same model's recording without one. "
        "Default: it is made, if the model runs here.",
    )
    unlabelled: OptionalInput = Field(
        None, description="Samples with no labels, on which the models' disagreements bound the drop."
    )
    unlabelled_reference: OptionalInput = Field(
        None, description="The float model's recording of those. Without it, reference and candidate are of those."
    )
    unlabelled_candidate: OptionalInput = Field(None, description="The quantised model's recording of those.")
    to_label: Annotated[str | None, Role.AUTHOR, Role.TUNING] = Field(
        None,
        pattern=r"(?i)\.csv$",
        description="Write the disagreements that have no label to this .csv, and a page to label them on beside it.",
    )
    labelled: OptionalInput = Field(None, description="That list with labels filled in, or a folder of such lists.")
    pipeline: Annotated[str | None, Role.AUTHOR, Role.TUNING] = Field(
        None,
        pattern=NAME_PATTERN,
        description="Whose remembered labels to use. In a task, the default is the DAG's id.",
    )
    output_map: dict[str, str] | None = Field(
        None, description="Which outputs correspond, as REFERENCE=CANDIDATE, where names do not tell."
    )
    ignore: Annotated[list[str] | None, ignorable_in("evaluate")] = Field(
        None,
        description="identical_samples counts every copy of a sample, and calibration_overlap the samples that were "
        "calibrated on. different_data accepts a dataset that is not what was recorded.",
    )

    @model_validator(mode="after")
    def _both_recordings_or_none(self) -> Self:
        if bool(self.unlabelled_reference) != bool(self.unlabelled_candidate):
            raise ValueError("give both unlabelled_reference and unlabelled_candidate, or neither")
        return self

    def models_that_it_runs(self) -> tuple[str, ...]:
        return ("reference", "candidate") if self.task == LANGUAGE_MODEL else ()

    @property
    def counts_disagreements(self) -> bool:
        return bool(self.unlabelled or self.unlabelled_reference or self.to_label or self.labelled)
