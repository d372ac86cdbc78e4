"""How a kernel reports bad data without making the host wait.

A kernel writes the offending value into pinned host memory, which the GPU can address. Looking costs the host
one read and no copy, so it looks whenever it has synchronised anyway, and before each pass.
"""

import weakref
from collections.abc import Callable

from ..errors import DataError
from .formats import Array

_watched: "weakref.WeakValueDictionary[int, Fault]" = weakref.WeakValueDictionary()


class Fault:
    def __init__(self, record: Array, describe: Callable[[float], str], settle: Callable[[], None]) -> None:
        """`record` is two zeroed doubles in pinned memory: a flag and the value. See `report` in common.cuh."""
        self.address: int = record.ctypes.data
        self._record = record
        self._describe = describe
        self._settle = settle
        _watched[id(self)] = self

    def raise_if_reported(self) -> None:
        if self._record[0]:
            self._settle()  # queued passes would report the same value again
            self._record[0] = 0
            raise DataError(self._describe(float(self._record[1])))


def raise_reported() -> None:
    for reference in _watched.valuerefs():
        if fault := reference():
            fault.raise_if_reported()
