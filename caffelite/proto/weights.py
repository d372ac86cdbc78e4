"""Reading and writing `.caffemodel` files."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from ..errors import ModelError
from . import caffe_pb2
from .files import FilePath, read_file, write_file
from .schema import message_class

_Net = message_class("caffelite.weights.Net")
_Blob = message_class("caffelite.weights.Blob")
_LEGACY_FIELDS = ("num", "channels", "height", "width")
_LARGEST_FILE = 2**31 - 1  # protobuf writes a larger message without complaint, and then cannot read it


@dataclass(frozen=True)
class StoredBlob:
    values: Any  # flat
    shape: tuple[int, ...]
    legacy: bool  # always 4-D, padded with ones in front

    def fits(self, shape: tuple[int, ...]) -> bool:
        padding = (1,) * (4 - len(shape)) if self.legacy else ()
        return self.shape == padding + shape


def read_weights(path: FilePath) -> dict[str, list[StoredBlob]]:
    """The blobs of each layer that has any, by layer name."""
    try:
        net = _Net.FromString(read_file(path))
        layers = [*net.layer, *(old.layer if old.HasField("layer") else old for old in net.layers)]
        named = ((layer.name.decode(errors="replace"), layer.blobs) for layer in layers if layer.blobs)
        return {name: [read_blob(blob, f"{path}: layer {name!r}") for blob in blobs] for name, blobs in named}
    except DecodeError:
        raise ModelError(f"{path}: is not a binary Caffe weight file, or is truncated or damaged") from None


def read_blob_file(path: FilePath) -> Any:
    """The array in a `.binaryproto`, such as a mean image."""
    try:
        blob = read_blob(read_file(path), str(path))
    except DecodeError:
        raise ModelError(f"{path}: is not a binary BlobProto, or is truncated or damaged") from None
    return blob.values.reshape(blob.shape)


def read_blob(encoded: bytes, place: str) -> StoredBlob:
    blob = _Blob.FromString(encoded)
    if not blob.data and not blob.double_data:
        # A writer may store numbers unpacked. The full schema reads those, and writes them packed.
        blob = _Blob.FromString(caffe_pb2.BlobProto.FromString(encoded).SerializeToString())
    legacy = any(blob.HasField(field) for field in _LEGACY_FIELDS)
    shape = tuple(getattr(blob, field) for field in _LEGACY_FIELDS) if legacy else tuple(blob.shape.dim)
    dtype = np.dtype("<f8" if blob.double_data else "<f4")
    content = b"".join(blob.double_data or blob.data)
    if len(content) != math.prod(shape) * dtype.itemsize:
        raise ModelError(f"{place}: a blob of shape {shape} holds {len(content) // dtype.itemsize} values")
    return StoredBlob(np.frombuffer(content, dtype), shape, legacy)


def write_weights(path: FilePath, name: str, layers: Iterable[tuple[Any, Sequence[Any]]]) -> None:
    """Save each (LayerParameter, arrays) pair, in float32."""
    layers = list(layers)
    size = sum(layer.ByteSize() + sum(4 * array.size + 512 for array in arrays) for layer, arrays in layers)
    if size > _LARGEST_FILE:
        raise ModelError(f"{path}: the weights take {size} bytes, and a .caffemodel holds at most {_LARGEST_FILE}")
    net = caffe_pb2.NetParameter(name=name)
    for layer, arrays in layers:
        saved = net.layer.add()
        saved.CopyFrom(layer)
        saved.ClearField("blobs")
        for array in arrays:
            blob = _Blob(data=[array.astype("<f4", copy=False).tobytes()], shape={"dim": array.shape})
            saved.blobs.add().MergeFromString(blob.SerializeToString())
    write_file(path, net.SerializeToString())
