"""Reading LMDB and LevelDB databases."""

import collections
import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import DataError
from .lists import pinned_path

BACKENDS = "lmdb", "leveldb"
_MARKS = {"lmdb": "data.mdb", "leveldb": "CURRENT"}  # a file that each kind's folder always has

Record = tuple[Any, Any]  # the key and the value, as buffers that last while their cursor is open


def library(backend: str) -> Any:
    try:
        if backend == "lmdb":
            import lmdb

            return lmdb
        import plyvel
    except ImportError as error:
        install = "pip install lmdb" if backend == "lmdb" else "install caffelite with its leveldb extra"
        raise DataError(f"the {backend} backend cannot be loaded ({error}): {install}") from None
    return plyvel


def complaint(error: Exception) -> str:
    """LevelDB's messages are bytes."""
    return " ".join(os.fsdecode(part) if isinstance(part, bytes) else str(part) for part in error.args)


class _Handles:
    """Both libraries let a process open a database only once, so its readers share that handle."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[tuple[int, int], Any] = {}
        self._users: collections.Counter[tuple[int, int]] = collections.Counter()
        if hasattr(os, "register_at_fork"):
            lock = self._lock
            os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

    @contextlib.contextmanager
    def shared(self, file: Path, database: "Database") -> Iterator[Any]:
        status = file.stat()
        identity = status.st_dev, status.st_ino
        with self._lock:
            if identity not in self._open:
                self._open[identity] = database._connect()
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
    def cursor(self) -> Iterator["Cursor"]:
        file, errors = self._identifying_file(), (OSError, library(self.backend).Error)
        with contextlib.ExitStack() as stack:
            try:
                handle = stack.enter_context(_handles.shared(file, self))
                if self.backend == "lmdb":
                    transaction = stack.enter_context(handle.begin(buffers=True))
                    cursor = Cursor(self, transaction.cursor(), handle.stat()["entries"])
                else:
                    raw = stack.enter_context(contextlib.closing(handle.raw_iterator(verify_checksums=True)))
                    cursor = Cursor(self, _LevelCursor(raw), None)
            except errors as error:
                raise DataError(f"{self.name}: cannot be opened: {self._explained(complaint(error))}") from None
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

    def _connect(self) -> Any:
        if self.backend == "leveldb":
            return library("leveldb").DB(str(self._path), max_open_files=100)
        # Without the lock file, a read-only folder or a stale lock is no obstacle.
        handle = library("lmdb").open(str(self._path), subdir=self._path.is_dir(), readonly=True, lock=False)
        needed = (handle.info()["last_pgno"] + 1) * handle.stat()["psize"]
        if (size := self._identifying_file().stat().st_size) < needed:  # reading past the end would be a SIGBUS
            handle.close()
            raise DataError(f"{self.name}: is truncated: it has {size} of its {needed} bytes")
        return handle

    def _explained(self, problem: str) -> str:
        if "already open" in problem or "already held" in problem:
            return "this program has opened it itself; close that handle first"
        if "IO error: lock" in problem:
            return "another process has locked it. Only one can read a LevelDB; any number can read an LMDB"
        return problem


class _LevelCursor:
    """A LevelDB iterator that moves as an LMDB cursor does."""

    def __init__(self, iterator: Any) -> None:
        self._iterator, self.item = iterator, iterator.item

    def first(self) -> bool:
        self._iterator.seek_to_first()
        return self._iterator.valid()

    def next(self) -> bool:
        self._iterator.next()
        return self._iterator.valid()


class Cursor:
    """Records by number, in the order of their keys. Neither library can jump, so it is quick only going forward."""

    def __init__(self, database: Database, cursor: Any, count: int | None) -> None:
        self.count = count  # a LevelDB's is known only once its end has been met
        self._database, self._cursor = database, cursor
        self._error = library(database.backend).Error
        self._at: int | None = None
        if not cursor.first():
            raise DataError(f"{database.name}: the database is empty")

    def record(self, number: int) -> Record:
        """Numbers past the end wrap round."""
        cursor, at, self._at = self._cursor, self._at, None
        number = number % self.count if self.count else number
        try:
            if at is None or number < at:
                at = 0
                cursor.first()
            while at < number:
                at += 1
                if not cursor.next():
                    self.count, number, at = at, number % at, 0
                    cursor.first()
            self._at = at
            return cursor.item()
        except self._error as error:
            raise DataError(f"{self._database.name}: is damaged at record number {at}: {complaint(error)}") from None

    def __iter__(self) -> Iterator[Record]:
        """Each record once."""
        number = 0
        while True:
            record = self.record(number)
            if number == self.count:
                return
            yield record
            number += 1
