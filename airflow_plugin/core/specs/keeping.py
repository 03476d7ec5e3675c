"""Arguments of the commands that decide what the store keeps and ships."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat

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


class RollbackSpec(Spec):
    """Publish an earlier promoted model again, as the newest version."""

    COMMAND = "rollback"

    pipeline: Annotated[str, Role.AUTHOR] = Field(description="Whose model to roll back.")
    to_version: int | None = Field(None, description="Default: the model before the current one.")


class PruneSpec(Spec):
    """Remove old artifacts that no promoted or retained result needs."""

    COMMAND = "prune"

    older_than_days: NonNegativeFloat = Field(description="Keep everything made or used more recently than this.")
    grace_hours: NonNegativeFloat = Field(
        24.0,
        description="Always keep what is newer than this, since a running pipeline may need it. Use 0 only when idle.",
    )
    dry_run: bool = Field(False, description="Only list what would be removed.")
