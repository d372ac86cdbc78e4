"""One stored array, to and from a BlobProto, with no loop over its values."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from ..blob import shape_fault
from ..errors import ModelError
from ..process.files import FilePath, read_file
from . import caffe_pb2
from .diagnose import why_unreadable
from .schema import message_class
from .wire import Numbers, Piece, delimited, split

_Blob = message_class("caffelite.weights.Blob")
_LEGACY_FIELDS = ("num", "channels", "height", "width")
_PAYLOADS = "data", "double_data", "raw_data", "diff", "double_diff"
_RAW_TYPES = {0: "<f8", 1: "<f4", 2: "<f2"}  # NVCaffe's DOUBLE, FLOAT and FLOAT16


@dataclass(frozen=True)
class StoredBlob:
    shape: tuple[int, ...]
    legacy: bool  # always 4-D, padded with ones in front
    read: Callable[[], Any]  # the flat values, to read only
    raw: bool = False  # stored in raw_data, which only NVCaffe 0.16 and later write

    def fits(self, shape: tuple[int, ...]) -> bool:
        padding = (1,) * (4 - len(shape)) if self.legacy else ()
        # Forks keep one value for each channel as (1, C) or as (1, C, 1, 1), and one for all as () or as (1,).
        per_channel = self.shape[:1] == (1,) and shape == (*self.shape, 1, 1) and len(shape) == 4
        return self.shape == padding + shape or per_channel or (self.shape, shape) == ((1,), ())


def stored_blob(blob: Any, place: str, views: Mapping[str, Sequence[memoryview]] | None = None) -> StoredBlob:
    """From a message of the schema in weights.proto, and the fields that `split` has taken out of it."""
    legacy = any(blob.HasField(field) for field in _LEGACY_FIELDS)
    shape = tuple(getattr(blob, field) for field in _LEGACY_FIELDS) if legacy else tuple(blob.shape.dim)
    if fault := shape_fault(shape):
        raise ModelError(f"{place}: {fault}")
    if not (views and (views["data"] or views["double_data"] or views["raw_data"])):
        views = _packed_values(blob)
    raw = bool(views["raw_data"]) and not (views["double_data"] or views["data"])
    if not raw:
        pieces, dtype = views["double_data"] or views["data"], "<f8" if views["double_data"] else "<f4"
    elif blob.raw_data_type in _RAW_TYPES:
        pieces, dtype = views["raw_data"][-1:], _RAW_TYPES[blob.raw_data_type]
    else:
        raise ModelError(f"{place}: raw_data_type {blob.raw_data_type} is not one of DOUBLE, FLOAT and FLOAT16")
    content, size = pieces[0] if len(pieces) == 1 else b"".join(pieces), np.dtype(dtype).itemsize
    if len(content) != math.prod(shape) * size:
        raise ModelError(f"{place}: a blob of shape {shape} holds {len(content) / size:.15g} values")
    return StoredBlob(shape, legacy, lambda: np.frombuffer(content, dtype), raw)


def _packed_values(blob: Any) -> dict[str, list[Any]]:
    if not (blob.data or blob.double_data or blob.HasField("raw_data")):
        # A writer may store numbers unpacked. The full schema reads those, and writes them packed.
        blob = _Blob.FromString(caffe_pb2.BlobProto.FromString(blob.SerializeToString()).SerializeToString())
    raw = [blob.raw_data] if blob.HasField("raw_data") else []
    return {"data": list(blob.data), "double_data": list(blob.double_data), "raw_data": raw}


def read_blob(encoded: bytes | memoryview, place: str) -> StoredBlob:
    blob, views = split(memoryview(encoded), _Blob, *_PAYLOADS)
    return stored_blob(blob, place, views)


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


def blob_pieces(data: Any, diff: Any = None, double: bool = False) -> list[Piece]:
    """An array as a BlobProto."""
    prefix, dtype = ("double_", "<f8") if double else ("", "<f4")
    pieces: list[Piece] = []
    for name, array in ("data", data), ("diff", diff):
        if array is not None and array.size:
            pieces += delimited(_Blob, prefix + name, [Numbers(array, dtype)])
    return [*pieces, _Blob(shape={"dim": data.shape}).SerializeToString()]
