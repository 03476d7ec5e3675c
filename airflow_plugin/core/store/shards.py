"""Which stored parts of a dataset belong to a shard.

A dataset is stored as parts, which are files named part-NUMBER.npz. A shard is one parallel task's share of the
dataset. The parent process fetches by this rule, and the stage reads by it.
"""

import re

PART_FILE_PATTERN = re.compile(r"part-\d+\.npz")


def part_name(number: int) -> str:
    return f"part-{number:06d}.npz"


def even_share(total: int, index: int, count: int) -> range:
    """Return the `index`th of `count` consecutive, nearly equal shares of `range(total)`."""
    return range(total * index // count, total * (index + 1) // count)


def parts_of_shard(part_count: int, shard_index: int, shard_count: int) -> range:
    """Return a shard's parts. With fewer parts than shards it gets them all, and the reader divides the rows."""
    if part_count < shard_count:
        return range(part_count)
    return even_share(part_count, shard_index, shard_count)
