"""One check of a verdict, and the public codes by which `fail_on` and `ignore` name checks and findings."""

import math
from typing import Literal, Self

from airflow_plugin.core.base.values import Value
from airflow_plugin.core.base.wording import Unit, show
from airflow_plugin.core.documents.measurements import Interval

Status = Literal["pass", "fail", "inconclusive"]
CheckStatus = Literal[Status, "unjudged"]
"""A check that fails only on proof is unjudged where the samples show neither. That does not hold a model back."""
OTHER_TEXT = frozenset(
    {"different_chat_template", "different_end_token", "different_start_token", "different_tokenizer"}
)
"""The findings that show a language model to read or write text otherwise than its reference. Each fails the gate."""
FINDINGS = OTHER_TEXT | frozenset(
    {
        "calibration_outlier",
        "calibration_overlap",
        "calibration_range",
        "class_order",
        "clipped_inputs",
        "collapsed_output",
        "different_data",
        "identical_samples",
        "integer_overflow",
        "label_offset",
        "labels_out_of_range",
        "layer",
        "looping_transcripts",
        "non_finite",
        "overconfident_reference",
        "reference_near_chance",
        "saturated_output",
        "silent_transcripts",
        "synthetic_calibration",
        "target_kernels",
        "unfound_classes",
    }
)
WARNINGS = frozenset(
    {
        "barely_quantized",
        "busy_host",
        "class_drop",
        "class_order",
        "collapsed_output",
        "confidence_shift",
        "different_data",
        "different_sources",
        "false_answers",
        "few_samples",
        "integer_overflow",
        "label_offset",
        "labels_unused",
        "looping_transcripts",
        "loose_budget",
        "missing_classes",
        "noisy_output",
        "only_boxes",
        "reference_near_chance",
        "repeated_outputs",
        "same_recording",
        "silent_transcripts",
        "simulated_int8",
        "slice_drop",
        "speed_only",
        "swapped_models",
        "threshold_moved",
        "top5_drop",
        "unfound_classes",
        "unjudged_slice",
        "worst_sample",
    }
)
"""Some of these are a failed check where the evidence is plain, and a warning where it is not."""
MISFIT_LABELS = frozenset({"class_order", "label_offset", "labels_out_of_range", "unfound_classes"})
"""The findings that show the labels not to be the model's. Each fails the gate."""
HOLDS = frozenset({"looser_gate", "rolled_back"})
"""The warnings of a verdict that promotes nothing. No argument can name them."""
ABOUT_THE_DATA = frozenset(
    {
        "calibration_outlier",
        "calibration_overlap",
        "calibration_range",
        "class_order",
        "few_samples",
        "identical_samples",
        "missing_classes",
        "only_boxes",
        "synthetic_calibration",
        "unjudged_slice",
    }
)
"""These describe the samples and not the model, so a repair does not hold its trials to them."""
DEFAULT_BUDGETS = frozenset({"max_accuracy_drop", "max_baseline_drop", "max_class_drop", "max_slice_drop"})
"""The budgets that apply even if they are not given."""
IGNORABLE = {
    "export": frozenset({"different_answers"}),
    "record": frozenset({"clipped_inputs"}),
    "evaluate": frozenset({"calibration_overlap", "different_data", "identical_samples"}),
    "gate": WARNINGS | OTHER_TEXT | DEFAULT_BUDGETS | {"calibration_overlap", "synthetic_data"},
}
"""What `ignore` can turn off in each command: default checks, and in the gate also warnings."""


class Check(Value):
    name: str
    """The argument that sets the limit, or the name of a check that always applies."""
    title: str
    status: CheckStatus
    value: float | None
    limit: float | None
    unit: Unit = "number"
    bound: Literal["at most", "at least"] = "at most"
    interval: Interval | None = None
    samples_needed: int | None = None
    labels_needed: int | None = None
    metric: str | None = None
    """The name of the metric whose drop from the float model it holds to a budget."""
    detail: str
    """One sentence that can stand as the verdict's reason."""
    next_step: str | None = None
    """How to settle an inconclusive check, or to go on if a default one has failed something that was meant."""

    @property
    def holds_back(self) -> bool:
        return self.status in ("fail", "inconclusive")

    @property
    def in_full(self) -> str:
        sentences = [self.next_step, self.detail] if self.status == "inconclusive" else [self.detail, self.next_step]
        return " ".join(filter(None, sentences))

    @property
    def limit_in_words(self) -> str:
        return ("" if self.limit is None else f"{self.bound} ") + show(self.limit, self.unit)

    @classmethod
    def of_limit(
        cls, name: str, title: str, value: float | None, limit: float, unit: Unit = "number", why_missing: str = ""
    ) -> Self:
        """Compare a figure with its limit, which is a floor if the name starts with "min_". A missing figure fails."""
        is_floor = name.startswith("min_")
        bound: Literal["at most", "at least"] = "at least" if is_floor else "at most"
        if value is None or math.isnan(value):
            value, passed = None, False
            detail = f"{title} is not known: {why_missing}." if why_missing else f"{title} is not known."
        else:
            passed = value >= limit if is_floor else value <= limit
            detail = f"{title} is {show(value, unit)}, and must be {bound} {show(limit, unit)}."
        status: Status = "pass" if passed else "fail"
        return cls(
            name=name, title=title, status=status, value=value, limit=limit, unit=unit, bound=bound, detail=detail
        )

    @classmethod
    def of_condition(cls, name: str, title: str, problem: str | None, next_step: str | None = None) -> Self:
        """State a condition that has no figure. It fails if there is a problem."""
        status: Status = "fail" if problem else "pass"
        detail, next_step = (problem, next_step) if problem else (f"{title}.", None)
        return cls(name=name, title=title, status=status, value=None, limit=None, detail=detail, next_step=next_step)
