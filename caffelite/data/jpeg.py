"""A shortcut for ordinary JPEGs. Pillow parses headers and exports pixels under the GIL, which limits a pool.

Here its decoder writes into memory of ours, in the form that libjpeg-turbo makes: a byte for each pixel of a grey
picture, and a word of red, green, blue and padding for each of a colour one.
"""

import struct
from typing import Any

import numpy as np

from ..devices.formats import Array, Shape

File = bytes | memoryview  # an image file's content

WORD = np.dtype(np.uint32)
_START_OF_IMAGE, START_OF_SCAN, _EXIF_SEGMENT = b"\xff\xd8", 0xFFDA, 0xFFE1
_FRAMES = 0xFFC0, 0xFFC1, 0xFFC2  # with Huffman codes: baseline, extended and progressive
_TABLES_AND_NOTES = frozenset([0xFFC4, 0xFFDB, 0xFFDD, 0xFFFE, *range(0xFFE0, 0xFFF0)])
_SEGMENT, _FRAME = struct.Struct(">HH"), struct.Struct(">4xBHHB")
_MOST_PIXELS = 1 << 24  # Pillow looks at larger ones itself, and refuses those that would fill the memory


def plain_header(content: bytes, heeds_exif: bool) -> tuple[Shape, list[tuple[int, int, int]]] | None:
    """Of a grey or colour JPEG with an orderly header: its shape, and each segment's marker, start and end."""
    at, last = 2, len(content) - _FRAME.size if content.startswith(_START_OF_IMAGE) else 0
    shape, segments = None, []
    while at <= last:
        marker, length = _SEGMENT.unpack_from(content, at)
        segments.append((marker, at + _SEGMENT.size, end := at + 2 + length))
        if marker in _TABLES_AND_NOTES:
            if marker == _EXIF_SEGMENT and heeds_exif and content.startswith(b"Exif", at + _SEGMENT.size):
                return None
        elif marker in _FRAMES and shape is None:
            bits, height, width, channels = _FRAME.unpack_from(content, at)
            if bits != 8 or channels not in (1, 3) or not 0 < height * width <= _MOST_PIXELS:
                return None
            shape = channels, height, width
        else:
            return (shape, segments) if shape and marker == START_OF_SCAN else None
        at = end
    return None


def planes_of(memory: Array) -> Array:
    """Words (..., height, width) as a view (..., 3, height, width) in BGR order. Other arrays are planes already."""
    if memory.dtype != WORD:
        return memory
    return memory.view(np.uint8).reshape(*memory.shape, 4)[..., 2::-1].swapaxes(-1, -2).swapaxes(-2, -3)


def words_of(planes: Array) -> Array | None:
    """The array that `planes_of` was given, if `planes` is all of what it returned."""
    base = planes.base
    if isinstance(base, np.ndarray) and base.dtype == WORD and planes.shape == (3, *base.shape):
        return base if planes.strides == (-1, *base.strides) else None
    return None


class Canvas:
    """Memory that JPEGs of one shape can be decoded into: words (height, width), or bytes (1, height, width)."""

    def __init__(self, memory: Array) -> None:
        from PIL import Image

        self.planes: Array = planes_of(memory)
        self._mode = "RGBX" if memory.dtype == WORD else "L"
        pixels: Any = memory.data.cast("B")
        self._image = Image.frombuffer(self._mode, memory.shape[:-3:-1], pixels, "raw", self._mode, 0, 1)

    @classmethod
    def of_shape(cls, shape: Shape) -> "Canvas":
        return cls(np.empty(shape[1:], WORD) if shape[0] == 3 else np.empty(shape, np.uint8))

    def decode(self, content: bytes) -> Array:
        """The JPEG must have its height and width. The result is `planes` if the pixels are there."""
        image = self._image
        image.frombytes(content, "jpeg", self._mode, "")
        # Pillow clears `readonly` when it gives an image memory of its own.
        return self.planes if image.readonly else np.atleast_3d(np.array(image)).transpose(2, 0, 1)[2::-1]
