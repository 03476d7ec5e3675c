"""The arguments of `sample`."""

from typing import Literal

from pydantic import Field, PositiveInt

from airflow_plugin.core.options.source import SourceSpec
from airflow_plugin.core.options.spec import Input, OptionalInput


class SampleSpec(SourceSpec):
    """Pick a seeded, stable calibration set from a pool."""

    COMMAND = "sample"

    dataset: Input = Field(description="The pool: a prepared dataset or any source.")
    count: PositiveInt = Field(description="Samples to pick.")
    allow_fewer: bool | None = Field(None, description="Take all of a pool that has fewer samples than count.")
    seed: int = Field(0, ge=0, lt=2**63, description="Another seed picks other samples.")
    strategy: Literal["uniform", "stratified"] | None = Field(
        None, description="Default: stratified where the pool has labels, otherwise uniform."
    )
    set_aside: bool | None = Field(
        None, description="The pool is the evaluation data: take at most a fifth of it, which then does not judge."
    )
    group_by: str | None = Field(None, description="With set_aside, the column whose groups are set aside whole.")
    exclude: OptionalInput = Field(None, description="A dataset whose samples, by content, are never picked.")
