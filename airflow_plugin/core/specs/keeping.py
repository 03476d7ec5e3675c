"""Arguments of the commands that decide what the store keeps, ships and tells others of."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat, model_validator

from airflow_plugin.core.specs.base import NAME_PATTERN, Input, Role, Spec


class PromoteSpec(Spec):
    """Publish a model that passed as a pipeline's next numbered version."""

    COMMAND = "promote"

    model: Input = Field(description="The model that the verdict is about.")
    verdict: Input = Field(description="The gate's result.")
    pipeline: Annotated[str | None, Role.AUTHOR] = Field(
        None, pattern=NAME_PATTERN, description="Whose versions to add to. Default: the verdict's pipeline."
    )
    allow_looser_gate: Annotated[bool | None, Role.AUTHOR] = Field(
        None, description="Also publish a model that passed only because a run's parameters loosened the gate."
    )
    reinstate: Annotated[bool | None, Role.AUTHOR] = Field(
        None, description="Publish it although a model from the same float model was rolled back."
    )


class RollbackSpec(Spec):
    """Publish an earlier promoted model again, as the newest version."""

    COMMAND = "rollback"

    pipeline: Annotated[str, Role.AUTHOR] = Field(description="Whose model to roll back.")
    to_version: int | None = Field(None, description="Default: the model before the current one.")


class MlflowSpec(Spec):
    """Log a verdict's figures, report and model to an MLflow run."""

    COMMAND = "log-to-mlflow"

    verdict: Input = Field(description="The gate's result.")
    experiment: Annotated[str | None, Role.AUTHOR] = Field(
        None, description="The experiment that gets a new run. Default: the verdict's pipeline, or quantgate."
    )
    mlflow_run_id: Annotated[str | None, Role.AUTHOR] = Field(
        None, description="Log to this run instead, such as the one that trained the model."
    )

    @model_validator(mode="after")
    def _one_destination(self) -> Self:
        if self.experiment and self.mlflow_run_id:
            raise ValueError("give either experiment or mlflow_run_id")
        return self


class PruneSpec(Spec):
    """Remove old artifacts that no promoted or retained result needs."""

    COMMAND = "prune"

    older_than_days: NonNegativeFloat = Field(description="Keep everything made or used more recently than this.")
    grace_hours: NonNegativeFloat = Field(
        24.0,
        description="Always keep what is newer than this, since a running pipeline may need it. Use 0 only when idle.",
    )
    dry_run: bool = Field(False, description="Only list what would be removed.")
