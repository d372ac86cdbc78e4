"""Reading and writing a message's large fields without a copy.

protobuf copies a field twice each way, which is most of the time and memory that loading or saving weights would take.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from ..process.files import FilePath, replacing

_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_LONGEST_VARINT = 10
_MOST_FIELDS = 1_000_000


def _varint(content: memoryview, start: int) -> tuple[int, int]:
    """The number, and where it ends."""
    number = 0
    for at, byte in enumerate(content[start : start + _LONGEST_VARINT]):
        number |= (byte & 0x7F) << 7 * at
        if byte < 0x80:
            return number, start + at + 1
    raise DecodeError


def split(content: memoryview, message_class: Any, *names: str) -> tuple[Any, dict[str, list[memoryview]]]:
    """The message without the named fields, and a view of each of their values. Raises DecodeError."""
    wanted = {message_class.DESCRIPTOR.fields_by_name[name].number: name for name in names}
    views: dict[str, list[memoryview]] = {name: [] for name in names}
    rest, start = bytearray(), 0
    for _ in range(_MOST_FIELDS):
        if start == len(content):
            break
        tag, value = _varint(content, start)
        number, kind = divmod(tag, 8)
        if kind == _DELIMITED:
            size, value = _varint(content, value)
            end = value + size
        elif number in wanted:  # unpacked numbers, which only protobuf reads quickly
            break
        elif kind == _VARINT:
            end = _varint(content, value)[1]
        elif kind in _FIXED_SIZES:
            end = value + _FIXED_SIZES[kind]
        else:
            raise DecodeError
        if not number or end > len(content):
            raise DecodeError
        if number in wanted:
            views[wanted[number]].append(content[value:end])
        else:
            rest += content[start:end]
        start = end
    else:
        raise DecodeError
    return message_class.FromString(b"".join([rest, content[start:]])), views


class Numbers(NamedTuple):
    """An array that is converted only while it is written."""

    array: Any
    dtype: str


Piece = bytes | Numbers  # of a message's bytes. Its fields may come in any order.


def _encoded_varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _encoded_varint(number >> 7)


def delimited(message_class: Any, name: str, content: Sequence[Piece]) -> list[Piece]:
    """A field that holds a message or packed numbers."""
    size = sum(len(p) if isinstance(p, bytes) else p.array.size * np.dtype(p.dtype).itemsize for p in content)
    tag = message_class.DESCRIPTOR.fields_by_name[name].number * 8 + _DELIMITED
    return [_encoded_varint(tag) + _encoded_varint(size), *content]


def write_pieces(path: FilePath, pieces: Iterable[Piece]) -> None:
    with replacing(path) as file:
        for piece in pieces:
            file.write(piece if isinstance(piece, bytes) else np.ascontiguousarray(piece.array, piece.dtype).data)
