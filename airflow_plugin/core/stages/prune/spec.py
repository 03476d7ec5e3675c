"""The arguments of `prune`."""

from pydantic import Field, NonNegativeFloat

from airflow_plugin.core.options.spec import Spec


class PruneSpec(Spec):
    """Remove old artifacts that no promoted or retained result needs."""

    COMMAND = "prune"

    older_than_days: NonNegativeFloat = Field(description="Keep everything made or used more recently than this.")
    grace_hours: NonNegativeFloat = Field(
        24.0,
        description="Always keep what is newer than this, since a running pipeline may need it. Use 0 only when idle.",
    )
    dry_run: bool = Field(False, description="Only list what would be removed.")
