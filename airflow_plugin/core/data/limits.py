"""Limits on what a file may claim. They lie far above real use, and turn a damaged file into a quick refusal."""

from pathlib import Path

from airflow_plugin.core.wording.errors import InputError

MAX_RECORD_BYTES = 256 << 20
MAX_IMAGE_PIXELS = 150_000_000
MIN_EXPANSION_LIMIT_BYTES = 2 << 30
MAX_EXPANSION = 200
MAX_COLUMN_CHARACTERS = 100
"""A table's column of longer texts is a model's input or a comment, and is not kept to slice by."""
BLOCK_BYTES = 4 << 20
"""About how much is read at a time."""


def check_expansion(path: Path, size: int) -> None:
    """Refuse a compressed file that expands to `size` bytes, if that is both huge and far beyond its own size."""
    if size > MIN_EXPANSION_LIMIT_BYTES and size > MAX_EXPANSION * path.stat().st_size:
        raise InputError(
            f"{path} expands to more than {MIN_EXPANSION_LIMIT_BYTES >> 20:,} MiB and {MAX_EXPANSION} times "
            "its size; if that is right, save it uncompressed"
        )


def check_record_size(where: object, size: int) -> None:
    if size > MAX_RECORD_BYTES:
        raise InputError(f"{where} claims {size:,} bytes for one sample; the limit is {MAX_RECORD_BYTES:,}")


def rows_per_block(row_bytes: int) -> int:
    """Return how many samples of this size to read at a time."""
    return max(1, min(8192, BLOCK_BYTES // max(1, row_bytes)))
