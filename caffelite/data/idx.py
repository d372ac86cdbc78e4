"""MNIST's IDX files of bytes, plain or gzipped, read a record at a time."""

import contextlib
import gzip
import math
import struct
import zlib
from collections.abc import Iterator
from typing import Any

from ..errors import DataError, logger
from .lists import reason

_GZIP_MARK = b"\x1f\x8b"
_OF_BYTES = b"\0\0\x08"
_LARGEST_RECORD = 2**27
_KINDS = {1: "labels", 3: "images"}  # by the number of axes


class IdxFile:
    def __init__(self, path: str, file: Any, axes: int) -> None:
        self._path, self._file = path, file
        mark = self._read(4)
        if mark[:3] != _OF_BYTES or mark[3] not in _KINDS:
            raise DataError(f"{path}: is not an IDX file of {_KINDS[axes]}; it starts with {mark!r}")
        if mark[3] != axes:
            raise DataError(f"{path}: holds {_KINDS[mark[3]]}, not {_KINDS[axes]}; give the images, then the labels")
        self.count, *self.shape = struct.unpack(f">{axes}I", self._read(4 * axes))
        if not 0 < math.prod(self.shape) <= _LARGEST_RECORD:
            raise DataError(f"{path}: is damaged: its images have shape {self.shape}")

    def _read(self, size: int, exactly: bool = True) -> bytes:
        try:
            content = self._file.read(size)
        except (OSError, EOFError, zlib.error) as error:
            raise DataError(f"{self._path}: is truncated or damaged: {reason(error)}") from None
        if exactly and len(content) < size:
            raise DataError(f"{self._path}: is truncated")
        return content

    def __iter__(self) -> Iterator[bytes]:
        for _ in range(self.count):
            yield self._read(math.prod(self.shape))
        self._read(1, exactly=False)  # gzip checks its sum at the end


@contextlib.contextmanager
def open_idx(path: str, axes: int) -> Iterator[IdxFile]:
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(open(path, "rb"))
            packed = file.peek(2).startswith(_GZIP_MARK)
        except OSError as error:
            raise DataError(f"{path}: cannot be read: {reason(error)}") from None
        yield IdxFile(path, stack.enter_context(gzip.open(file)) if packed else file, axes)


@contextlib.contextmanager
def open_labelled(images_path: str, labels_path: str) -> Iterator[tuple[IdxFile, IdxFile]]:
    with open_idx(images_path, axes=3) as images, open_idx(labels_path, axes=1) as labels:
        if images.count != labels.count:
            raise DataError(f"{images_path} has {images.count} images, but {labels_path} {labels.count} labels")
        logger.info("A total of %d items.", images.count)
        logger.info("Rows: %d Cols: %d", *images.shape)
        yield images, labels
