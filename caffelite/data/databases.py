"""Reading LMDB and LevelDB databases."""

import collections
import contextlib
import itertools
import os
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ..errors import DataError
from .lists import pinned_path, reason
from .lmdb_file import LmdbFile, Record

BACKENDS = "lmdb", "leveldb"
_MARKS = {"lmdb": "data.mdb", "leveldb": "CURRENT"}  # a file that each kind's folder always has

_LEVELDB_HINT = (
    "install caffelite with its leveldb extra. Where plyvel has no wheel, as on Windows, macOS and Arm, that needs "
    "a compiler and LevelDB's headers. An LMDB needs neither: make one, and set `backend: LMDB`"
)
_AT_ONCE = 64  # records, in a walk through all of them


def library(backend: str) -> Any:
    try:
        if backend == "lmdb":
            import lmdb

            return lmdb
        import plyvel
    except ImportError as error:
        install = "pip install lmdb" if backend == "lmdb" else _LEVELDB_HINT
        raise DataError(f"the {backend} backend cannot be loaded ({error}): {install}") from None
    return plyvel


def complaint(error: Exception) -> str:
    """LevelDB's messages are bytes."""
    return " ".join(os.fsdecode(part) if isinstance(part, bytes) else str(part) for part in error.args)


class _Handles:
    """A process can open a LevelDB only once, so its readers share that handle."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[tuple[int, int], Any] = {}
        self._users: collections.Counter[tuple[int, int]] = collections.Counter()
        if hasattr(os, "register_at_fork"):
            lock = self._lock
            os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

    @contextlib.contextmanager
    def shared(self, folder: Path) -> Iterator[Any]:
        status = folder.stat()
        identity = status.st_dev, status.st_ino
        with self._lock:
            if identity not in self._open:
                self._open[identity] = library("leveldb").DB(str(folder), max_open_files=100)
            self._users[identity] += 1
        try:
            yield self._open[identity]
        finally:
            with self._lock:
                self._users[identity] -= 1
                if not self._users[identity]:
                    del self._users[identity]
                    self._open.pop(identity).close()


_handles = _Handles()


class Database:
    """Where a database is. Nothing is open outside `cursor`."""

    def __init__(self, source: str, backend: str) -> None:
        self.name, self.backend, self._path = source, backend, Path(pinned_path(source))

    def place(self, key: Any) -> str:
        return f"{self.name}: record {bytes(key[:200]).decode(errors='backslashreplace')!r}"

    @contextlib.contextmanager
    def cursor(self, any_order: bool = False) -> Iterator["Cursor"]:
        """With `any_order`, its `count` is known and jumps are quick. For that a LevelDB is read through once."""
        file = self._identifying_file()
        errors = (OSError, library("leveldb").Error) if self.backend == "leveldb" else (OSError,)
        with contextlib.ExitStack() as stack:
            try:
                if self.backend == "lmdb":
                    cursor: Cursor = stack.enter_context(contextlib.closing(LmdbFile(file, self.name)))
                else:
                    handle = stack.enter_context(_handles.shared(file))
                    iterator = stack.enter_context(contextlib.closing(handle.raw_iterator(verify_checksums=True)))
                    cursor = _LevelCursor(iterator, self.name, any_order)
            except errors as error:
                raise DataError(f"{self.name}: cannot be opened: {_explained(error)}") from None
            cursor.records([0])  # an empty database is refused here
            yield cursor

    def _identifying_file(self) -> Path:
        if not os.path.exists(self._path):
            raise DataError(f"{self.name}: there is no such database")
        if self.backend == "lmdb" and self._path.is_file():
            return self._path
        found = [backend for backend, mark in _MARKS.items() if os.path.exists(self._path / mark)]
        if self.backend in found:
            return self._path / _MARKS["lmdb"] if self.backend == "lmdb" else self._path
        if found:
            raise DataError(f"{self.name}: the backend is {self.backend.upper()}, but this is {found[0].upper()}")
        raise DataError(f"{self.name}: is not a database: it has no readable {_MARKS[self.backend]}")


def _explained(error: Exception) -> str:
    problem = reason(error) if getattr(error, "errno", None) else complaint(error)
    if "already held" in problem:
        return "this program has opened it itself; close that handle first"
    if "IO error: lock" in problem:
        return "another process has locked it. Only one can read a LevelDB; any number can read an LMDB"
    return problem


class _LevelCursor:
    """LevelDB cannot go to a record by its number, so without a list of its keys this is quick only going forward."""

    def __init__(self, iterator: Any, name: str, list_keys: bool) -> None:
        self.count: int | None = None  # known only once the end has been met
        self._iterator, self._name = iterator, name
        self._at: int | None = None
        self._keys: list[bytes] = []
        if list_keys:
            self._keys = [key for key, _ in each_record(self)]

    def records(self, numbers: Iterable[int]) -> list[Record]:
        """Numbers past the end wrap round."""
        return [self._record(number % self.count if self.count else number) for number in numbers]

    def _record(self, number: int) -> Record:
        iterator, at, self._at = self._iterator, self._at, None
        try:
            if self._keys:
                iterator.seek(self._keys[at := number])
            elif at is None or number < at:
                at = 0
                iterator.seek_to_first()
                if not iterator.valid():
                    raise DataError(f"{self._name}: the database is empty")
            while at < number:
                at += 1
                iterator.next()
                if not iterator.valid():
                    self.count, number, at = at, number % at, 0
                    iterator.seek_to_first()
            self._at = at
            return iterator.item()
        except library("leveldb").Error as error:
            raise DataError(f"{self._name}: is damaged at record number {at}: {complaint(error)}") from None


Cursor = LmdbFile | _LevelCursor  # records by number, in the order of their keys


def each_record(cursor: Cursor) -> Iterator[Record]:
    for first in itertools.count(0, _AT_ONCE):
        records = cursor.records(range(first, first + _AT_ONCE))
        yield from records if cursor.count is None else records[: max(cursor.count - first, 0)]
        if cursor.count is not None and first + _AT_ONCE >= cursor.count:
            return
