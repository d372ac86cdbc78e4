"""Reading an LMDB's data file: a B+ tree of pages, in the 64-bit formats of LMDB 0.9 and 1.0.

The lmdb module writes our databases, but does not read them. It lets a process open a file only once, and scripts open
theirs too; it cannot go to a record by its number; and a missing page is a SIGBUS in it.
"""

import mmap
import os
import struct
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..devices.formats import Array
from ..errors import DataError

Record = tuple[Any, Any]  # the key and the value, as buffers

# By the magic number and version that follow the first page's header: that header's size, and the place in a page
# from which its offsets count.
_FORMATS = {struct.pack("=II", 0xBEEFC0DE, 1): (16, 0), struct.pack("=II", 0xBEEFC0DE, 3): (24, 24)}
_META = struct.Struct("=24xI44x4xHH24x4Q")
_PAGE_NUMBER = struct.Struct("=Q")
_HEADER_END = struct.Struct("=HH2x")  # the page's flags, and where its offsets end
_OFFSET = struct.Struct("=H")
_CHILD = struct.Struct("=IH")  # a branch's node starts with the two parts of a page's number
_NODE = np.dtype([("size", "u4"), ("flags", "u2"), ("key_size", "u2")])  # a leaf's; the key follows, then the value
_BRANCH, _LEAF = 1, 2
_VALUE_HAS_OWN_PAGES = 1
_KEYS_MAY_REPEAT = 4
_DEEPEST = 32
_PAGE_SIZES = [1 << bits for bits in range(8, 17)]
_CHECKED_AT_ONCE = 1 << 16  # records
_DAMAGE = ValueError, IndexError, struct.error


class _Meta(NamedTuple):
    """The first two pages hold one each, and commits overwrite them in turn."""

    page_size: int
    flags: int
    depth: int
    records: int
    root: int
    last_page: int
    commit: int


class MappedRecords(list[Record]):
    mapping: memoryview
    starts: Array  # of the values, in it


class LmdbFile:
    """Records by number, in the order of their keys. Their buffers keep the file mapped for as long as they live."""

    def __init__(self, path: Path, name: str) -> None:
        self._path, self._name = path, name
        try:
            self._load()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Now, and not when garbage is collected: Windows cannot delete a file that is mapped."""
        self._memory = memoryview(b"")
        self._unseen: Iterator[tuple[int, int]] = iter(())

    def _load(self) -> None:
        with self._path.open("rb") as file:
            start, size = file.read(64), os.fstat(file.fileno()).st_size
            found = [sizes for mark, sizes in _FORMATS.items() if start.startswith(mark, sizes[0])]
            if not found:
                raise DataError(f"{self._name}: cannot be opened: it is not a 64-bit LMDB; it starts {start[:24]!r}")
            self._header, self._origin = found[0]
            try:
                self._memory = memoryview(mmap.mmap(file.fileno(), min(size, 1 << 17), access=mmap.ACCESS_READ))
                meta = self._latest_meta()
            except struct.error:
                raise DataError(f"{self._name}: is truncated: it has only {size} bytes") from None
            if meta.flags & _KEYS_MAY_REPEAT:
                raise DataError(f"{self._name}: was made with dupsort; a key must have one record")
            if meta.page_size not in _PAGE_SIZES or not meta.last_page or meta.depth > _DEEPEST:
                raise DataError(f"{self._name}: is damaged: its first two pages make no sense")
            if meta.records > size:
                raise DataError(f"{self._name}: is truncated: it has {size} bytes for {meta.records} records")
            whole = (meta.last_page + 1) * meta.page_size  # a file made with `writemap` is far longer
            self._memory = memoryview(mmap.mmap(file.fileno(), min(size, whole), access=mmap.ACCESS_READ))
        self._meta, self.count = meta, meta.records
        self._unseen = self._leaves_under(meta.root, meta.depth)
        self._leaves, self._firsts = array("q"), array("q", [0])  # where each starts, and its first record's number
        if size < whole:  # sound, if all that is missing are free pages that were never written
            try:
                for first in range(0, self.count, _CHECKED_AT_ONCE):
                    self._find(np.arange(first, min(first + _CHECKED_AT_ONCE, self.count)))
            except _DAMAGE:
                raise DataError(f"{self._name}: is truncated: it has {size} of its {whole} bytes") from None

    def _latest_meta(self) -> _Meta:
        first = _Meta(*_META.unpack_from(self._memory, self._header))
        second = _Meta(*_META.unpack_from(self._memory, first.page_size + self._header))
        return second if second.commit > first.commit else first

    def _leaves_under(self, page: int, depth: int) -> Iterator[tuple[int, int]]:
        """Where each starts, and how many records it has."""
        start = page * self._meta.page_size
        if start >= len(self._memory):
            raise ValueError(f"page {page} is missing")
        flags, end = _HEADER_END.unpack_from(self._memory, start + self._header - _HEADER_END.size)
        count = (self._origin + end - self._header) // _OFFSET.size
        kind = _LEAF if depth == 1 else _BRANCH
        if _PAGE_NUMBER.unpack_from(self._memory, start) != (page,) or not flags & kind or count < 1 or depth < 1:
            raise ValueError(f"page {page} is not what the tree needs there")
        if kind == _LEAF:
            yield start, count
            return
        for (offset,) in _OFFSET.iter_unpack(self._memory[start + self._header :][: count * _OFFSET.size]):
            low, high = _CHILD.unpack_from(self._memory, start + self._origin + offset)
            yield from self._leaves_under(high << 32 | low, depth - 1)

    def _gather(self, starts: Array, dtype: np.dtype[Any]) -> Array:
        """One item from each place. Inside NumPy, the disk is not waited for under the GIL."""
        places = starts[:, None] + np.arange(dtype.itemsize)
        return np.frombuffer(self._memory, np.uint8).take(places).view(dtype)[:, 0]

    def _find(self, numbers: Array) -> tuple[Array, Array, Array, Array]:
        """Where the keys start and end, then the values. Leaves are visited only when needed, and remembered."""
        last = int(numbers.max())
        while last >= self._firsts[-1]:
            if (found := next(self._unseen, None)) is None:
                raise ValueError(f"only the first {self._firsts[-1]} records can be reached")
            self._leaves.append(found[0])
            self._firsts.append(self._firsts[-1] + found[1])
        leaves = np.asarray(self._firsts).searchsorted(numbers, side="right") - 1
        pages, turns = np.asarray(self._leaves)[leaves], numbers - np.asarray(self._firsts)[leaves]
        starts = pages + self._origin + self._gather(pages + self._header + _OFFSET.size * turns, np.dtype(np.uint16))
        nodes, keys = self._gather(starts, _NODE), starts + _NODE.itemsize
        key_ends = keys + nodes["key_size"]
        values = key_ends + (key_ends & 1 if self._origin else 0)  # LMDB 1.0 pads keys to an even size
        if (apart := nodes["flags"] & _VALUE_HAS_OWN_PAGES != 0).any():
            own_pages = self._gather(values[apart], np.dtype(np.uint64)).clip(max=len(self._memory))
            values[apart] = own_pages * self._meta.page_size + self._header
        ends = values + nodes["size"]
        if ends.max() > len(self._memory):
            raise ValueError("a value lies past the end of the file")
        return keys, key_ends, values, ends

    def records(self, numbers: Sequence[int]) -> list[Record]:
        """Numbers past the end wrap round."""
        if self._latest_meta() != self._meta:  # a writer may reuse the pages of earlier commits
            self._load()
        if not self.count:
            raise DataError(f"{self._name}: the database is empty")
        wrapped, memory = np.fromiter(numbers, np.int64, len(numbers)) % self.count, self._memory
        try:
            places = _, _, values, ends = self._find(wrapped)
        except _DAMAGE as error:
            raise DataError(f"{self._name}: is damaged in the batch from record number {wrapped[0]}: {error}") from None
        self._fetch(values, ends - values)
        records = MappedRecords((memory[a:b], memory[c:d]) for a, b, c, d in zip(*(each.tolist() for each in places)))
        records.mapping, records.starts = memory, values
        return records

    def _fetch(self, starts: Array, sizes: Array) -> None:
        """Touch each page of the values, so that later reads under the GIL find them in memory."""
        counts = -(-sizes // mmap.PAGESIZE)
        turns = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
        self._gather(starts.repeat(counts) + turns * mmap.PAGESIZE, np.dtype(np.uint8))
