"""Opening a stage's dataset argument as a `Source`, with the stage's preprocessing."""

from collections.abc import Callable, Sequence

from airflow_plugin.core.artifacts.inputs import LocalInput
from airflow_plugin.core.artifacts.listing import list_files
from airflow_plugin.core.data.class_lists import read_classes
from airflow_plugin.core.data.hints import Hints
from airflow_plugin.core.data.images import Decoding, ImageSource
from airflow_plugin.core.data.labels import check_same_classes
from airflow_plugin.core.data.prepared import PreparedSource
from airflow_plugin.core.data.recipes import with_preset_defaults
from airflow_plugin.core.data.recognise import recognise
from airflow_plugin.core.data.sounds import AS_THEY_ARE, has_sound_suffix
from airflow_plugin.core.data.source import Source
from airflow_plugin.core.data.tensor_matching import refuse_text_inputs
from airflow_plugin.core.documents.dataset import Description, Preprocessing, SoundForm
from airflow_plugin.core.documents.model import ModelCard
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.environment.host import usable_cores
from airflow_plugin.core.execution.job import Job
from airflow_plugin.core.specs.data import SourceSpec
from airflow_plugin.core.wording.errors import InputError

_MAX_SCALE_OF_NORMALISED_PIXELS = 0.5
"""A uint8 input with smaller steps than this cannot hold real values from 0 to 255, so its integers are the pixels."""


def open_dataset(
    item: LocalInput,
    note: Callable[[str], None] = lambda _: None,
    model_inputs: Sequence[Tensor] = (),
    card: ModelCard | None = None,
) -> Source:
    """Open any source as it is. Encoded images get the default recipe, at the model's size."""
    item.expect("dataset")
    refuse_text_inputs(model_inputs)

    def decoding() -> Decoding:
        settings = _fit_to_model(Preprocessing(), model_inputs, card, note)
        if model_inputs and not settings.divide_by:
            note(
                f"{item.argument}: images get the default recipe, with values 0–255; `quantgate dataset` offers others"
            )
        return Decoding(settings, usable_cores().number, skip_bad=False, note=note)

    return recognise(item.path, Hints(decoding, note))


def open_outputs(item: LocalInput) -> Source:
    """Open a plain file of a model's outputs."""

    def refuse_images() -> Decoding:
        raise InputError(f"{item.argument}: {item.origin.uri} holds images, but a model's outputs are needed")

    return recognise(item.path, Hints(refuse_images, outputs=True))


def open_prepared(
    item: LocalInput, spec: SourceSpec, job: Job, model_inputs: Sequence[Tensor] = (), card: ModelCard | None = None
) -> PreparedSource:
    """Open the source under the spec's preprocessing and classes, which override those of the dataset `like`."""
    item.expect("dataset")
    like = open_dataset(job.inputs["like"]).description if "like" in job.inputs else Description()
    inherited = like.preprocessing.model_dump(exclude_none=True) if like.preprocessing else {}
    settings = Preprocessing(**inherited | spec.model_dump(include=set(Preprocessing.model_fields), exclude_none=True))
    sound = _sound_form(item, spec, like)
    if sound:
        settings.channels = None
    elif settings.channels not in (None, 1, 3):
        raise InputError(f"channels is {settings.channels}, but for images it should be 1 or 3")
    class_list = read_classes(job.inputs["classes"].path) if "classes" in job.inputs else None
    listed_classes = class_list.names if class_list else None
    # The classes of boxes or masks say nothing of the folders that unlabelled photos happen to lie in.
    has_other_labels = like.target is not None and "labels" not in job.inputs
    classes = listed_classes or (None if has_other_labels else like.classes)

    workers = spec.workers or usable_cores().number

    def decoding() -> Decoding:
        return Decoding(_fit_to_model(settings, model_inputs, card, job.note), workers, spec.skip_bad_images, job.note)

    hints = Hints(
        decoding,
        job.note,
        classes,
        class_list,
        model_classes=card.classes if card else (),
        labels=job.inputs["labels"].path if "labels" in job.inputs else None,
        metadata=job.inputs["metadata"].path if "metadata" in job.inputs else None,
        image_feature=spec.image_feature,
        label_feature=spec.label_feature,
        label_offset=spec.label_offset,
        label_map=spec.label_map,
        columns=spec.columns or (),
        features=spec.features or like.features,
        sound=sound,
    )
    if spec.preprocess or hints.sound:
        from airflow_plugin.core.data.own_preprocessing import OwnPreprocessing  # Only it needs multiprocessing.

        source: Source = OwnPreprocessing(spec.preprocess or AS_THEY_ARE, item.path, hints, workers)
    else:
        source = recognise(item.path, hints)
    own_classes = source.description.classes
    check_same_classes(item.argument, own_classes, "the class list" if listed_classes else "like", classes)
    prepared = PreparedSource(source, _still_to_apply(settings, source, item.argument), spec.label_offset or 0)
    prepared.description.classes = own_classes or classes
    return prepared


def _sound_form(item: LocalInput, spec: SourceSpec, like: Description) -> SoundForm | None:
    if spec.sample_rate:
        return SoundForm(sample_rate=spec.sample_rate, channels=spec.channels or 1)
    may_hold_sound = like.sound and (spec.preprocess or any(map(has_sound_suffix, list_files(item.path)[1])))
    return like.sound if may_hold_sound else None


def _still_to_apply(settings: Preprocessing, source: Source, argument: str) -> Preprocessing | None:
    """Return the settings, unless there are none or the source's samples have them already."""
    if settings == Preprocessing() or isinstance(source, ImageSource):  # Images get them as they are decoded.
        return None
    wanted, applied = with_preset_defaults(settings), source.description.preprocessing
    if applied == wanted:
        return None
    if applied:
        raise InputError(f"{argument} is preprocessed already, and differently; start from its source")
    return wanted


def _takes_raw_pixels(tensor: Tensor, settings: Preprocessing) -> bool:
    if tensor.dtype != "uint8" or tensor.scale is None:
        return tensor.dtype == "uint8"
    is_scaled_by_the_user = settings.divide_by or settings.mean or settings.std or settings.preset == "torchvision"
    return tensor.scale < _MAX_SCALE_OF_NORMALISED_PIXELS and not is_scaled_by_the_user


def _as_ultralytics_does(card: ModelCard, settings: Preprocessing, implied: dict[str, object]) -> dict[str, object]:
    """Return its way to resize, and its way to scale, unless the user chose some part of that."""
    size = settings.image_size or implied["image_size"] or card.image_size
    steps: dict[str, object] = {}
    if size and not (settings.preset or settings.fit or settings.resize):
        frame = (size, size) if isinstance(size, int) else size
        assert isinstance(frame, tuple)
        steps = {"image_size": frame[0] if frame[0] == frame[1] else frame, "fit": "letterbox"}
        if card.task == "classify":
            steps |= {"fit": None, "preset": "torchvision", "resize": min(frame), "mean": [0.0], "std": [1.0]}
        elif card.head == "RTDETRDecoder":
            steps["fit"] = "stretch"
    if implied["dtype"] or settings.dtype == "uint8":
        return {name: value for name, value in steps.items() if name not in ("mean", "std")}
    return steps if settings.mean or settings.std or settings.preset else steps | {"divide_by": 255.0}


def _fit_to_model(
    settings: Preprocessing, inputs: Sequence[Tensor], card: ModelCard | None, note: Callable[[str], None]
) -> Preprocessing:
    """Fill in the image size, layout and type from a model whose one input is an image, where they are not set."""
    implied: dict[str, object] = {}
    shape = inputs[0].shape if len(inputs) == 1 else None
    if shape and len(shape) == 4:
        channels_first = shape[1] in (1, 3) and shape[3] not in (1, 3)
        channels, height, width = shape[1:] if channels_first else (shape[3], *shape[1:3])
        implied = {
            "image_size": None if min(height, width) < 1 else height if height == width else (height, width),
            "layout": "NCHW" if channels_first else "NHWC",
            "channels": 1 if channels == 1 else None,
            "dtype": "uint8" if _takes_raw_pixels(inputs[0], settings) else None,
        }
        if card and (steps := _as_ultralytics_does(card, settings, implied)):
            implied |= steps
            note("the model is from Ultralytics, so images are prepared as it does, where no option says otherwise")
        if (
            "fit" not in implied
            and implied["image_size"]
            and not (settings.preset or settings.image_size)
            and settings.fit in (None, "crop")
        ):
            implied["resize"] = min(height, width)  # Images of the model's size must pass unchanged.
    return with_preset_defaults(Preprocessing.model_validate(implied | settings.model_dump(exclude_none=True)))
