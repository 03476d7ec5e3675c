"""The description of a named array, shared by datasets, models and servers."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from airflow_plugin.core.documents.base import Value
from airflow_plugin.core.wording.errors import InputError, quoted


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

    def __str__(self) -> str:
        return f'"{self.name}" {format_shape(self.shape)}'

    @property
    def aliases(self) -> set[str]:
        """Every name by which a file or a server may know this tensor."""
        names = {self.name, self.tensor_name or self.name, self.signature_key or self.name}
        names |= {name.removesuffix(":0") for name in names}
        return names | {name.removeprefix("serving_default_") for name in names}


def format_shape(shape: Iterable[int] | None) -> str:
    return "[any shape]" if shape is None else f"[{', '.join('any' if size < 0 else str(size) for size in shape)}]"


def shapes_fit(first: Sequence[int] | None, second: Sequence[int] | None) -> bool:
    if first is None or second is None:
        return True
    return len(first) == len(second) and all(a == b or min(a, b) < 0 for a, b in zip(first, second, strict=True))


def pair_tensors(
    wanted: Sequence[Tensor],
    offered: Sequence[Tensor],
    fits: Callable[[Tensor, Tensor], bool],
    given: Mapping[str, str] | None = None,
    argument: str = "",
) -> dict[str, Tensor]:
    """Partners for the wanted tensors: as given, then by name, then by a shape that leaves no choice.

    Never by position. A tensor without a clear partner is left out.
    """
    pairs: dict[str, Tensor] = {}
    for names in (given or {}).items():
        found = []
        for name, tensors in zip(names, (wanted, offered), strict=True):
            exact = [tensor for tensor in tensors if name == tensor.name]
            if len(matches := exact or [tensor for tensor in tensors if name in tensor.aliases]) != 1:
                raise InputError(f'{argument} names "{name}", which is not among {quoted(t.name for t in tensors)}')
            found += matches
        pairs[found[0].name] = found[1]
    rules: list[Callable[[Tensor, Tensor], bool]] = [
        lambda ours, theirs: ours.name == theirs.name,
        lambda ours, theirs: bool(ours.aliases & theirs.aliases),
        lambda ours, theirs: len(wanted) == len(offered) == 1,
        lambda ours, theirs: len(wanted) == len(offered) and fits(ours, theirs),
    ]
    for rule in rules:
        free = [tensor for tensor in offered if tensor not in pairs.values()]
        options = {ours.name: [t for t in free if rule(ours, t)] for ours in wanted if ours.name not in pairs}
        claimed = [tensor.name for tensors in options.values() for tensor in tensors]
        pairs |= {name: t[0] for name, t in options.items() if len(t) == 1 and claimed.count(t[0].name) == 1}
    return {tensor.name: pairs[tensor.name] for tensor in wanted if tensor.name in pairs}


def fixed_batch(inputs: Iterable[Tensor]) -> int:
    """The rows that a model was built for: 1 unless it says more."""
    sizes = {tensor.shape[0] if tensor.shape else -1 for tensor in inputs}
    return max(1, sizes.pop()) if len(sizes) == 1 else 1
