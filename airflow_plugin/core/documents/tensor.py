"""The description of a named array, shared by datasets, models and servers."""

from collections.abc import Iterable, Sequence

from airflow_plugin.core.base.values import Value


class Tensor(Value):
    name: str
    dtype: str
    shape: tuple[int, ...] | None
    """-1 is a size that varies, and None an unknown rank. A model's has the batch axis; a dataset's has not."""
    tensor_name: str | None = None
    """The name inside the model's graph, where `name` is a signature key."""
    signature_key: str | None = None
    """The signature key of a tensor that a server knows only by its name in the graph."""
    scale: float | None = None
    zero_point: int = 0
    """A quantised tensor's real value is (integer − zero_point) × scale."""

    def __str__(self) -> str:
        return f'"{self.name}" {format_shape(self.shape)}'

    @property
    def sample_shape(self) -> tuple[int, ...] | None:
        """A model's shape without its batch axis."""
        return None if self.shape is None else self.shape[1:]

    @property
    def aliases(self) -> set[str]:
        """Every name by which a file or a server may know this tensor."""
        names = {self.name, self.tensor_name or self.name, self.signature_key or self.name}
        names |= {name.removesuffix(":0") for name in names}
        return names | {name.removeprefix("serving_default_") for name in names}


def format_shape(shape: Iterable[int] | None) -> str:
    if shape is None:
        return "[any shape]"
    return f"[{', '.join('any' if size < 0 else str(size) for size in shape)}]"


def shapes_fit(first: Sequence[int] | None, second: Sequence[int] | None) -> bool:
    """Tell whether two shapes could be the same, where an unknown rank or a size of -1 fits anything."""
    if first is None or second is None:
        return True
    if len(first) != len(second):
        return False
    return all(one == other or min(one, other) < 0 for one, other in zip(first, second, strict=True))


def fixed_batch(inputs: Iterable[Tensor]) -> int:
    """Return the batch size that a model's inputs were all built for, or 1 if they take any."""
    sizes = {tensor.shape[0] if tensor.shape else -1 for tensor in inputs}
    return max(1, sizes.pop()) if len(sizes) == 1 else 1
