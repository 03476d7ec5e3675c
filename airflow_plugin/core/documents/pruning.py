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
    """All that a dry run would remove, or the first 1,000 of what was removed. The artifacts come first."""
