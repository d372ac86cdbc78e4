"""Rows of named data sets in a list of HDF5 files."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..devices.formats import Array, Shape
from ..errors import DataError, did_you_mean
from .draws import Purpose, permutation
from .lists import pinned_path, read_lines, reason
from .prefetch import Fill
from .slot import Slot
from .workers import Workers

_CHUNK_CACHE = {"rdcc_nbytes": 128 << 20, "rdcc_nslots": 100_003}  # so that compressed chunks are unpacked once
_HDF5_ERRORS = OSError, KeyError, ValueError, TypeError, RuntimeError  # h5py maps the library's errors to all of these


class _File(NamedTuple):
    path: str
    place: str
    rows: int = 0


@contextlib.contextmanager
def hdf5_errors(place: str, problem: str) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except _HDF5_ERRORS as error:
        raise DataError(f"{place}: {problem}: {reason(error)}") from None


class Hdf5Reader:
    """As in Caffe, `shuffle` orders the files anew in each epoch, and the rows within each file."""

    def __init__(self, source: str, names: Sequence[str], batch: int, shuffle: bool, dtype: str) -> None:
        self._names, self._batch, self._shuffle, self._dtype = list(names), batch, shuffle, dtype
        self._row_shapes: list[Shape] = []
        self._files: list[_File] = []
        for number, text in read_lines(source):
            # Caffe splits at any space, so one line may name several files.
            several = not os.path.exists(text) and all(map(os.path.exists, text.split()))
            for name in text.split() if several else [text]:
                file = _File(pinned_path(name), f"{source}: line {number}: {name[:500]}")
                with self._data_sets(file) as data_sets:
                    self._files.append(file._replace(rows=len(data_sets[0])))
        self._rows = np.array([file.rows for file in self._files])
        self._total = int(self._rows.sum())
        if not self._total:
            raise DataError(f"{source}: its files hold no rows")

    @contextlib.contextmanager
    def _data_sets(self, file: _File) -> Iterator[list[Any]]:
        import h5py

        with contextlib.ExitStack() as stack:
            with hdf5_errors(file.place, "cannot be read as HDF5"):
                opened = stack.enter_context(h5py.File(file.path, "r", **_CHUNK_CACHE))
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
            elif self._row_shapes and data_set.shape[1:] != self._row_shapes[at]:
                problem = f"has rows of shape {data_set.shape[1:]}, but the first file's are {self._row_shapes[at]}"
            if problem:
                raise DataError(f"{file.place}: data set {name!r} {problem}")
        self._row_shapes = [data_set.shape[1:] for data_set in data_sets]

    def shapes(self, seed: int) -> list[Shape]:
        return [(self._batch, *shape) for shape in self._row_shapes]

    @contextlib.contextmanager
    def open(self, seed: int, workers: Workers) -> Iterator[Fill]:
        current: dict[_File, list[Any]] = {}  # one file is open at a time
        row_order = functools.lru_cache(maxsize=1)(functools.partial(permutation, seed, Purpose.ROW_ORDER))

        @functools.lru_cache(maxsize=1)
        def file_order(epoch: int) -> tuple[Array, Array]:
            """The files' numbers, and where in the epoch each one ends."""
            count = len(self._files)
            order = permutation(seed, Purpose.ORDER, epoch * count, count) if self._shuffle else np.arange(count)
            return order, self._rows[order].cumsum()

        def read(file: _File, rows: Any, targets: Sequence[Array]) -> None:
            if file not in current:
                current.clear()
                stack.close()
                current[file] = stack.enter_context(self._data_sets(file))
            for name, data_set, target in zip(self._names, current[file], targets):
                with hdf5_errors(file.place, f"data set {name!r} is damaged"), np.errstate(over="ignore"):
                    if isinstance(rows, slice):
                        target[...] = data_set[rows]
                    else:
                        rising = np.argsort(rows)  # HDF5 takes no other order
                        target[rising] = data_set[rows[rising]]

        def fill(first: int, slot: Slot) -> None:
            arrays, done = slot.lay_out(*((shape, self._dtype) for shape in self.shapes(seed))), 0
            while done < self._batch:
                epoch, position = divmod(first + done, self._total)
                order, ends = file_order(epoch)
                turn = int(ends.searchsorted(position, side="right"))
                file = self._files[order[turn]]
                row = position - (int(ends[turn]) - file.rows)
                count = min(file.rows - row, self._batch - done)
                rows = slice(row, row + count)
                chosen = row_order(first + done - row, file.rows)[rows] if self._shuffle else rows
                read(file, chosen, [array[done : done + count] for array in arrays])
                done += count

        with contextlib.ExitStack() as stack:
            yield fill


def append_rows(path: str, place: str, arrays: dict[str, Array], fresh: bool) -> None:
    """Add each array to the end of the data set of its name. The file is closed, and so whole, between calls."""
    import h5py

    with hdf5_errors(place, "cannot be written"), h5py.File(path, "w" if fresh else "r+") as file:
        for name, array in arrays.items():
            if not fresh and file[name].shape[1:] != array.shape[1:]:
                earlier = file[name].shape[1:]
                raise DataError(f"{place}: rows of shape {array.shape[1:]} cannot follow {name!r}'s, of {earlier}")
        for name, array in arrays.items():
            if fresh:
                file.create_dataset(name, data=array, maxshape=(None, *array.shape[1:]))
            else:
                end = len(file[name])
                file[name].resize(end + len(array), axis=0)
                file[name][end:] = array
