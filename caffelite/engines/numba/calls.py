"""A kernel with its arguments, as words in memory that any thread can run."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import native

_UNIT_WORK = 1 << 14  # values that one thread moves in a few microseconds
OWN_FLOATS = 1 << 20  # in each thread's scratch memory


def _flatten(given: Any, words: list[Any], kinds: list[Any]) -> None:
    fixed = getattr(given, "fixed", ())
    kinds += [getattr(given, name) for name in fixed]
    for field in given:
        if isinstance(field, np.ndarray):
            words.append(field.ctypes.data)
            kinds.append(field.dtype.char)
        elif isinstance(field, tuple):
            _flatten(field, words, kinds)
        elif isinstance(field, float):
            words += struct.unpack("q", struct.pack("d", field))
            kinds.append("float")
        else:
            words.append(field or 0)
            kinds.append("f" if field is None else type(field).__name__)


class Call:
    """Its words are the kernel's address, the number of units, the arguments, and a table of itself alone."""

    band: Any = None  # see bands.py
    parts: Sequence["Call"] = ()  # the calls that it makes

    def __init__(self, arguments: Any, units: int) -> None:
        words: list[Any] = []
        kinds = [arguments.kernel]
        _flatten(arguments, words, kinds)
        self.arguments, self.units = arguments, units  # which keeps the arrays alive
        self.words = np.array([native.address_of(arguments, tuple(kinds)), units, *words, 0, 0], np.int64)
        self.address = self.words[-2] = self.words.ctypes.data
        self.table = self.address + self.words[:-2].nbytes


def per_unit(values_each: int) -> int:
    """How many items make a unit of work that is worth handing to another thread."""
    return max(_UNIT_WORK // max(values_each, 1), 1)
