"""One stored array, to and from a BlobProto, with no loop over its values."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from ..errors import ModelError
from . import caffe_pb2
from .diagnose import why_unreadable
from .files import FilePath, read_file
from .schema import message_class

_Blob = message_class("caffelite.weights.Blob")
_LEGACY_FIELDS = ("num", "channels", "height", "width")
_RAW_TYPES = {0: "<f8", 1: "<f4", 2: "<f2"}  # NVCaffe's DOUBLE, FLOAT and FLOAT16


@dataclass(frozen=True)
class StoredBlob:
    shape: tuple[int, ...]
    legacy: bool  # always 4-D, padded with ones in front
    read: Callable[[], Any]  # the flat values: a copy, made only when it is wanted

    def fits(self, shape: tuple[int, ...]) -> bool:
        padding = (1,) * (4 - len(shape)) if self.legacy else ()
        # Forks keep one value for each channel as (1, C) or as (1, C, 1, 1).
        return self.shape == padding + shape or (
            self.shape[:1] == (1,) and shape == (*self.shape, 1, 1) and len(shape) == 4
        )


def stored_blob(blob: Any, place: str) -> StoredBlob:
    """From a message of the schema in weights.proto."""
    legacy = any(blob.HasField(field) for field in _LEGACY_FIELDS)
    shape = tuple(getattr(blob, field) for field in _LEGACY_FIELDS) if legacy else tuple(blob.shape.dim)
    is_raw = not blob.data and not blob.double_data and blob.HasField("raw_data")
    if is_raw and blob.raw_data_type not in _RAW_TYPES:
        raise ModelError(f"{place}: raw_data_type {blob.raw_data_type} is not one of DOUBLE, FLOAT and FLOAT16")
    if not (is_raw or blob.data or blob.double_data):
        # A writer may store numbers unpacked. The full schema reads those, and writes them packed.
        blob = _Blob.FromString(caffe_pb2.BlobProto.FromString(blob.SerializeToString()).SerializeToString())
    dtype = np.dtype(_RAW_TYPES[blob.raw_data_type] if is_raw else "<f8" if blob.double_data else "<f4")

    def content() -> bytes:
        return blob.raw_data if is_raw else b"".join(blob.double_data or blob.data)

    if min(shape, default=0) < 0 or (size := len(content())) != math.prod(shape) * dtype.itemsize:
        held = f" holds {size // dtype.itemsize} values" if min(shape, default=0) >= 0 else " cannot exist"
        raise ModelError(f"{place}: a blob of shape {shape}{held}")
    return StoredBlob(shape, legacy, lambda: np.frombuffer(content(), dtype))


def read_blob(encoded: bytes, place: str) -> StoredBlob:
    return stored_blob(_Blob.FromString(encoded), place)


def read_blob_file(path: FilePath) -> Any:
    """The array in a `.binaryproto`, such as a mean image."""
    content = read_file(path)
    try:
        blob = read_blob(content, str(path)) if content else None
    except DecodeError:
        blob = None
    if blob is None:
        raise ModelError(f"{path}: {why_unreadable(content, 'binary BlobProto')}")
    return blob.read().reshape(blob.shape)


def add_blob(blobs: Any, data: Any, diff: Any = None, double: bool = False) -> None:
    """Append an array to a repeated BlobProto field."""
    prefix, dtype = ("double_", "<f8") if double else ("", "<f4")
    arrays = {"data": data} if diff is None else {"data": data, "diff": diff}
    fields = {prefix + name: [array.astype(dtype, copy=False).tobytes()] for name, array in arrays.items()}
    blobs.add().MergeFromString(_Blob(shape={"dim": data.shape}, **fields).SerializeToString())
