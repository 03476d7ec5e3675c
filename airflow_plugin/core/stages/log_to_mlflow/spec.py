"""The arguments of `log-to-mlflow`."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from airflow_plugin.core.options.spec import Input, Role, Spec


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
