"""The names by which `fail_on` and `ignore` refer to findings, warnings and default checks. They are public."""

FINDINGS = frozenset(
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
        "non_finite",
        "overconfident_reference",
        "reference_near_chance",
        "saturated_output",
        "synthetic_calibration",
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
        "false_answers",
        "few_samples",
        "integer_overflow",
        "label_offset",
        "labels_unused",
        "loose_budget",
        "missing_classes",
        "noisy_output",
        "only_boxes",
        "reference_near_chance",
        "repeated_outputs",
        "same_recording",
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
    "gate": WARNINGS | DEFAULT_BUDGETS | {"calibration_overlap", "synthetic_data"},
}
"""What `ignore` can turn off in each command: default checks, and in the gate also warnings."""
