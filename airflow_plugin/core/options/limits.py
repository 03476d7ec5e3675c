"""The types of the gate's limits, with the forms in which people write them."""

import decimal
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, TypeAdapter, WrapValidator

from airflow_plugin.core.documents import check as codes
from airflow_plugin.core.options.spec import parse_argument

OTHER_OUTPUTS = "*"
"""In a limit by output name, it stands for every output that is not named."""


def _read_percentage(value: object) -> object:
    if isinstance(value, str) and value.strip().endswith("%"):
        try:
            return float(decimal.Decimal(value.strip().removesuffix("%")) / 100)  # So that 0.7% is exactly 0.007.
        except decimal.InvalidOperation:
            pass  # Validation refuses it as no number.
    return value


_AMOUNT: TypeAdapter[float] = TypeAdapter(
    Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_read_percentage)]
)


def amount_of(budget: float | str) -> float:
    return _AMOUNT.validate_python(budget)


def why_it_allows_everything(share: float | str) -> str:
    """Complete "X is VALUE, but", for a share of 1 or more. Without its sign, it was surely meant as a percentage."""
    suggestion = f"; write {share:g}% if that was meant" if isinstance(share, float) and share < 100 else ""
    return f"that is {100 * amount_of(share):g}%, which nothing could exceed{suggestion}"


def _as_written(value: object) -> float | str:
    amount = _AMOUNT.validate_python(value)
    return f"{100 * amount:.12g}%" if str(value).strip().endswith("%") else amount


def _largest_share(value: object) -> float:
    if amount_of(budget := _as_written(value)) >= 1:
        raise ValueError(why_it_allows_everything(budget))
    return amount_of(budget)


def _share_of_the_reference(value: object) -> float | str:
    """An error can more than double, so 100% and more are taken if they are written so."""
    if isinstance(budget := _as_written(value), float) and budget >= 1:
        raise ValueError(f"that is {100 * budget:g}%; write that, or {budget:g}% if it was meant")
    return budget


def _smallest_share(value: object) -> float:
    if (share := amount_of(written := _as_written(value))) == 0:
        raise ValueError("nothing could fall below that; leave it out, or name the check to turn off in ignore")
    if share > 1:
        suggestion = f"; write {share:g}% if that was meant" if written == share <= 100 else ""
        raise ValueError(f"that is {100 * share:g}%, which nothing could reach{suggestion}")
    return share


Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_read_percentage)]
LargestShare = Annotated[float, PlainValidator(_largest_share)]
SmallestShare = Annotated[float, PlainValidator(_smallest_share)]
"""A number from 0 to 1, written as `0.01` or as `1%`. The last two refuse a limit that nothing could break."""

Budget = Annotated[float | str, PlainValidator(_as_written)]
"""A drop in a metric's own unit, or a percentage, which stays text: of an error, it is a share of the reference's."""
RelativeBudget = Annotated[float | str, PlainValidator(_share_of_the_reference)]


def for_all_or_by_output(**bounds: Any) -> WrapValidator:
    """Validate a limit that is one number, or numbers by output name, as in `boxes=30,scores=20`."""
    number: Any = Annotated[float, Field(allow_inf_nan=False, **bounds)]

    def validate(value: object, _handler: object) -> object:
        value = parse_argument("the limit", value, dict[str, float])
        if isinstance(value, dict):
            return TypeAdapter(Annotated[dict[str, number], Field(min_length=1)]).validate_python(value)
        return TypeAdapter(number | None).validate_python(value)

    return WrapValidator(validate)


def codes_among(known: frozenset[str], kept: frozenset[str] | None = None) -> AfterValidator:
    """Refuse a code that names nothing, since a misspelt one would guard nothing and say nothing."""

    def validate(given: list[str] | None) -> list[str] | None:
        if unknown := [code for code in given or () if code not in known]:
            raise ValueError(f'"{unknown[0]}" is not one of {", ".join(sorted(known))}')
        return sorted((kept or known).intersection(given or ())) or None

    return AfterValidator(validate)


def ignorable_in(*commands: str) -> AfterValidator:
    """Take other commands' codes too, so that a DAG can give one list to all. They are dropped, and change no key."""
    kept = frozenset().union(*(codes.IGNORABLE[command] for command in commands))
    return codes_among(frozenset().union(*codes.IGNORABLE.values()), kept)
