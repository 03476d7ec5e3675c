"""The types of the gate's limits, with the forms in which people write them."""

import decimal
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, WrapValidator

from airflow_plugin.core.documents import codes
from airflow_plugin.core.specs.parsing import parse_argument

OTHER_OUTPUTS = "*"
"""In a limit by output name, it stands for every output that is not named."""


def _read_percentage(value: object) -> object:
    if isinstance(value, str) and value.strip().endswith("%"):
        try:
            return float(decimal.Decimal(value.strip().removesuffix("%")) / 100)  # So that 0.7% is exactly 0.007.
        except decimal.InvalidOperation:
            pass  # Validation refuses it as no number.
    return value


Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_read_percentage)]
"""A number from 0 to 1, which may be written as `0.01` or as `1%`."""


Budget = Annotated[float, Field(ge=0), BeforeValidator(_read_percentage)]
"""A drop in a metric's own unit, which for an error can be above 1."""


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
