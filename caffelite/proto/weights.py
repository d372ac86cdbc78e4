"""Reading and writing weight files: `.caffemodel`, and Caffe's HDF5 layout."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from ..errors import ModelError
from . import caffe_pb2, hdf5
from .blobs import StoredBlob, add_blob, stored_blob
from .blobs import read_blob_file as read_blob_file
from .diagnose import why_unreadable
from .files import LARGEST_MESSAGE, FilePath, read_file, write_file
from .schema import message_class

_Net = message_class("caffelite.weights.Net")


class StoredLayer(NamedTuple):
    name: str
    blobs: Sequence[StoredBlob | None]  # HDF5 leaves out a parameter that an earlier layer owns


class SavedLayer(NamedTuple):
    param: Any  # a LayerParameter
    data: Sequence[Any]
    diffs: Sequence[Any]  # each may be None
    owned: Sequence[bool]  # false for a parameter that an earlier layer has too


def read_weights(path: FilePath) -> list[StoredLayer]:
    """The layers that have any blobs. The format is told by the content."""
    if hdf5.is_hdf5(path):
        return [StoredLayer(*layer) for layer in hdf5.read_layers(path)]
    content = read_file(path)
    try:
        net = _Net.FromString(content)
        layers = [*net.layer, *(old.layer if old.HasField("layer") else old for old in net.layers)]
        if not layers:
            raise DecodeError
        content = content[:4096]  # enough for a diagnosis, and frees the rest
        named = ((layer.name.decode(errors="replace"), layer.blobs) for layer in layers if layer.blobs)
        return [StoredLayer(name, [stored_blob(b, f"{path}: layer {name!r}") for b in blobs]) for name, blobs in named]
    except DecodeError:
        raise ModelError(f"{path}: {why_unreadable(content, 'Caffe weight file')}") from None


def check_size(path: FilePath, size: int) -> None:
    if size > LARGEST_MESSAGE:
        raise ModelError(
            f"{path}: would take {size} bytes, and protobuf holds at most {LARGEST_MESSAGE}; "
            "use HDF5 instead: net.save_hdf5, or `snapshot_format: HDF5` in a solver"
        )


def write_weights(path: FilePath, name: str, layers: Sequence[SavedLayer], double: bool = False) -> None:
    arrays = (array for layer in layers for array in (*layer.data, *layer.diffs) if array is not None)
    settings = sum(layer.param.ByteSize() for layer in layers)
    check_size(path, settings + sum((8 if double else 4) * array.size + 512 for array in arrays))
    net = caffe_pb2.NetParameter(name=name)
    for layer in layers:
        saved = net.layer.add()
        saved.CopyFrom(layer.param)
        saved.ClearField("blobs")
        for data, diff in zip(layer.data, layer.diffs):
            add_blob(saved.blobs, data, diff, double)
    write_file(path, net.SerializeToString())


def write_hdf5_weights(path: FilePath, layers: Sequence[SavedLayer], double: bool = False) -> None:
    dtype = "<f8" if double else "<f4"
    names = [layer.param.name for layer in layers if layer.data]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ModelError(f"{path}: HDF5 stores weights by layer name, and several layers are named {twice!r}")
    with hdf5.writing(path) as file:
        file.create_group("data")
        for layer in layers:
            for at, (data, diff, owned) in enumerate(zip(layer.data, layer.diffs, layer.owned)):
                name = hdf5.group_name(layer.param.name)
                group = file.require_group(f"data/{name}")
                if owned:
                    group.create_dataset(str(at), data=data, dtype=dtype)
                if diff is not None:
                    file.create_dataset(f"diff/{name}/{at}", data=diff, dtype=dtype)
