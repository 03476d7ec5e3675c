"""The hashes by which samples are recognised later, worked out with as few passes over their values as possible."""

from functools import cached_property

import numpy as np

from airflow_plugin.core.data.blocks import Array, Block, fingerprint, hash_rows

_VALUES_IN_CACHE = 1 << 17
"""So many floats stay in the processor's cache between being made and being hashed.

They share one buffer, since the system takes longer to hand out new memory than it takes to fill it.
"""


class RowHashes:
    """Each row of one array, hashed in three ways. For most types, two or all three are the same work."""

    def __init__(self, array: Array) -> None:
        self.array = array

    @cached_property
    def as_stored(self) -> Array:
        return hash_rows(self.array)

    @cached_property
    def as_float(self) -> Array:
        array = self.array
        if array.dtype.kind not in "biu":
            return self.fingerprints
        step = max(1, _VALUES_IN_CACHE // max(1, array[:1].size))
        floats, hashes = np.empty((min(step, len(array)), *array.shape[1:]), np.float32), []
        for start in range(0, len(array), step):
            piece = array[start : start + step]
            np.copyto(floats[: len(piece)], piece, casting="unsafe")
            hashes.append(hash_rows(floats[: len(piece)]))
        return np.concatenate(hashes)

    @cached_property
    def fingerprints(self) -> Array:
        """This array's term in `fingerprint`."""
        is_converted = self.array.dtype.kind == "f" and self.array.dtype != "<f4"
        return fingerprint({"": self.array}) if is_converted else self.as_stored


def hash_arrays(block: Block) -> dict[str, RowHashes]:
    return {name: RowHashes(array) for name, array in block.arrays.items()}


class Checksum:
    """A hash of the values of some samples. It depends neither on their order nor on the type that holds them."""

    def __init__(self, digits: str = "0") -> None:
        self._total = int(digits, 16)

    def add(self, hashes_by_array: dict[str, RowHashes]) -> None:
        for hashes in hashes_by_array.values():
            self._total = (self._total + int(hashes.as_float.sum(dtype=np.uint64))) % 2**64

    def merge(self, other: "Checksum") -> None:
        self._total = (self._total + other._total) % 2**64

    def __str__(self) -> str:
        return f"{self._total:016x}"
