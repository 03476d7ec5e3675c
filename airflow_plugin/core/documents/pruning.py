"""What `prune` tells of its work. It stores no file."""

from airflow_plugin.core.documents.base import Summary


class PruneSummary(Summary):
    dry_run: bool
    removed: int
    kept: int
    abandoned: int
    """Folders of work that was never finished."""
    freed_bytes: int
    uris: list[str]
    """The first 1,000 artifacts that were removed."""
