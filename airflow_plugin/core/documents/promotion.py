"""A file under promotions/: one entry in the ledger of the models that a pipeline has shipped."""

from typing import Self

from airflow_plugin.core.documents.base import Document, Summary, Value
from airflow_plugin.core.documents.evaluation import Evaluation
from airflow_plugin.core.documents.metric import Measurement


class Promotion(Document):
    FORMAT = "quantgate.promotion"

    version: int
    date: str
    """Never earlier than that of the entry before."""
    model_digest: str
    float_digests: list[str] | None = None
    """Those of the float model, as the user gave it and as it was exported. Releases before 0.4 stored none."""
    model: str
    verdict: str
    """The paths of the model's and the verdict's artifacts within the store."""
    first_verdict: str | None = None
    """That of the night on which its float model first shipped. Bad data on a later night must not lower the bar."""
    new_version: bool = True
    """False where a later night passed the same model, which a backfill must then not replace."""
    restores: int | None = None
    """After a rollback, the earlier version that this one repeats."""
    withdrawn: list[str] = []
    """Digests of the models that were rolled back, and of their float models. No run promotes these again."""
    run_id: str | None = None


class OwnNight(Value):
    """What a promoted model scored on its own night, as the candidate there."""

    metric: Measurement | None
    """The first that rests on labels."""
    parts: list[Measurement]
    """The shares of its classes and slices that rest on labels."""
    outputs: int

    @classmethod
    def of(cls, evaluation: Evaluation) -> Self:
        parts = evaluation.measurements_of("class", "slice")
        return cls(
            metric=evaluation.metric_by_labels,
            parts=[found for found in parts if found.by_labels and found.unit == "share" and found.higher_is_better],
            outputs=len(evaluation.outputs),
        )


class PromoteSummary(Summary):
    pipeline: str
    published: bool
    reason: str | None
    """Why nothing was published. The other fields then describe the version that stays, if there is one."""
    version: int | None = None
    location: str | None = None
    model_digest: str | None = None
    date: str | None = None


class RollbackSummary(Summary):
    version: int
    restores: int | None
    location: str
    pipeline: str
    model_digest: str
