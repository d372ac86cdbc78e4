"""Rows of named data sets in a list of HDF5 files."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..devices.formats import Array, Shape
from ..errors import DataError, did_you_mean
from .draws import Purpose, permutation
from .hdf5_files import hdf5_errors, opened_briefly, unfinished_files
from .lists import pinned_path, read_lines
from .prefetch import Fill
from .slot import Slot
from .workers import Workers

_MOST_HELD = 128 << 20  # bytes of rows
_FEWEST_READ = 2 << 20  # so that opening the file costs little beside reading it


class _File(NamedTuple):
    path: str
    place: str
    rows: int = 0
    chunk_rows: int = 1


class _Block(NamedTuple):
    """Consecutive rows in memory, from each data set."""

    file: _File
    rows: range
    arrays: list[Array]


def _without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


class Hdf5Reader:
    """As in Caffe, `shuffle` orders the files anew in each epoch, and the rows within each file.

    Rows are read a block at a time, and no file is open in between.
    """

    def __init__(self, source: str, names: Sequence[str], batch: int, shuffle: bool, dtype: str) -> None:
        self._names, self._batch, self._shuffle, self._dtype = list(names), batch, shuffle, dtype
        self._row_shapes: list[Shape] = []
        self._files: list[_File] = []
        self._unfinished = unfinished_files()
        for number, text in read_lines(source):
            # Caffe splits at any space, so one line may name several files.
            several = not os.path.exists(text) and all(map(os.path.exists, text.split()))
            for name in text.split() if several else [text]:
                file = _File(pinned_path(name), f"{source}: line {number}: {name[:500]}")
                with self._data_sets(file) as data_sets:
                    chunk_rows = max((data_set.chunks or (1,))[0] for data_set in data_sets)
                    self._files.append(file._replace(rows=len(data_sets[0]), chunk_rows=chunk_rows))
        self._rows = np.array([file.rows for file in self._files])
        self._total = int(self._rows.sum())
        if not self._total:
            raise DataError(f"{source}: its files hold no rows")
        row_bytes = max(sum(map(math.prod, self._row_shapes)) * np.dtype(dtype).itemsize, 1)
        self._most_rows, self._fewest_rows = max(_MOST_HELD // row_bytes, 1), max(_FEWEST_READ // row_bytes, 1)
        # As in Caffe, a lone file is read now, and whatever becomes of it later changes nothing.
        lone = len(self._files) == 1 and self._total <= self._most_rows
        self._lone = self._block(self._files[0], range(self._total)) if lone else None

    @contextlib.contextmanager
    def _data_sets(self, file: _File) -> Iterator[list[Any]]:
        import h5py

        with contextlib.ExitStack() as stack:
            with hdf5_errors(file.place, "cannot be read as HDF5"):
                unfinished = bool(self._unfinished) and os.path.realpath(file.path) in self._unfinished
                opened = stack.enter_context(opened_briefly(file.path, unfinished))
                data_sets = [opened.get(name) for name in self._names]
                for name, data_set in zip(self._names, data_sets):
                    if not isinstance(data_set, h5py.Dataset):
                        known = list(opened)
                        missing = f"has no data set {name!r}, only {known[:20]}{did_you_mean(name, known)}"
                        raise DataError(f"{file.place}: {missing}")
                self._check(file, data_sets)
            yield data_sets

    def _check(self, file: _File, data_sets: Sequence[Any]) -> None:
        for at, (name, data_set) in enumerate(zip(self._names, data_sets)):
            problem = ""
            if data_set.dtype.kind not in "biuf" or not data_set.shape:
                problem = f"must be an array of numbers, not {data_set.dtype} of shape {data_set.shape}"
            elif len(data_set) != len(data_sets[0]):
                problem = f"has {len(data_set)} rows, but {self._names[0]!r} has {len(data_sets[0])}"
            elif file.rows and len(data_set) != file.rows:
                problem = f"had {file.rows} rows when the net was built, and has {len(data_set)} now"
            elif self._row_shapes and _without_ones(data_set.shape[1:]) != _without_ones(self._row_shapes[at]):
                problem = f"has rows of shape {data_set.shape[1:]}, but the first file's are {self._row_shapes[at]}"
            if problem:
                raise DataError(f"{file.place}: data set {name!r} {problem}")
        self._row_shapes = self._row_shapes or [data_set.shape[1:] for data_set in data_sets]

    def _read(self, file: _File, rows: slice | Array) -> list[Array]:
        """In the shapes of the first file's rows. HDF5 takes them only in rising order."""
        arrays = []
        with self._data_sets(file) as data_sets:
            for name, data_set, shape in zip(self._names, data_sets, self._row_shapes):
                with hdf5_errors(file.place, f"data set {name!r} is damaged"), np.errstate(over="ignore"):
                    array = data_set[rows].astype(self._dtype, copy=False)
                arrays.append(array.reshape(len(array), *shape))
        return arrays

    def _block(self, file: _File, rows: range) -> _Block:
        return _Block(file, rows, self._read(file, slice(rows.start, rows.stop)))

    def _block_around(self, file: _File, rows: range) -> _Block:
        """It ends where a chunk does, so that a compressed one is not unpacked again for each batch."""
        end = -(-max(rows.stop, rows.start + self._fewest_rows) // file.chunk_rows) * file.chunk_rows
        return self._block(file, range(rows.start, max(min(end, file.rows, rows.start + self._most_rows), rows.stop)))

    def shapes(self, seed: int) -> list[Shape]:
        return [(self._batch, *shape) for shape in self._row_shapes]

    @contextlib.contextmanager
    def open(self, seed: int, workers: Workers) -> Iterator[Fill]:
        held = self._lone
        row_order = functools.lru_cache(maxsize=1)(functools.partial(permutation, seed, Purpose.ROW_ORDER))

        @functools.lru_cache(maxsize=1)
        def file_order(epoch: int) -> tuple[Array, Array]:
            """The files' numbers, and where in the epoch each one ends."""
            count = len(self._files)
            order = permutation(seed, Purpose.ORDER, epoch * count, count) if self._shuffle else np.arange(count)
            return order, self._rows[order].cumsum()

        def read(file: _File, rows: range, shuffled: Array | None, targets: Sequence[Array]) -> None:
            nonlocal held
            if shuffled is not None and file.rows > self._most_rows:
                rising = np.argsort(shuffled)
                for target, array in zip(targets, self._read(file, shuffled[rising])):
                    target[rising] = array
                return
            needed = rows if shuffled is None else range(file.rows)
            if held is None or held.file != file or needed[0] not in held.rows or needed[-1] not in held.rows:
                held = None  # frees its memory first
                held = self._block_around(file, needed)
            chosen = slice(rows.start - held.rows.start, rows.stop - held.rows.start) if shuffled is None else shuffled
            for target, array in zip(targets, held.arrays):
                target[...] = array[chosen]

        def fill(first: int, slot: Slot) -> None:
            arrays, done = slot.lay_out(*((shape, self._dtype) for shape in self.shapes(seed))), 0
            while done < self._batch:
                epoch, position = divmod(first + done, self._total)
                order, ends = file_order(epoch)
                turn = int(ends.searchsorted(position, side="right"))
                file = self._files[order[turn]]
                row = position - (int(ends[turn]) - file.rows)
                count = min(file.rows - row, self._batch - done)
                shuffled = row_order(first + done - row, file.rows)[row : row + count] if self._shuffle else None
                read(file, range(row, row + count), shuffled, [array[done : done + count] for array in arrays])
                done += count

        yield fill
