"""The arguments of `rollback`."""

from typing import Annotated

from pydantic import Field

from airflow_plugin.core.options.spec import Role, Spec


class RollbackSpec(Spec):
    """Publish an earlier promoted model again, as the newest version."""

    COMMAND = "rollback"

    pipeline: Annotated[str, Role.AUTHOR] = Field(description="Whose model to roll back.")
    to_version: int | None = Field(None, description="Default: the model before the current one.")
    reason: str | None = Field(None, max_length=500, description="Why, for the list of versions.")
