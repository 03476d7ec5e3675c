"""A folder with a mask for each image: a grey or palette picture whose values are class numbers."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from airflow_plugin.core.data.blocks import Array
from airflow_plugin.core.data.box_files import files_beside
from airflow_plugin.core.data.limits import MAX_IMAGE_PIXELS
from airflow_plugin.core.data.placement import IGNORED_PIXEL, MASK, Placement
from airflow_plugin.core.data.recipes import BadImageError
from airflow_plugin.core.documents.tensor import Tensor
from airflow_plugin.core.wording.errors import InputError, first_line

_OTHER_VALUES = "*"


class MaskLabels:
    def __init__(self, folder: Path, mask_files: list[str], files: list[str], label_map: dict[str, int] | None) -> None:
        self._folder, self._by_row = folder, files_beside(mask_files, files)
        if not self._by_row:
            raise InputError(f'{folder} has no mask that is named like an image, such as "{files[0]}"')
        self._new_values = _table_of(label_map) if label_map else None
        self.tensor = Tensor(name=MASK, dtype="uint8", shape=(-1, -1))

    def placed(self, row: int, placement: Placement) -> Array:
        if row not in self._by_row:
            raise BadImageError(f"it has no mask in {self._folder}")
        path = self._folder / self._by_row[row]
        mask = _read_mask(path)
        height, width = placement.original
        if not np.isclose(mask.shape[0] / mask.shape[1], height / width, rtol=0.05):
            raise BadImageError(f"it is {width} × {height}, but its mask {path} is {mask.shape[1]} × {mask.shape[0]}")
        return placement.place_mask(mask if self._new_values is None else self._new_values[mask])


def _table_of(label_map: dict[str, int]) -> Array:
    """Return the new value of every possible old one. Ignored pixels stay so, unless the map names them."""
    table = np.arange(2**16, dtype=np.uint16)
    if _OTHER_VALUES in label_map:
        table[table != IGNORED_PIXEL] = label_map[_OTHER_VALUES]
    for old, new in label_map.items():
        if old != _OTHER_VALUES:
            table[int(old)] = new
    return table


def _read_mask(path: Path) -> Array:
    """Return a palette's indices, and never its colours."""
    try:
        with Image.open(path, formats=("PNG", "BMP", "GIF", "TIFF", "PPM", "JPEG", "WEBP")) as image:
            if image.format in ("JPEG", "MPO"):
                raise InputError(f"the mask {path} is a JPEG, which blurs its class numbers; save masks as PNG")
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise BadImageError(f"its mask {path} has over {MAX_IMAGE_PIXELS:,} pixels")
            mask = np.asarray(ImageOps.exif_transpose(image))
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise BadImageError(f"its mask {path} is damaged: {first_line(error, 120)}") from None
    if mask.ndim == 3:
        if mask.shape[2] > 2 and (mask[..., 1:3] != mask[..., :1]).any():
            raise InputError(f"the mask {path} holds colours; save it in grey or with a palette, one value a class")
        mask = mask[..., 0]
    if mask.dtype.kind == "f" or not 0 <= mask.min() <= mask.max() < 2**16:
        raise InputError(f"the mask {path} holds values that are no class numbers")
    return mask.astype(np.uint8 if mask.max() < 256 else np.uint16)
