"""Saying how the samples were prepared and the answers read, so that a reader can hold that against production."""

from collections.abc import Iterator

from airflow_plugin.core.base.errors import quoted
from airflow_plugin.core.documents.dataset import Preprocessing
from airflow_plugin.core.documents.evaluation import Evaluation
from airflow_plugin.core.stages.evaluate.pairing import Pairing


def describe_setup(evaluation: Evaluation, pairing: Pairing) -> Iterator[tuple[str, str]]:
    card, index = pairing.card, pairing.reference.index
    if evaluation.measurements or evaluation.agreement is not None:
        yield "task", evaluation.task + (f", for a model from {card.library}" if card else "")
    if index and (steps := index.dataset.preprocessing) and (words := ", ".join(_phrases(steps))):
        yield "preprocessing", words
    if index and (text := index.dataset.text):
        columns = f", on {quoted(index.dataset.features)}" if index.dataset.features else ""
        yield "tokenizer", f"{text.tokenizer}, cutting at {text.max_tokens:,}{columns}"
    if pooling := pairing.pooling or (card and card.pooling):
        yield "pooling", pooling.method + ", at unit length" * pooling.normalized
    if classes := evaluation.classes or (card and card.classes):
        yield "classes", quoted(classes, 3)


def _phrases(steps: Preprocessing) -> Iterator[str]:
    if steps.sides:
        size, how = " × ".join(map(str, steps.sides)), f" ({steps.interpolation})" if steps.interpolation else ""
        yield {
            "stretch": f"stretched{f' to {steps.resize} and cropped' if steps.resize else ''} to {size}",
            "letterbox": f"letterboxed to {size}",
            "scale": f"scaled to at most {size}",
        }.get(str(steps.fit), f"resized to {steps.resize} and cropped to {size}") + how
    if steps.channel_order:
        yield steps.channel_order
    if steps.divide_by:
        yield f"divided by {steps.divide_by:g}"
    for name, values in (("mean", steps.mean), ("deviation", steps.std)):
        if values:
            yield f"{name} {' '.join(f'{value:g}' for value in values)}"
