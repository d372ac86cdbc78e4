"""The names and sizes of the pictures that a detector is tested on, from a `name_size_file`."""

from typing import Any, NamedTuple

import numpy as np

from ...blob import Value, blob_of
from ...data.lists import read_lines, whole_number
from ...devices.formats import FLOAT64, Array
from ...errors import DataError
from ...proto.schema import enum_name
from ..base import positive


class Picture(NamedTuple):
    name: str
    height: int
    width: int


def _read_pictures(path: str) -> list[Picture]:
    pictures = []
    for number, text in read_lines(path):
        name, *sides = text.rsplit(None, 2)
        height, width = [whole_number(side) or 0 for side in sides] if len(sides) == 2 else (0, 0)
        if min(height, width) < 1:
            raise DataError(f"{path}: line {number}: {text[:200]!r} needs a name, then a height and a width in pixels")
        pictures.append(Picture(name, height, width))
    return pictures


class Pictures:
    """They are taken in order, round and round. `position` is a carried value, so snapshots keep it."""

    def __init__(self, settings: Any) -> None:
        """From settings that have a `name_size_file` and a `resize_param`."""
        self.listed, self._resize = _read_pictures(settings.name_size_file), settings.resize_param
        self._mode, self.position = enum_name(self._resize, "resize_mode"), Value(FLOAT64, (1,))
        if self._mode != "WARP":
            positive("resize_param's height", self._resize.height)
            positive("resize_param's width", self._resize.width)

    def take(self, count: int) -> list[int]:
        """The next ones' places in the list."""
        position = blob_of(self.position).data
        first = int(position[0])
        position[0] = (first + count) % len(self.listed)
        return [(first + at) % len(self.listed) for at in range(count)]

    def in_pixels(self, place: int, boxes: Array) -> Array:
        """Boxes in fractions of the net's input, clipped and scaled to the picture as it was before any resizing."""
        (_, height, width), resize = self.listed[place], self._resize
        sides = np.array([width, height] * 2, boxes.dtype)
        wanted = np.array([resize.width, resize.height] * 2, boxes.dtype)
        if self._mode == "FIT_LARGE_SIZE_AND_PAD":
            filled = sides / wanted / (sides / wanted).max()
            unpadded = (boxes - (1 - filled) / 2) / filled
            reaches_picture = ((unpadded[:, :2] < 1) & (unpadded[:, 2:] > 0)).all(axis=1)
            boxes = np.where(reaches_picture[:, None], unpadded, boxes)
        elif self._mode == "FIT_SMALL_SIZE" and resize.height_scale and resize.width_scale:
            scales = np.array([resize.width_scale, resize.height_scale] * 2, boxes.dtype)
            return (boxes * scales).clip(0, sides)
        return boxes.clip(0, 1) * sides
