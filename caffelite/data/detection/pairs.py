"""The lists of `convert_annoset` and `get_image_size`: lines of `picture annotation`."""

import os
import re
from typing import NamedTuple

from ...errors import DataError
from ..images import ENCODINGS
from ..lists import read_lines

_AFTER_A_PICTURE = re.compile(rf"(.+?\.(?:{'|'.join(ENCODINGS)}))\s+(.+)", re.IGNORECASE)


class Pair(NamedTuple):
    picture: str
    annotation: str
    line: int


def read_pairs(path: str) -> list[Pair]:
    """Names may have spaces: the first ends at a picture's extension, or else at the last space."""
    pairs = []
    for number, text in read_lines(path):
        names = found.groups() if (found := _AFTER_A_PICTURE.fullmatch(text)) else text.rsplit(None, 1)
        if len(names) != 2:
            raise DataError(f"{path}: line {number}: {text[:200]!r} needs a picture, then a space, then its annotation")
        pairs.append(Pair(names[0], names[1], number))
    return pairs


def stem(name: str) -> str:
    return os.path.splitext(os.path.basename(name))[0]
