"""The headers of the JPEGs that the GPU decodes: baseline ones in a single scan, without restart markers.

Whatever is unusual gives None, and so is left to Pillow, which knows what is allowed and what to say if it is not.
"""

import struct
from typing import NamedTuple

from .jpeg import START_OF_SCAN, File, plain_header

_QUANTISERS, _CODES, _RESTARTS, _ADOBE = 0xFFDB, 0xFFC4, 0xFFDD, 0xFFEE
_SEQUENTIAL_FRAMES = 0xFFC0, 0xFFC1
_END_OF_IMAGE, _WHOLE_SPECTRUM, _ADOBES_YCBCR = b"\xff\xd9", b"\x00\x3f\x00", b"\x01"
_LUMA_SAMPLINGS = {0x11: (0, 0), 0x21: (1, 0), 0x22: (1, 1)}  # whether the colours have half the columns, and rows
_NAMES_OF_YCBCR = b"\x01\x02\x03", b"\x00\x01\x02"
_SIDES = range(5, 65501)  # libjpeg does not interpolate the colours of a narrower one, and refuses a larger
FIELDS = struct.Struct("=15i")  # the start of a Picture in gpu_jpeg.cu


class Baseline(NamedTuple):
    header: bytes  # all that comes before the coded pixels
    shape: tuple[int, ...]
    blocks: int  # of 8 x 8 samples
    fields: bytes


def _tables(content: bytes, marker: int, at: int, end: int, found: dict[tuple[int, int], int]) -> bool:
    """Notes where each table in a segment starts, by its marker and its name. False if one is unusual."""
    while at < end <= len(content):
        name, size = content[at], 64 if marker == _QUANTISERS else 16 + sum(content[at + 1 : at + 17])
        if name & ~(0x03 if marker == _QUANTISERS else 0x13) or size > 16 + 256:
            return False
        found[marker, name] = at + 1
        at += 1 + size
    return at == end


def baseline(file: File, heeds_exif: bool, last: Baseline | None = None) -> Baseline | None:
    """A converter gives all its JPEGs one header, so `last` is tried first."""
    if file[-2:] != _END_OF_IMAGE:
        return None
    if last and bytes(file[: len(last.header)]) == last.header:
        return last
    content = bytes(file)
    if (header := plain_header(content, heeds_exif)) is None:
        return None
    (channels, height, width), segments = header
    tables: dict[tuple[int, int], int] = {}
    frame = b""
    for marker, start, end in segments:
        if marker in (_QUANTISERS, _CODES):
            if not _tables(content, marker, start, end, tables):
                return None
        elif marker in _SEQUENTIAL_FRAMES:
            frame = content[start + 6 : end]
        elif (marker == _RESTARTS and content[start:end] != b"\0\0") or (
            marker == _ADOBE and channels == 3 and content[start + 11 : end] != _ADOBES_YCBCR
        ):
            return None
    assert marker == START_OF_SCAN
    scan, names = content[start:end], frame[::3]
    if (
        len(frame) != 3 * channels
        or len(scan) != 4 + 2 * channels
        or (scan[0], scan[1:-3:2], scan[-3:]) != (channels, names, _WHOLE_SPECTRUM)
        or frame[1] not in _LUMA_SAMPLINGS
        or (channels == 3 and (names not in _NAMES_OF_YCBCR or frame[4::3] != b"\x11\x11"))
        or width not in _SIDES
        or height >= _SIDES.stop
    ):
        return None
    places = []
    for at in 0, channels // 2, channels - 1:
        codes = scan[2 + 2 * at]
        wanted = (_QUANTISERS, frame[2 + 3 * at]), (_CODES, codes >> 4), (_CODES, 0x10 | codes & 15)
        places += [tables.get(table, 0) for table in wanted]
    if not all(places):
        return None
    across, down = _LUMA_SAMPLINGS[frame[1]] if channels == 3 else (0, 0)
    blocks = -(-height >> 3 + down) * -(-width >> 3 + across) * ((1 << across + down) + channels - 1)
    fields = FIELDS.pack(channels, height, width, across, down, end, *places)
    return Baseline(content[:end], (channels, height, width), blocks, fields)
