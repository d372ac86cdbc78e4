"""Datum messages to and from (channels, height, width) arrays."""

import functools
import math
import re
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from ..devices.formats import Array, Shape
from ..errors import DataError
from ..proto import caffe_pb2
from .images import Colours, decode_image
from .jpeg import Canvas, File
from .lists import Label

_LONGEST_TAIL = 16  # a label and `encoded`
# How a Datum starts: with any of its three sizes, then with the tag and the length of its data.
_HEAD = re.compile(rb"(?:[\x08\x10\x18][\x80-\xff]{0,4}[\x00-\x7f]){0,3}\x22([\x80-\xff]{0,3}[\x00-\x7f])")


def _label_fields(label: Label | None) -> dict[str, Any]:
    return {"labels" if isinstance(label, tuple) else "label": label}


def record_of(image: Array, label: Label | None = None) -> bytes:
    """Bytes are stored as they are, and other numbers as float32."""
    channels, height, width = image.shape
    datum = caffe_pb2.Datum(channels=channels, height=height, width=width, **_label_fields(label))
    if image.dtype == np.uint8:
        datum.data = image.tobytes()
    else:
        datum.float_data.extend(image.ravel().tolist())
    return datum.SerializeToString()


def encoded_record_of(content: bytes, label: Label) -> bytes:
    return caffe_pb2.Datum(data=content, encoded=True, **_label_fields(label)).SerializeToString()


def image_in(datum: Any, colours: Colours, canvas: Canvas | None = None) -> Array:
    """`colours` and `canvas` are for encoded images only."""
    data = datum.data
    if datum.encoded:
        return decode_image(data, colours, canvas)
    shape = datum.channels, datum.height, datum.width
    count = len(data) or len(datum.float_data)
    if min(shape) < 1 or count != math.prod(shape):
        raise DataError(f"is damaged, or is not a Datum: it holds {count} values for the shape {shape}")
    return (np.frombuffer(data, np.uint8) if data else np.array(datum.float_data, np.float32)).reshape(shape)


@functools.lru_cache(maxsize=1 << 16)
def _label_in(tail: bytes, encoded: bool = False) -> int | None:
    """None if the fields that follow the pixels say anything else."""
    try:
        datum = caffe_pb2.Datum.FromString(tail)
    except DecodeError:
        return None
    plain = datum.encoded == encoded and all(field.name in ("label", "encoded") for field, _ in datum.ListFields())
    return datum.label if plain else None


def _datum(record: Any) -> Any:
    try:
        return caffe_pb2.Datum.FromString(bytes(record))
    except DecodeError:
        raise DataError("is damaged, or is not a Datum") from None


class RecordParser:
    """Raw records of one shape all start with the same bytes. Once those are known, the pixels need no parsing."""

    def __init__(self, colours: Colours = "as stored") -> None:
        self._colours = colours
        self._layout: tuple[bytes, Shape, int] | None = None  # what comes before the pixels, their shape, their end

    def view(self, record: Any) -> tuple[Array, int] | None:
        """The image, in the record's own memory, and its label; or None if the record needs `parse`."""
        if self._layout:
            head, shape, end = self._layout
            if end <= len(record) <= end + _LONGEST_TAIL and record[: len(head)] == head:
                label = _label_in(bytes(record[end:]))
                return None if label is None else (np.ndarray(shape, np.uint8, record, len(head)), label)
        return None

    def file(self, record: Any) -> tuple[File, Label, int]:
        """An encoded image, or else no bytes; the label; and where the image starts in the record, or -1 for a copy."""
        if head := _HEAD.match(record):
            start, size = head.end(), 0
            for digit in head[1][::-1]:
                size = size << 7 | digit & 0x7F
            tail = record[start + size :]
            if len(tail) <= _LONGEST_TAIL and (label := _label_in(bytes(tail), True)) is not None:
                return record[start : start + size], label, start
        datum = _datum(record)
        return datum.data if datum.encoded else b"", tuple(datum.labels) or datum.label, -1

    def parse(self, record: Any, canvas: Canvas | None = None) -> tuple[Array, Label]:
        datum = _datum(record)
        image = image_in(datum, self._colours, canvas)
        if self._layout is None and not datum.encoded and image.dtype == np.uint8:
            head = record_of(image)[: -image.size]
            self._layout = head, image.shape, len(head) + image.size
        return image, tuple(datum.labels) or datum.label
