"""The arguments of `quantize`."""

from typing import Self

from pydantic import Field, model_validator

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.values import Json
from airflow_plugin.core.documents.model import QuantizeSummary
from airflow_plugin.core.options.models import QuantizingSpec
from airflow_plugin.core.options.spec import OptionalInput


class QuantizeSpec(QuantizingSpec):
    """Quantise a model after training."""

    COMMAND = "quantize"
    REVISION = 9

    recipe: OptionalInput = Field(
        None, description="A repaired model's URI, or its recipe.json, in place of mode, keep_float and per_channel."
    )
    already_quantized: bool | None = Field(
        None, description="Refuse a float model, or if turned off one that is quantised. Default: take either."
    )

    @model_validator(mode="after")
    def _recipe_stands_alone(self) -> Self:
        if self.recipe and (self.mode != "int8" or self.keep_float or not self.per_channel):
            raise ValueError("recipe sets mode, keep_float and per_channel, so leave those out")
        return self

    def check_result(self, summary: Json) -> None:
        """Hold the result to a mode or an interface that was given. Their defaults take any quantised model."""
        result = QuantizeSummary.model_validate(summary)
        was_taken_as_it_is = result.found_mode is not None
        remedy = "give the float model, or leave {} out to take this one as it is"
        if "mode" in self.model_fields_set and was_taken_as_it_is and result.found_mode != self.mode:
            raise InputError(
                f"mode is {self.mode}, but the model is quantised already, as {result.found_mode}; "
                + remedy.format("mode")
            )
        if "interface" in self.model_fields_set and set(result.interface) - {self.interface}:
            found = f"takes and gives {' and '.join(result.interface)}"
            if was_taken_as_it_is:
                raise InputError(
                    f"interface is {self.interface}, but the model is quantised already, and {found}; "
                    + remedy.format("interface")
                )
            raise InputError(f"interface is {self.interface}, but the quantised model still {found}")
