"""A folder with a mask for each image: its values are class numbers, or its colours stand for classes."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from airflow_plugin.core.base.errors import InputError, first_line, quoted
from airflow_plugin.core.base.wording import option
from airflow_plugin.core.data.blocks import MAX_IMAGE_PIXELS, Array
from airflow_plugin.core.data.images.placement import IGNORED_PIXEL, MASK, Placement
from airflow_plugin.core.data.images.recipes import BadImageError
from airflow_plugin.core.documents.tensor import Tensor

_OTHER_VALUES = "*"
_VOC_BORDER = 0xE0E0C0
"""The colour in which Pascal VOC marks the pixels to ignore."""


class MaskLabels:
    def __init__(
        self, folder: Path, by_row: dict[int, str], label_map: dict[str, int] | None, colours: dict[int, int] | None
    ) -> None:
        """`label_map` gives classes to colours, and renumbers values, also those that come of `colours`."""
        self._folder, self._by_row, label_map = folder, by_row, label_map or {}
        self._new_values = _table_of({old: new for old, new in label_map.items() if not old.startswith("#")})
        self._colours = {colour: int(self._new_values[value]) for colour, value in (colours or {}).items()}
        self._colours |= {int(old[1:], 16): new for old, new in label_map.items() if old.startswith("#")}
        self._other_colours = label_map.get(_OTHER_VALUES)
        self._dtype = np.uint8 if self._new_values[:256].max() < 256 and len(self._colours) < 256 else np.uint16
        self.tensor = Tensor(name=MASK, dtype="uint8", shape=(-1, -1))

    def placed(self, row: int, placement: Placement) -> Array:
        if row not in self._by_row:
            raise BadImageError(f"it has no mask in {self._folder}")
        path = self._folder / self._by_row[row]
        mask = self._read_classes(path)
        height, width = placement.original
        if not np.isclose(mask.shape[0] / mask.shape[1], height / width, rtol=0.05):
            raise BadImageError(f"it is {width} × {height}, but its mask {path} is {mask.shape[1]} × {mask.shape[0]}")
        return placement.place_mask(mask.astype(self._dtype if mask.max() < 256 else np.uint16))

    def _read_classes(self, path: Path) -> Array:
        """A palette's indices are the classes, unless a map of colours says otherwise."""
        image = _read_mask(path)
        values = np.asarray(image)
        is_coloured = values.ndim == 3 and values.shape[2] > 2 and (values[..., 1:3] != values[..., :1]).any()
        if is_coloured or (self._colours and image.mode in ("P", "RGB", "RGBA")):
            return self._classes_of_colours(np.asarray(image.convert("RGBA"))[..., :3], path)
        values = np.atleast_3d(values)[..., 0]
        if values.dtype.kind == "f" or not 0 <= values.min() <= values.max() < 2**16:
            raise InputError(f"the mask {path} holds values that are no class numbers")
        return self._new_values[values.astype(np.uint16)]

    def _classes_of_colours(self, pixels: Array, path: Path) -> Array:
        found, places = np.unique(pixels @ np.array([1 << 16, 1 << 8, 1], np.uint32), return_inverse=True)
        known = {_VOC_BORDER: IGNORED_PIXEL} | self._colours
        unknown = [f"#{colour:06x}" for colour in found.tolist() if colour not in known]
        if unknown and (self._other_colours is None or not self._colours):
            example = ",".join(f"{colour}={number}" for number, colour in enumerate(unknown[:3], len(self._colours)))
            raise InputError(
                f"the mask {path} holds colours that stand for no class: {quoted(unknown)}. Give CVAT's labelmap.txt "
                f"as classes, or give each colour its class, as in {option('label_map', example)}"
            )
        classes = [known.get(colour, self._other_colours) for colour in found.tolist()]
        return np.array(classes, np.uint16)[places].reshape(pixels.shape[:2])


def _table_of(label_map: dict[str, int]) -> Array:
    """Return the new value of every possible old one. Ignored pixels stay so, unless the map names them."""
    table = np.arange(2**16, dtype=np.uint16)
    if _OTHER_VALUES in label_map:
        table[table != IGNORED_PIXEL] = label_map[_OTHER_VALUES]
    for old, new in label_map.items():
        if old != _OTHER_VALUES:
            table[int(old)] = new
    return table


def _read_mask(path: Path) -> Image.Image:
    try:
        with Image.open(path, formats=("PNG", "BMP", "GIF", "TIFF", "PPM", "JPEG", "WEBP")) as image:
            if image.format in ("JPEG", "MPO"):
                raise InputError(f"the mask {path} is a JPEG, which blurs its class numbers; save masks as PNG")
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise BadImageError(f"its mask {path} has over {MAX_IMAGE_PIXELS:,} pixels")
            return ImageOps.exif_transpose(image)
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise BadImageError(f"its mask {path} is damaged: {first_line(error, 120)}") from None
