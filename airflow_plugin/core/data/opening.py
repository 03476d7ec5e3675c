"""Opening a stage's dataset argument, with the stage's preprocessing."""

from collections.abc import Callable, Sequence

from airflow_plugin.core.artifacts.inputs import LocalInput
from airflow_plugin.core.data.images import Decoding, ImageSource
from airflow_plugin.core.data.label_files import read_classes
from airflow_plugin.core.data.labels import check_same_classes
from airflow_plugin.core.data.prepared import Prepared
from airflow_plugin.core.data.recipes import complete
from airflow_plugin.core.data.recognise import Hints, recognise
from airflow_plugin.core.data.source import Preprocessing, Source
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.environment.host import usable_cores
from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.specs.data import SourceSpec
from airflow_plugin.core.wording.errors import InputError


def open_dataset(
    item: LocalInput, note: Callable[[str], None] = lambda _: None, model_inputs: Sequence[Tensor] = ()
) -> Source:
    """Any source as it is. Encoded images get the default recipe, at the model's size."""
    item.expect("dataset")

    def decoding() -> Decoding:
        settings = _fit_to_model(Preprocessing(), model_inputs)
        if model_inputs:
            note(
                f"{item.argument}: images get the default recipe, with values 0–255; `quantgate dataset` offers others"
            )
        return Decoding(settings, usable_cores()[0], False, note)

    return recognise(item.path, Hints(decoding))


def open_outputs(item: LocalInput) -> Source:
    """A plain file of a model's outputs."""

    def no_images() -> Decoding:
        raise InputError(f"{item.argument}: {item.origin.uri} holds images, but a model's outputs are needed")

    return recognise(item.path, Hints(no_images, outputs=True))


def open_prepared(item: LocalInput, spec: SourceSpec, job: Job, model_inputs: Sequence[Tensor] = ()) -> Prepared:
    """The source under the spec's settings, which override those of the dataset named by `like`."""
    item.expect("dataset")
    like = open_dataset(job.inputs["like"]).description if "like" in job.inputs else None
    given = spec.model_dump(include=set(Preprocessing.model_fields), exclude_none=True)
    shared = like.preprocessing.model_dump(exclude_none=True) if like and like.preprocessing else {}
    settings = Preprocessing(**shared | given)
    listed = read_classes(job.inputs["classes"].path) if "classes" in job.inputs else None
    classes = listed or (like.classes if like else None)

    def decoding() -> Decoding:
        workers = spec.workers or usable_cores()[0]
        return Decoding(_fit_to_model(settings, model_inputs), workers, spec.skip_bad_images, job.note)

    labels = job.inputs["labels"].path if "labels" in job.inputs else None
    source = recognise(item.path, Hints(decoding, classes, labels, spec.image_feature, spec.label_feature))
    found = source.description
    check_same_classes(item.argument, found.classes, "the class list" if listed else "like", classes)
    pending = complete(settings) if shared or given else None
    if isinstance(source, ImageSource) or found.preprocessing == pending:
        pending = None
    elif pending and found.preprocessing:
        raise InputError(f"{item.argument} is preprocessed already, and differently; start from its source")
    prepared = Prepared(source, pending, spec.label_offset or 0)
    prepared.description.classes = found.classes or classes
    return prepared


def skipped_images(prepared: Prepared) -> list[str]:
    return prepared.source.skipped if isinstance(prepared.source, ImageSource) else []


def _fit_to_model(settings: Preprocessing, inputs: Sequence[Tensor]) -> Preprocessing:
    implied: dict[str, object] = {}
    if len(inputs) == 1 and len(shape := inputs[0].shape or ()) == 4:
        channels_first = shape[1] in (1, 3) and shape[3] not in (1, 3)
        channels, height, width = shape[1:] if channels_first else (shape[3], *shape[1:3])
        implied = {
            "image_size": height if height == width > 0 else None,
            "layout": "NCHW" if channels_first else "NHWC",
            "channels": 1 if channels == 1 else None,
            "dtype": "uint8" if inputs[0].dtype == "uint8" and not inputs[0].scale else None,
        }
        if not (settings.preset or settings.image_size):  # Images of the model's size must pass unchanged.
            implied["resize"] = implied["image_size"]
    return complete(Preprocessing.model_validate(implied | settings.model_dump(exclude_none=True)))
