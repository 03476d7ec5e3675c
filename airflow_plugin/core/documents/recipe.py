"""recipe.json: how a repair quantised a model, so that `quantize` can do the same."""

from collections.abc import Iterator
from typing import Literal, Self

from pydantic import ConfigDict, Field, model_validator

from airflow_plugin.core.documents.base import Document, Value

Mode = Literal["int8", "int16", "dynamic", "float16"]
_NAMES_LISTED = 4


class Recipe(Value):
    """All the choices that decide a quantised model, besides its float model and its calibration set."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    mode: Mode = "int8"
    per_channel: bool = True
    without_outliers: bool = False
    """Whether the calibration set's outliers are left out."""
    range_percentile: float = Field(default=100, gt=0, le=100)
    """Each activation's range ends at this percentile of the calibration samples' own lowest and highest values."""
    keep_float: tuple[str, ...] = ()
    int16_layers: tuple[str, ...] = ()
    """Layers whose activations have 16 bits, while their weights have 8."""

    @model_validator(mode="after")
    def _details_need_int8(self) -> Self:
        if self.mode != "int8" and self.is_selective:
            raise ValueError(f"mode {self.mode} treats all layers and samples alike")
        return self

    @property
    def is_calibrated(self) -> bool:
        return self.mode in ("int8", "int16")

    @property
    def changes_ranges(self) -> bool:
        return self.without_outliers or self.range_percentile < 100

    @property
    def is_selective(self) -> bool:
        """Whether it singles out any layers or calibration samples."""
        return self.changes_ranges or bool(self.keep_float or self.int16_layers)

    def changed(self, **choices: object) -> "Recipe":
        return Recipe.model_validate(dict(self) | choices)

    def __str__(self) -> str:
        """Return words such as "int8, without the calibration outliers, with conv2 and hidden in float"."""
        return ", ".join(self.phrases())

    def phrases(self) -> Iterator[str]:
        yield self.mode
        if not self.per_channel:
            yield "one scale for each weight tensor"
        if self.without_outliers:
            yield "without the calibration outliers"
        if self.range_percentile < 100:
            yield f"ranges clipped at percentile {self.range_percentile:g}"
        if self.keep_float:
            yield f"with {_listed(self.keep_float)} in float"
        if self.int16_layers:
            yield f"with 16-bit activations in {_listed(self.int16_layers)}"


def _listed(names: tuple[str, ...]) -> str:
    if len(names) > _NAMES_LISTED:
        names = (*names[: _NAMES_LISTED - 1], f"{len(names) - _NAMES_LISTED + 1} more layers")
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


class RecipeFile(Document):
    FORMAT = "quantgate.recipe"
    FILE_NAME = "recipe.json"

    recipe: Recipe
    tuning_fingerprints: str = Field(default="", pattern="^([0-9a-f]{16})*$")
    """A hash of each sample that the recipe was chosen on. No such sample may judge a model that is made by it."""
