"""The samples on which the candidate did worst, with both models' answers drawn on them where the task can."""

import base64
import io
from collections.abc import Iterator

import numpy as np
from PIL import Image

from airflow_plugin.core.data.blocks import Array, Block, single_samples, slice_arrays
from airflow_plugin.core.data.source import Source
from airflow_plugin.core.documents.evaluation import Example
from airflow_plugin.core.documents.measurements import Flip
from airflow_plugin.core.stages.evaluate.pairing import AlignedSource, Pairing, real_values
from airflow_plugin.core.tasks.task import Paired, Task

_FLIP_SIDE = 112
_EXAMPLES_LISTED = 6
_PICTURE_SIDE = 288


def add_pictures(flips: list[Flip], dataset: AlignedSource) -> None:
    if not flips:
        return
    flips_by_row = {dataset.own_row(flip.row): flip for flip in flips}
    rows = sorted(flips_by_row)
    for row, sample in zip(rows, single_samples(dataset.source.read(np.array(rows))), strict=False):
        if image := picture_of(sample, dataset.source, _FLIP_SIDE):
            image.save(buffer := io.BytesIO(), "PNG")
            flips_by_row[row].picture = base64.b64encode(buffer.getvalue()).decode()


def picture_of(sample: Block, dataset: Source, longest_side: int) -> Image.Image | None:
    """Draw the first of the sample's arrays that can be drawn. Its height and width are kept as `full_size`."""
    pixels = next((pixels for array in sample.arrays.values() if (pixels := _as_pixels(array[0])) is not None), None)
    if pixels is None:
        return None
    steps = dataset.description.preprocessing
    image = Image.fromarray(pixels[..., ::-1] if steps and steps.channel_order == "BGR" else pixels)
    image.thumbnail((longest_side, longest_side))
    image.info["full_size"] = pixels.shape[:2]
    return image


def _as_pixels(sample: Array) -> Array | None:
    """Stretch the values to the sample's own range, since the preprocessing may be unknown."""
    if sample.ndim == 3 and sample.shape[0] in (1, 3) and sample.shape[2] not in (1, 3):
        sample = sample.transpose(1, 2, 0)
    if sample.ndim == 3 and sample.shape[2] == 1:
        sample = sample[..., 0]
    if sample.ndim < 2 or min(sample.shape[:2]) < 6 or sample.shape[2:] not in ((), (3,)):
        return None
    values = np.nan_to_num(sample.real.astype(np.float64), posinf=0, neginf=0)
    return np.asarray(((values - values.min()) * (255 / (np.ptp(values) or 1))).round(), np.uint8)


def worst_examples(task: Task, paired: Paired, pairing: Pairing, sample_rows: Array) -> Iterator[Example]:
    """`sample_rows` holds the reference's row for each row of the evidence."""
    damage = np.nan_to_num(task.damage(paired.reference, paired.candidate))
    worst = [row for row in np.argsort(-damage, kind="stable")[:_EXAMPLES_LISTED].tolist() if damage[row] > 0]
    if not worst:
        return
    rows, ids = np.sort(sample_rows[worst]), pairing.reference.source.ids()
    samples = _samples_in(pairing.dataset, rows) if pairing.dataset else {}
    can_draw = bool(samples) and task.class_counts is not None
    sides = [
        _samples_in(side, rows) if can_draw else {} for side in (pairing.reference_outputs, pairing.candidate_outputs)
    ]
    for place in worst:
        row = int(sample_rows[place])
        before, after = (slice_arrays(evidence, place) for evidence in (paired.reference, paired.candidate))
        views = task.views(before, after)
        image = picture_of(samples[row], pairing.dataset.source, _PICTURE_SIDE) if pairing.dataset else None
        if image and can_draw and (targets := samples[row].targets) is not None:
            outputs = real_values(
                pairing.output_pairs, sides[0][row], sides[1][row], [*task.incomparable_outputs, *task.outputs_by_box]
            )
            image = _enlarged(image.convert("RGB"))
            pictures = [
                task.draw_label(image, targets[0]),
                *(task.draw_answer(image, side, targets[0]) for side in outputs),
            ]
            for view, picture in zip(views, pictures, strict=True):
                view.picture = as_jpeg(picture) if picture else None
        elif image:
            views[0].picture = as_jpeg(image)
        # A plain file of outputs has only row numbers, where the dataset may know the files' names.
        sample_id = samples[row].ids[0] if samples and not pairing.reference.source.description.has_ids else ids[row]
        yield Example(id=sample_id.item(), label=views[0], reference=views[1], candidate=views[2])


def _samples_in(source: AlignedSource, rows: Array) -> dict[int, Block]:
    """Return each sample by its row in the reference."""
    by_own_row = sorted(rows.tolist(), key=source.own_row)
    blocks = source.source.read(np.array(list(map(source.own_row, by_own_row))))
    return dict(zip(by_own_row, single_samples(blocks), strict=False))


def _enlarged(image: Image.Image) -> Image.Image:
    factor = max(1, _PICTURE_SIDE // max(image.size))
    return image.resize((image.width * factor, image.height * factor), Image.Resampling.NEAREST)


def as_jpeg(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85, subsampling=0)
    return base64.b64encode(buffer.getvalue()).decode()
