"""Whole-file reads and atomic writes, with errors that name the file."""

import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ..devices.interrupts import uninterrupted
from ..errors import ModelError

FilePath = str | os.PathLike[str]
LARGEST_MESSAGE = 2**31 - 1  # protobuf writes a larger one without complaint, and then cannot read it
_RENAME_WAITS = 0.02, 0.05, 0.1, 0.3, 0.5, 1, 1  # seconds


class KeptAside(ModelError):
    """The new file is whole, but it is under the name `kept`."""

    kept: Path


def path_text(path: FilePath | bytes) -> str:
    """Scripts from Python 2 pass bytes."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise ModelError(f"a file is given by its path, not by a {type(path).__name__}")
    try:
        return os.fsdecode(path)
    except UnicodeDecodeError:  # only on Windows
        raise ModelError(f"{path!r} cannot name a file here, since it is not UTF-8") from None


@contextmanager
def _naming(path: FilePath, action: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:  # a NUL in the name is a ValueError
        raise ModelError(f"{path}: cannot be {action}: {getattr(error, 'strerror', None) or error}") from None


def read_file(path: FilePath, limit: int = LARGEST_MESSAGE, hint: str = "protobuf reads nothing larger") -> bytes:
    with _naming(path, "read"), Path(path).open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        # A pipe or a device tells no size, and may have no end.
        content = b"" if size > limit else file.read(None if size else limit + 1)
    if max(size, len(content)) > limit:
        raise ModelError(f"{path}: is larger than the limit of {limit} bytes; {hint}")
    return content


def rename_patiently(source: Path, target: Path) -> None:
    """Windows refuses while any program, such as a virus scanner, has either one open."""
    for wait in _RENAME_WAITS:
        try:
            source.replace(target)
            return
        except PermissionError:
            time.sleep(wait)
    source.replace(target)


def _keep_aside(partial: Path, target: Path, reason: str | None) -> KeptAside:
    kept = target.with_name(f"new-{secrets.token_hex(3)}-{target.name}")
    try:
        partial.rename(kept)
    except OSError:  # it is the one that is open
        kept = partial
    error = KeptAside(f"{target}: cannot be replaced: {reason}. Is it open in a program? The new file is {kept}")
    error.kept = kept
    return error


@contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """A file that takes the path's place in one step, so that a full disk or a kill leaves the old one whole."""
    with _naming(path, "written"):
        target = Path(path)
        if target.exists() and not target.is_file():  # a device or a pipe must be written to, not replaced
            with target.open("wb") as file:
                yield file
            return
        target = target.resolve()
        partial = target.parent / f".partial-{secrets.token_hex(8)}"
        kept = False
        try:
            with partial.open("x+b") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, partial)
            with uninterrupted():
                try:
                    rename_patiently(partial, target)
                except PermissionError as error:
                    kept = True
                    raise _keep_aside(partial, target, error.strerror) from None
        finally:
            if not kept:
                partial.unlink(missing_ok=True)


def write_file(path: FilePath, content: bytes | memoryview) -> None:
    with replacing(path) as file:
        file.write(content)
