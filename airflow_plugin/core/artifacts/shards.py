"""Which stored parts of a dataset belong to a shard. The parent process fetches by this rule, and the stage reads by
it.
"""

import re

PART_NAME = re.compile(r"part-\d+\.npz")


def part_name(number: int) -> str:
    return f"part-{number:06d}.npz"


def even_share(total: int, index: int, count: int) -> range:
    """Return the `index`th of `count` consecutive, nearly equal shares of `range(total)`."""
    return range(total * index // count, total * (index + 1) // count)


def parts_of_shard(parts: int, index: int, count: int) -> range:
    """Return a shard's share of the parts. With too few to go round, it gets them all, and takes its share of rows."""
    return even_share(parts, index, count) if parts >= count else range(parts)
