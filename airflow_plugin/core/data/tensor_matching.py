"""Working out which tensor corresponds to which, such as a dataset's array and the model input that it feeds."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.documents.tensor import Tensor

_Rule = Callable[[Tensor, Tensor], bool]


def refuse_text_inputs(inputs: Sequence[Tensor]) -> None:
    if names := [tensor.name for tensor in inputs if tensor.dtype == "object"]:
        raise InputError(
            f"the model takes strings in {quoted(names)}, and string inputs are unsupported; "
            "export the part of the model that comes after its tokeniser or decoder, and give it numbers"
        )


def may_be_a_column(tensor: Tensor) -> bool:
    """Tell an array with one whole number for each sample, such as a camera's, which need not be a model's input."""
    return tensor.shape == () and ("int" in tensor.dtype or tensor.dtype == "bool")


def match_tensors(
    wanted: Sequence[Tensor],
    offered: Sequence[Tensor],
    fits: _Rule | None = None,
    user_map: Mapping[str, str] | None = None,
    map_argument: str = "",
) -> dict[str, Tensor]:
    """Return the offered tensor for each wanted tensor's name. One without a clear partner is left out.

    The user's map comes first, then equal names, and last a shape that `fits` and leaves no choice. Position never
    counts, since converters reorder tensors. `map_argument` names the user's map in errors.
    """
    partners: dict[str, Tensor] = {}
    for wanted_name, offered_name in (user_map or {}).items():
        name = _named(wanted_name, wanted, map_argument).name
        partners[name] = _named(offered_name, offered, map_argument)
    rules: list[_Rule] = [_same_name, _share_an_alias]
    if len(wanted) == len(offered) == 1:
        rules.append(lambda *_: True)
    elif fits and len(wanted) == len(offered):
        rules.append(fits)
    for rule in rules:
        unmatched = [tensor for tensor in wanted if tensor.name not in partners]
        free = [tensor for tensor in offered if tensor not in partners.values()]
        partners |= _clear_matches(unmatched, free, rule)
    return {tensor.name: partners[tensor.name] for tensor in wanted if tensor.name in partners}


def _same_name(first: Tensor, second: Tensor) -> bool:
    return first.name == second.name


def _share_an_alias(first: Tensor, second: Tensor) -> bool:
    return bool(first.aliases & second.aliases)


def _named(name: str, tensors: Sequence[Tensor], map_argument: str) -> Tensor:
    matches = [tensor for tensor in tensors if name == tensor.name]
    if not matches:
        matches = [tensor for tensor in tensors if name in tensor.aliases]
    if len(matches) != 1:
        names = quoted(tensor.name for tensor in tensors)
        raise InputError(f'{map_argument} names "{name}", which is not among {names}')
    return matches[0]


def _clear_matches(wanted: list[Tensor], offered: list[Tensor], rule: _Rule) -> dict[str, Tensor]:
    """Return the pairs in which, by this rule, each side has the other as its only choice."""
    choices: dict[str, list[Tensor]] = {}
    times_chosen: Counter[str] = Counter()
    for tensor in wanted:
        choices[tensor.name] = [other for other in offered if rule(tensor, other)]
        times_chosen.update(other.name for other in choices[tensor.name])
    return {
        name: others[0] for name, others in choices.items() if len(others) == 1 and times_chosen[others[0].name] == 1
    }
