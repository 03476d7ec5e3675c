"""The arguments of `promote`."""

from typing import Annotated

from pydantic import Field

from airflow_plugin.core.options.spec import NAME_PATTERN, Input, Role, Spec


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
