"""What a repair tried and chose. It is part of the stage's summary, and the gate copies it into the verdict."""

from airflow_plugin.core.base.values import Value
from airflow_plugin.core.documents.model import QuantizeSummary, Recipe


class Trial(Value):
    """One recipe, measured on all of the tuning data."""

    recipe: Recipe
    size_bytes: int
    float_operators: int
    operators: int
    passes_gate: bool
    """Whether the gate's checks of quality pass on the tuning data as they are, with no margin."""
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

    @property
    def chosen(self) -> Trial:
        return next(trial for trial in self.tried if trial.recipe == self.recipe)


class RepairSummary(QuantizeSummary, Repair):
    keep_float: list[str]
    trials: int
