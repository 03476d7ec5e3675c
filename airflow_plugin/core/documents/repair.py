"""What a repair tried and chose. It is part of the stage's summary, and the gate copies it into the verdict."""

from collections.abc import Iterator

from airflow_plugin.core.base.values import Value
from airflow_plugin.core.base.wording import show
from airflow_plugin.core.documents.model import QuantizeSummary, Recipe

_NO_FASTER_FROM = 0.95


class Trial(Value):
    """One recipe, measured on all of the tuning data."""

    recipe: Recipe
    size_bytes: int
    float_operators: int
    operators: int
    passes_gate: bool
    """Whether the gate's checks of quality pass on the tuning data as they are, with no margin."""
    is_inconclusive: bool = False
    """Whether they neither pass nor fail."""
    is_good_enough: bool
    """Whether it stays within every budget of quality, with the margin."""
    budget_used: float | None
    """The largest share of any budget that its loss and the margin take together."""
    outcome: str
    """A few words on the budget that it does worst on."""
    broken_limit: str | None
    """A sentence on the limit of size or of float operators that it breaks."""

    @property
    def fits(self) -> bool:
        return self.is_good_enough and not self.broken_limit


class RepairStep(Value):
    """One of the recipes on the way from the plain one to the chosen one, measured on a few tuning samples."""

    recipe: Recipe
    output_error: float
    """The root mean square of the outputs' error, as a share of how much they vary between samples."""


class Repair(Value):
    repaired: bool
    """Whether the first recipe was not good enough, and another one is."""
    within_budget: bool
    """False if nothing fits, and the model is only the closest trial."""
    reason: str
    recipe: Recipe
    tried: list[Trial]
    """The first is the plain model."""
    probes: int
    """How many models were run on a few samples only, to rank the layers and to spare trials."""
    tuning_samples: int
    latency_ratio: float | None
    """The time for one sample over the plain model's, on this machine. None where INT8 is only simulated."""
    float_latency_ratio: float | None = None
    float_size_bytes: int | None = None
    """The same over the float model's, and that model's size."""
    steps: list[RepairStep] = []
    """Empty where the plain model was kept."""

    @property
    def chosen(self) -> Trial:
        return next(trial for trial in self.tried if trial.recipe == self.recipe)

    def costs(self) -> Iterator[tuple[str, str]]:
        """Yield the chosen model's size and latency in words, beside the plain model's and the float model's."""
        size, plain = self.chosen.size_bytes, self.tried[0]
        others = {
            "the plain model's": plain.size_bytes * (self.chosen is not plain),
            "the float model's": self.float_size_bytes,
        }
        ratios = [f"{show(size / other, 'ratio')} {name}" for name, other in others.items() if other]
        yield "size", ", ".join([show(size, "bytes"), *ratios])
        times = {"the plain model's": self.latency_ratio, "the float model's": self.float_latency_ratio}
        if ratios := [f"{show(ratio, 'ratio')} {name}" for name, ratio in times.items() if ratio]:
            gains_nothing = (self.float_latency_ratio or 0) > _NO_FASTER_FROM
            yield "latency", ", ".join(ratios) + ", so it is no faster than float here" * gains_nothing

    def wins(self) -> Iterator[tuple[str, float, Trial | None]]:
        """Yield each step in words, with the error that it leaves, and its trial if it had one."""
        trials = {trial.recipe: trial for trial in self.tried}
        for earlier, step in zip([None, *self.steps], self.steps, strict=False):
            words = step.recipe.beyond(earlier.recipe) if earlier else f"plain {step.recipe}"
            yield words, step.output_error, trials.get(step.recipe)


class RepairSummary(QuantizeSummary, Repair):
    keep_float: list[str]
    trials: int
