"""The arguments of `compare`."""

from typing import Annotated

from pydantic import Field

from airflow_plugin.core.base.values import Json
from airflow_plugin.core.documents.comparison import ComparisonSummary
from airflow_plugin.core.options.spec import Role, Spec


class CompareSpec(Spec):
    """Put several verdicts in one table and chart, and name the smallest model that passes."""

    COMMAND = "compare"
    KIND = "comparison"
    OUTPUT_SUFFIXES = (".html", ".json")

    verdicts: Annotated[list[str], Role.INPUT] = Field(min_length=1, description="The gate's result for each model.")

    def is_reusable(self) -> bool:
        return False

    def failure_message(self, summary: Json) -> str | None:
        return None if ComparisonSummary.model_validate(summary).smallest_passing else "no model passes"
