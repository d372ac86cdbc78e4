"""PGM and PPM files as OpenCV reads them. Pillow stretches samples to the full range, which renumbers a label map."""

import math
import re

import numpy as np

from ..devices.formats import Array

_COMMENT = rb"#[^\r\n]*+"
_HEADER = re.compile(rb"P([2356])" + (rb"(?:\s|" + _COMMENT + rb")++([0-9]{1,10})") * 3 + rb"\s")


def decode_pnm(content: bytes) -> Array | None:
    """A (channels, height, width) view in BGR order, or None if this is anything else. Damage is a ValueError."""
    if (header := _HEADER.match(content)) is None:
        return None
    kind, width, height, maximum = map(int, header.groups())
    if not (width and height and 0 < maximum < 2**16):
        raise ValueError(f"its header gives a size of {width} x {height} and a maximum of {maximum}")
    shape, deep = (height, width, 3 if kind in (3, 6) else 1), maximum > 255
    count, body = math.prod(shape), memoryview(content)[header.end() :]
    if count * (1 + deep) > len(body):
        raise ValueError(f"it has {len(body)} bytes for {count} samples")
    if kind in (5, 6):
        samples = np.frombuffer(body, np.uint8)[:: 1 + deep][:count]  # the high byte comes first
    else:
        words = re.sub(_COMMENT, b" ", body).split(maxsplit=count)[:count]
        if len(words) < count or not b"".join(words).isdigit():
            raise ValueError(f"it does not hold {count} whole numbers")
        numbers = np.fromiter(map(int, words), np.int64).clip(max=maximum)
        samples = (numbers >> 8 if deep else numbers * 255 // maximum).astype(np.uint8)
    return samples.reshape(shape).transpose(2, 0, 1)[::-1]
