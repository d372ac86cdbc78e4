"""Arrays to and from BlobProto and Datum."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex

import numpy as np
from google.protobuf.message import DecodeError
from google.protobuf.wrappers_pb2 import BytesValue

from ..devices.formats import Array
from ..proto import caffe_pb2
from ._errors import BadValueError

_LEGACY_FIELDS = ("num", "channels", "height", "width")
_LENGTH_DELIMITED = 2  # protobuf's wire type
_LARGEST_FIELD = 2**31 - 1


def blobproto_to_array(blob: Any, return_diff: bool = False) -> Array:
    """A BlobProto's data, or its diff, in float64. `num`, `channels`, `height` and `width` win over `shape`."""
    legacy = any(map(blob.HasField, _LEGACY_FIELDS))
    shape = [getattr(blob, field) for field in _LEGACY_FIELDS] if legacy else blob.shape.dim
    values = (blob.diff or blob.double_diff) if return_diff else (blob.data or blob.double_data)
    return _shaped(np.array(values, np.float64), shape, f"the {'diff' if return_diff else 'data'} of a BlobProto")


def array_to_blobproto(arr: Array, diff: Array | None = None) -> Any:
    blob = caffe_pb2.BlobProto(shape={"dim": np.shape(arr)})
    _store_floats(blob, "data", arr)
    if diff is not None:
        if np.size(diff) != np.size(arr):
            raise BadValueError(f"a diff of shape {np.shape(diff)} does not fit data of shape {np.shape(arr)}")
        _store_floats(blob, "diff", diff)
    return blob


def arraylist_to_blobprotovector_str(arraylist: Iterable[Array]) -> bytes:
    """A serialised BlobProtoVector of the arrays."""
    return caffe_pb2.BlobProtoVector(blobs=[array_to_blobproto(array) for array in arraylist]).SerializeToString()


def blobprotovector_str_to_arraylist(str: bytes) -> list[Array]:
    try:
        vector = caffe_pb2.BlobProtoVector.FromString(str)
    except DecodeError:
        raise BadValueError("these bytes are not a BlobProtoVector, or are truncated or damaged") from None
    return [blobproto_to_array(blob) for blob in vector.blobs]


def array_to_datum(arr: Array, label: SupportsIndex | None = None) -> Any:
    """A Datum of a channels x height x width array: uint8 goes to `data`, and any other type to `float_data`."""
    arr = np.asarray(arr)
    if arr.ndim != 3:
        raise BadValueError(f"a Datum holds channels x height x width, not an array of shape {arr.shape}")
    datum = caffe_pb2.Datum(channels=arr.shape[0], height=arr.shape[1], width=arr.shape[2])
    if arr.dtype == np.uint8:
        datum.data = arr.tobytes()
    else:
        _store_floats(datum, "float_data", arr)
    if label is not None:
        try:
            datum.label = operator.index(label)
        except (TypeError, ValueError):
            raise BadValueError(f"a Datum's label is a 32-bit integer, not {label!r}") from None
    return datum


def datum_to_array(datum: Any) -> Array:
    """A Datum's values, as channels x height x width: uint8 from `data`, or float64 from `float_data`."""
    if datum.encoded:
        raise BadValueError("this Datum holds an encoded image; read it with load_image(BytesIO(datum.data))")
    values = np.frombuffer(datum.data, np.uint8).copy() if datum.data else np.array(datum.float_data, np.float64)
    return _shaped(values, (datum.channels, datum.height, datum.width), "a Datum")


def _shaped(values: Array, shape: Sequence[int], what: str) -> Array:
    if min(shape, default=0) < 0 or values.size != math.prod(shape):
        raise BadValueError(f"{what} of shape {tuple(shape)} holds {values.size} values")
    return values.reshape(tuple(shape))


def _store_floats(message: Any, field: str, values: Array) -> None:
    """Fill a repeated field in one step. Packed floats are encoded as bytes are, so only the tag differs."""
    if 4 * np.size(values) > _LARGEST_FIELD:
        raise BadValueError(f"an array of shape {np.shape(values)} is past protobuf's limit of {_LARGEST_FIELD} bytes")
    if np.size(values):
        encoded = BytesValue(value=np.asarray(values, "<f4").tobytes()).SerializeToString()
        tag = message.DESCRIPTOR.fields_by_name[field].number << 3 | _LENGTH_DELIMITED
        message.MergeFromString(bytes([tag]) + memoryview(encoded)[1:])
