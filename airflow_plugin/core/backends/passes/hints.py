"""What passes tell a quantiser. It imports no NumPy, which a command's parent process does without."""

from dataclasses import dataclass, field


@dataclass
class QuantizerHints:
    """Tensors go by their names in the model that is about to be quantised."""

    range_limits: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The values beyond which a range need not reach."""
    joined_in_float: frozenset[str] = frozenset()
    """The outputs of steps that only arrange the model's answers, once those are real values again."""
