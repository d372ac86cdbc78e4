"""Making new databases. One appears under its name whole, or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import DataError
from ..process.files import rename_patiently
from .databases import complaint, library
from .lists import reason

_FIRST_MAP_SIZE = 1 << 20
_COMMIT_BYTES = 32 << 20
_COMMIT_RECORDS = 10_000
_LONGEST_KEY = 511  # LMDB's


class Writer:
    def __init__(self, handle: Any, backend: str) -> None:
        self.count = 0
        self._handle, self._backend = handle, backend
        self._pending: list[tuple[bytes, bytes]] = []
        self._pending_bytes = 0

    def put(self, key: str, value: bytes) -> None:
        """Keys start with the record's number, so cutting a long one keeps it distinct."""
        self._pending.append((os.fsencode(key)[:_LONGEST_KEY], value))
        self._pending_bytes += len(value)
        self.count += 1
        if self._pending_bytes >= _COMMIT_BYTES or len(self._pending) >= _COMMIT_RECORDS:
            self.commit()

    def commit(self) -> None:
        if self._backend == "leveldb":
            with self._handle.write_batch(sync=True) as batch:
                for key, value in self._pending:
                    batch.put(key, value)
        else:
            while not self._fits_in_map():
                self._handle.set_mapsize(2 * self._handle.info()["map_size"])
        self._pending, self._pending_bytes = [], 0

    def _fits_in_map(self) -> bool:
        try:
            with self._handle.begin(write=True) as transaction:
                transaction.cursor().putmulti(self._pending)
        except library("lmdb").MapFullError:
            return False
        return True


def _refuse_existing(name: str) -> None:
    if os.path.lexists(Path(name)):
        raise DataError(f"{name}: already exists, and is never overwritten; remove it or choose another name")


@contextlib.contextmanager
def new_database(name: str, backend: str) -> Iterator[Writer]:
    module = library(backend)
    _refuse_existing(name)
    partial = Path(name).parent / f".partial-{secrets.token_hex(8)}"
    try:
        partial.mkdir()
        if backend == "lmdb":
            # On Windows its own `mkdir` fails for a path that is not ASCII.
            handle = module.open(str(partial), map_size=_FIRST_MAP_SIZE, lock=False, create=False)
        else:
            handle = module.DB(str(partial), create_if_missing=True)
        with contextlib.closing(handle):
            yield (writer := Writer(handle, backend))
            writer.commit()
        if not writer.count:
            raise DataError(f"{name}: was not made, because nothing could be converted")
        _refuse_existing(name)
        rename_patiently(partial, Path(name))
    except OSError as error:
        raise DataError(f"{name}: cannot be written: {reason(error)}") from None
    except module.Error as error:
        raise DataError(f"{name}: cannot be written: {complaint(error)}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
