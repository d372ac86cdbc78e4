"""Whole-file reads and atomic writes, with errors that name the file."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ..errors import ModelError

FilePath = str | os.PathLike[str]
LARGEST_MESSAGE = 2**31 - 1  # protobuf writes a larger one without complaint, and then cannot read it


def path_text(path: FilePath | bytes) -> str:
    """Scripts from Python 2 pass bytes."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise ModelError(f"a file is given by its path, not by a {type(path).__name__}")
    return os.fsdecode(path)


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
        try:
            with partial.open("x+b") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def write_file(path: FilePath, content: bytes | memoryview) -> None:
    with replacing(path) as file:
        file.write(content)
