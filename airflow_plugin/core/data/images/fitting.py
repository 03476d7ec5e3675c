"""The preprocessing that a model implies, by the shape of its input and by what its file says."""

from collections.abc import Callable, Sequence

from airflow_plugin.core.data.images.recipes import with_preset_defaults
from airflow_plugin.core.documents.dataset import Preprocessing
from airflow_plugin.core.documents.model import ModelCard
from airflow_plugin.core.documents.tensor import Tensor

_MAX_SCALE_OF_NORMALISED_PIXELS = 0.5
"""A uint8 input with smaller steps than this cannot hold real values from 0 to 255, so its integers are the pixels."""


def _takes_raw_pixels(tensor: Tensor, settings: Preprocessing) -> bool:
    if tensor.dtype != "uint8" or tensor.scale is None:
        return tensor.dtype == "uint8"
    is_scaled_by_the_user = settings.divide_by or settings.mean or settings.std or settings.is_for_pytorch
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


def fit_to_model(
    settings: Preprocessing, inputs: Sequence[Tensor], card: ModelCard | None, note: Callable[[str], None]
) -> Preprocessing:
    """Fill in the image size, layout and type from a model whose one input is an image, where they are not set."""
    if card and card.preprocessing:
        own = card.preprocessing.model_dump(exclude_none=True)
        if settings.fit or settings.image_size:
            own.pop("resize", None)
        own = {} if settings.preset else own
        settings = Preprocessing(**own | settings.model_dump(exclude_none=True))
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
        if card and card.is_from_ultralytics and (steps := _as_ultralytics_does(card, settings, implied)):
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
