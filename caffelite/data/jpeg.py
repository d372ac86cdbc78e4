"""A shortcut for ordinary colour JPEGs. Pillow parses headers and exports pixels under the GIL, which limits a pool."""

import functools
import io

import numpy as np

from ..devices.formats import Array

_START_OF_IMAGE, _START_OF_SCAN = b"\xff\xd8", b"\xff\xda"
_SCAN_HEADER = 14  # bytes, for three components
_LONGEST_HEADER = 8192


@functools.lru_cache(maxsize=256)
def _plain_size(header: bytes) -> tuple[int, int] | None:
    """A converter gives all its JPEGs one header, so it is parsed once."""
    from PIL import Image

    try:
        image = Image.open(io.BytesIO(header), formats=["JPEG"])
    except OSError:
        return None
    return image.size if image.mode == "RGB" and "exif" not in image.info else None


def decode_plain_jpeg(content: bytes) -> Array | None:
    """A (3, height, width) view in BGR order, or None if this is anything else."""
    from PIL import Image

    scan = content.find(_START_OF_SCAN, 0, _LONGEST_HEADER) if content.startswith(_START_OF_IMAGE) else -1
    if scan < 0 or (size := _plain_size(content[: scan + _SCAN_HEADER])) is None:
        return None
    pixels: Array = np.empty((size[1], size[0], 4), np.uint8)
    image = Image.frombuffer("RGBX", size, pixels, "raw", "RGBX", 0, 1)
    image.frombytes(content, "jpeg", "RGBX", "")
    # Pillow clears `readonly` when it gives an image memory of its own.
    return (pixels if image.readonly else np.asarray(image)).transpose(2, 0, 1)[2::-1]
