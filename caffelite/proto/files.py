"""Whole-file reads and atomic writes, with errors that name the file."""

import os
import secrets
import shutil
from pathlib import Path

from ..errors import ModelError

FilePath = str | os.PathLike[str]


def read_file(path: FilePath) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise ModelError(f"{path}: cannot be read: {error.strerror}") from None


def write_file(path: FilePath, content: bytes) -> None:
    """Replace the file in one step, so that a full disk or a kill leaves the old one whole."""
    target = Path(path).resolve()
    partial = target.parent / f".partial-{secrets.token_hex(8)}"
    try:
        if target.exists() and not target.is_file():  # a device or a pipe must be written to, not replaced
            target.write_bytes(content)
            return
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        raise ModelError(f"{path}: cannot be written: {error.strerror}") from None
    finally:
        if partial.exists():
            partial.unlink()
