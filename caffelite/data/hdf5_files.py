"""Opening the HDF5 files that nets read and write, so that neither a script nor a full disk can get in the way."""

import contextlib
import functools
import io
import os
import threading
from collections.abc import Iterator
from typing import Any

from ..devices.formats import Array
from ..devices.interrupts import uninterrupted
from ..errors import DataError, ModelError
from ..proto.hdf5 import writing
from .lists import reason

_HDF5_ERRORS = OSError, KeyError, ValueError, TypeError, RuntimeError  # h5py maps the library's errors to all of these


@contextlib.contextmanager
def hdf5_errors(place: str, problem: str) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except _HDF5_ERRORS as error:
        raise DataError(f"{place}: {problem}: {reason(error)}") from None


@functools.cache
def _turn() -> "threading.Lock":
    """Held while we have a file open."""
    import h5py  # noqa: F401  # first, so that a fork takes our lock before h5py's, as a reader does

    lock = threading.Lock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


@contextlib.contextmanager
def opened_briefly(path: str, unfinished: bool) -> Iterator[Any]:
    """HDF5 knows a file as already open only under the same driver, so with another a script may rewrite it any time.

    Our own readers take turns, or one would inherit what another had cached of the file's old contents. An `unfinished`
    file is whole only in the script's cache, so there we do want to share.
    """
    import h5py

    open(path, "rb").close()  # the stdio driver does not say why it failed
    stdio_finds_it = os.name != "nt" or path.isascii()  # there it reads the name in the wrong encoding
    options = {} if unfinished or not stdio_finds_it else {"driver": "stdio", "locking": False}
    with _turn(), h5py.File(path, "r", **options) as file:
        yield file


def unfinished_files() -> set[str]:
    """The real paths of those that the script has open for writing: it may build its net without closing them."""
    from h5py import h5f

    with _turn():
        files = h5f.get_obj_ids(types=h5f.OBJ_FILE)
        return {os.path.realpath(os.fsdecode(file.name)) for file in files if file.get_intent() & h5f.ACC_RDWR}


class _Draft(io.RawIOBase):
    """A file whose changes stay in memory until `commit`. The HDF5 library crashes if one of its own writes fails."""

    def __init__(self, file: io.FileIO) -> None:
        self._file, self._old_size, self._at = file, file.seek(0, os.SEEK_END), 0
        self._edits: list[tuple[int, bytes | bytearray]] = []
        self._added = bytearray()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._old_size + len(self._added))[whence]
        return self._at

    def truncate(self, size: int | None = None) -> int:
        """It only grows: HDF5 ignores whatever follows the end that it has recorded."""
        size = self._at if size is None else size
        self._added += bytes(max(size - self._old_size - len(self._added), 0))
        return size

    def readinto(self, buffer: Any) -> int:
        target, first = memoryview(buffer), self._at
        self._file.seek(first)
        self._file.readinto(target)
        self._at += len(target)
        for start, content in (*self._edits, (self._old_size, self._added)):
            low, high = max(start, first), min(start + len(content), self._at)
            if low < high:
                target[low - first : high - first] = content[low - start : high - start]
        return len(target)

    def write(self, buffer: Any) -> int:
        content, old = memoryview(buffer), max(self._old_size - self._at, 0)
        if old:
            self._edits.append((self._at, bytes(content[:old])))
        if added := content[old:]:
            self.truncate(self._at + old)
            start = self._at + old - self._old_size
            self._added[start : start + len(added)] = added
        self._at += len(content)
        return len(content)

    def commit(self) -> None:
        """What needs new room goes first. Until it is all there, nothing in the file points to it."""
        try:
            self._put(self._old_size, self._added)
        except OSError:
            self._file.truncate(self._old_size)
            raise
        for start, content in self._edits:
            self._put(start, content)

    def _put(self, start: int, content: bytes | bytearray) -> None:
        self._file.seek(start)
        rest = memoryview(content)
        while rest:
            rest = rest[self._file.write(rest) :]


def write_rows(path: str, place: str, arrays: dict[str, Array]) -> None:
    """Replace the file with one whose data sets can grow."""
    try:
        with writing(path) as file:
            for name, array in arrays.items():
                file.create_dataset(name, data=array, maxshape=(None, *array.shape[1:]))
    except ModelError as error:
        raise DataError(str(error).replace(path, place, 1)) from None


def append_rows(path: str, place: str, arrays: dict[str, Array]) -> None:
    """Add each array to the end of the data set of its name, or fail and leave the file as it was."""
    # A Ctrl-C would fail one of HDF5's writes to the draft, or stop a commit halfway.
    with uninterrupted(), _turn(), hdf5_errors(place, "cannot be written"), io.FileIO(path, "r+") as stored:
        _extend(draft := _Draft(stored), place, arrays)
        draft.commit()


def _extend(draft: _Draft, place: str, arrays: dict[str, Array]) -> None:
    """A function of its own, so that h5py's objects die while signals wait: their clean-up would swallow a Ctrl-C."""
    import h5py

    with h5py.File(draft, "r+") as file:
        for name, array in arrays.items():
            end, earlier = len(file[name]), file[name].shape[1:]
            if earlier != array.shape[1:]:
                raise DataError(f"{place}: rows of shape {array.shape[1:]} cannot follow {name!r}'s, of {earlier}")
            file[name].resize(end + len(array), axis=0)
            file[name][end:] = array
