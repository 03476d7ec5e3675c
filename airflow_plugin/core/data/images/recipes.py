"""Decoding, resizing and normalising images, by TensorFlow's ImageNet recipe or by torchvision's.

The steps are `decode`, `fit_to_frame`, `normalise` and `reshape`. Each follows its framework's arithmetic closely,
since a model is sensitive to the very pixels that it was trained on.
"""

import io
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import simplejpeg
from PIL import Image, ImageOps, UnidentifiedImageError

from airflow_plugin.core.base.errors import InputError, first_line
from airflow_plugin.core.base.wording import option
from airflow_plugin.core.data.blocks import MAX_IMAGE_PIXELS, Array
from airflow_plugin.core.data.images.placement import plan_placement
from airflow_plugin.core.documents.dataset import Preprocessing

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")
_EXIF_ORIENTATION = 0x0112
_YOLO_GREY = 114


class BadImageError(Exception):
    """The bytes are not a whole image."""


def with_preset_defaults(settings: Preprocessing) -> Preprocessing:
    """Fill in what the preset implies, so that the stored settings stand by themselves."""
    given: dict[str, Any] = settings.model_dump(exclude_none=True)
    if settings.resize and not (settings.image_size or settings.preset):
        raise InputError("resize needs image_size, the side of the crop that follows it")
    given = {name: value for name, value in given.items() if value not in ("crop", "RGB")}  # These are the defaults.
    if settings.pad_value is not None and settings.fit != "letterbox":
        raise InputError("pad_value fills a letterbox, but fit is not letterbox")
    if "fit" in given:
        if settings.resize and not (settings.fit == "stretch" and settings.is_for_pytorch):
            raise InputError(f"fit {settings.fit} resizes straight to image_size, so leave resize out")
        if not settings.image_size:
            raise InputError(
                f"fit {settings.fit} needs the size that the model takes, as in {option('image_size', 224)}"
            )
        given = ({"pad_value": _YOLO_GREY} if settings.fit == "letterbox" else {}) | given
    elif settings.preset or settings.image_size:
        size = min(settings.frame or [224])
        resize = settings.resize or int(size * 256 / 224)
        given = {"preset": "tensorflow", "image_size": size, "resize": resize} | given
        if resize < size:
            raise InputError(f"resize is {resize}, which is less than image_size {size}")
    if settings.interpolation and not settings.is_for_pytorch:
        raise InputError("interpolation needs preset to be torchvision or transformers")
    if settings.is_for_pytorch:
        given = {"layout": "NCHW"} | given
        if settings.dtype != "uint8":
            given = {"divide_by": 255.0} | given
            if settings.channels != 1:
                order = -1 if settings.channel_order == "BGR" else 1
                given = {"mean": [0.485, 0.456, 0.406][::order], "std": [0.229, 0.224, 0.225][::order]} | given
    return Preprocessing(**given)


def decode(data: bytes, settings: Preprocessing, note: Callable[[str], None] = lambda text: None) -> Array:
    """Return upright 8-bit pixels as [height, width, channels], whatever the file is called."""
    try:
        as_tensorflow = settings.preset == "tensorflow" or not (settings.preset or settings.fit)
        pixels = _decode_plain_jpeg(data) if as_tensorflow and settings.channels != 1 else None
        if pixels is not None:
            return pixels
        with Image.open(io.BytesIO(data), formats=_FORMATS) as opened:
            _check_size(*opened.size)
            image: Image.Image = opened
            if opened.getexif().get(_EXIF_ORIENTATION, 1) != 1:
                image = ImageOps.exif_transpose(opened)
            if image.mode.startswith(("I", "F")):
                image = Image.fromarray(_as_eight_bits(np.asarray(image), note))
            image = image.convert("RGBA") if image.mode == "P" else image
            mode = "L" if settings.channels == 1 else "RGB"
            return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))
    except UnidentifiedImageError:
        raise BadImageError("it is empty" if not data else "it is not in a known image format") from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, IndexError, Image.DecompressionBombError) as error:
        raise BadImageError(first_line(error, 120)) from None


def _as_eight_bits(grey: Array, note: Callable[[str], None]) -> Array:
    """Narrow 16-bit or float pixels. Pillow would clip the first, and turn floats from 0 to 1 into black."""
    lowest, highest = grey.min(), grey.max()
    if grey.dtype.kind == "f":
        if not (lowest >= 0 and highest <= 255) or 0 < highest <= 1:
            raise BadImageError(
                f"it holds floats from {lowest:.3g} to {highest:.3g}, and images are read as whole numbers "
                "from 0 to 255 (an .npz file keeps floats)"
            )
        return grey.astype(np.uint8)
    if 0 < highest < 4096:
        note("16-bit pixels are divided by 256, which leaves some images almost black; an .npz file keeps their values")
    return np.asarray(np.clip(grey, 0, 65535) >> 8, np.uint8)


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_IMAGE_PIXELS:
        raise BadImageError(f"it has {width:,} × {height:,} pixels; the limit is {MAX_IMAGE_PIXELS:,}")


def _decode_plain_jpeg(data: bytes) -> Array | None:
    """Decode as TensorFlow's INTEGER_FAST method does, which Pillow does not offer. None leaves the image to Pillow."""
    if not data.startswith(b"\xff\xd8"):
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        _check_size(width, height)
        if colours in ("CMYK", "YCCK"):
            return None
        if b"Exif\0" in data[:131072] and Image.open(io.BytesIO(data)).getexif().get(_EXIF_ORIENTATION, 1) != 1:
            return None
        return np.asarray(simplejpeg.decode_jpeg(data, "RGB", fastdct=True))
    except (ValueError, KeyError):
        return None


def fit_to_frame(pixels: Array, settings: Preprocessing) -> Array:
    """Resize the image, and then crop or pad it."""
    if not settings.sides:
        return pixels
    if settings.is_preset_crop and settings.preset == "tensorflow" and settings.resize:
        return _crop_as_tensorflow(pixels, settings.sides[0], settings.resize)
    placement = plan_placement(pixels.shape, settings)
    height, width = placement.resized
    if height * width > MAX_IMAGE_PIXELS:
        raise BadImageError(f"it is {pixels.shape[1]:,} × {pixels.shape[0]:,}, which is too thin to resize")
    resize = partial(_resize_as_pillow, settings) if settings.is_for_pytorch else _resize_as_opencv
    return placement.into_frame(np.atleast_3d(resize(pixels, width, height)), settings.pad_value or 0)


def _resize_as_pillow(settings: Preprocessing, pixels: Array, width: int, height: int) -> Array:
    if pixels.dtype != np.uint8 or pixels.shape[2] not in (1, 3):
        raise InputError(f"the {settings.preset} preset resizes uint8 images, not {pixels.dtype} {pixels.shape}")
    image = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
    return np.asarray(image.resize((width, height), Image.Resampling[(settings.interpolation or "bilinear").upper()]))


def _resize_as_opencv(pixels: Array, width: int, height: int) -> Array:
    import cv2

    cv2.setNumThreads(0)  # Images are decoded in parallel already.
    return np.asarray(cv2.resize(pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32), (width, height)))


def _crop_as_tensorflow(pixels: Array, size: int, shorter: int) -> Array:
    """Resize and crop in one affine map, which TensorFlow 1's bilinear resize is, having no half-pixel centres."""
    import cv2

    cv2.setNumThreads(0)  # Images are decoded in parallel already.
    ratio = np.float32(shorter) / np.float32(min(pixels.shape[:2]))  # In float32, so that it rounds as TensorFlow's.
    steps, starts = [], []  # For each axis, in source pixels: how far apart the results lie, and where the first does.
    for side in pixels.shape[:2]:
        resized = max(size, int(np.float32(side) * ratio))
        steps.append(float(np.float32(side) / np.float32(resized)))
        starts.append((resized - size) // 2 * steps[-1])
    # The part of the source that is needed. The 2 covers rounding down, and the neighbour that interpolation reads.
    rows = slice(int(starts[0]), int(starts[0] + size * steps[0]) + 2)
    columns = slice(int(starts[1]), int(starts[1] + size * steps[1]) + 2)
    if steps == [1, 1]:
        return pixels[rows, columns][:size, :size].astype(np.float32)
    matrix = np.array([[steps[1], 0, starts[1] % 1], [0, steps[0], starts[0] % 1]])
    flags, centre = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, pixels[rows, columns].astype(np.float32)
    # An older OpenCV, which is all that NumPy 1 allows, rounds each position to a 32nd of a pixel.
    if (cv2.getVersionMajor(), cv2.getVersionMinor()) < (4, 12):
        return _interpolate(centre, starts, steps, size)
    return np.atleast_3d(cv2.warpAffine(centre, matrix, (size, size), flags=flags, borderMode=cv2.BORDER_REPLICATE))


def _interpolate(pixels: Array, starts: Sequence[float], steps: Sequence[float], size: int) -> Array:
    from scipy.ndimage import affine_transform

    offsets, shape = [starts[0] % 1, starts[1] % 1, 0], (size, size, pixels.shape[2])
    return np.asarray(affine_transform(pixels, [*steps, 1], offsets, shape, order=1, mode="nearest"))


def normalise(batch: Array, settings: Preprocessing, dtype: str) -> Array:
    """Scale channels-last samples, then set their type and layout."""
    if settings.channel_order == "BGR":
        if batch.ndim != 4 or batch.shape[3] != 3:
            raise InputError(f"channel_order BGR needs samples of [height, width, 3], not {list(batch.shape[1:])}")
        batch = batch[..., ::-1]
    if settings.layout == "NCHW":
        if batch.ndim != 4:
            raise InputError(f"layout NCHW needs samples of [height, width, channels], not {list(batch.shape[1:])}")
        batch = batch.transpose(0, 3, 1, 2)
    if settings.divide_by or settings.mean or settings.std:
        batch = batch.astype(np.float32, order="C")
        channel_axis = 1 if settings.layout == "NCHW" else batch.ndim - 1
        if settings.divide_by:
            batch /= np.float32(settings.divide_by)
        if settings.mean:
            batch -= _per_channel("mean", settings.mean, batch, channel_axis)
        if settings.std:
            batch /= _per_channel("std", settings.std, batch, channel_axis)
    if dtype == "uint8" and batch.dtype != np.uint8:
        whole = settings.image_size or np.array_equal(batch, np.floor(batch))
        if settings.divide_by or settings.std or not (whole and batch.min() >= 0 and batch.max() < 256):
            raise InputError("dtype uint8 needs whole values from 0 to 255; use float32 for scaled data")
    return np.ascontiguousarray(batch, dtype)


def _per_channel(argument: str, values: list[float], batch: Array, axis: int) -> Array:
    """Shape one value, or one for each channel, so that it broadcasts along the batch's channel axis."""
    channels = batch.shape[axis] if axis else 1
    if len(values) not in (1, channels):
        raise InputError(f"{argument} has {len(values)} values, for samples of {list(batch.shape[1:])}")
    later_axes = batch.ndim - 1 - axis
    return np.array(values, np.float32).reshape(-1, *[1] * later_axes)


def reshape(batch: Array, settings: Preprocessing) -> Array:
    if settings.shape is None:
        return batch
    if batch[0].size != np.prod(settings.shape):
        raise InputError(f"shape is {settings.shape}, which does not fit samples of {list(batch.shape[1:])}")
    if _would_scramble(batch.shape[1:], settings.shape):
        raise InputError(
            f"shape is {settings.shape}, which would scramble samples of {list(batch.shape[1:])}, since it moves no "
            f"axis. To put the channels first, use {option('layout', 'NCHW')}; to swap other axes, transpose the source"
        )
    return batch.reshape(len(batch), *settings.shape)


def _would_scramble(shape: Sequence[int], new_shape: Sequence[int]) -> bool:
    """Tell a reshape that mixes up an image's or a table's axes from one that only joins or splits some."""
    sizes, new_sizes = ([size for size in sizes if size != 1] for sizes in (shape, new_shape))
    ends, new_ends = set(np.cumprod(sizes).tolist()), set(np.cumprod(new_sizes).tolist())
    only_joins_or_splits = ends <= new_ends or new_ends <= ends
    return not only_joins_or_splits and (len(sizes) > 2 or sorted(sizes) == sorted(new_sizes))
