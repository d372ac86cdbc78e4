"""Reading and writing weight files: `.caffemodel`, and Caffe's HDF5 layout."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from ..errors import ModelError, logger
from ..process.files import LARGEST_MESSAGE, FilePath, read_file
from . import caffe_pb2, hdf5
from .blobs import StoredBlob, blob_pieces, read_blob
from .blobs import read_blob_file as read_blob_file
from .diagnose import why_unreadable
from .schema import message_class
from .wire import Piece, delimited, split, write_pieces

_Net, _Layer, _V1Layer, _V0Layer = (
    message_class(f"caffelite.weights.{name}") for name in ("Net", "Layer", "V1Layer", "V0Layer")
)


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
    return parse_weights(read_file(path), str(path))


def parse_weights(content: bytes, path: str) -> list[StoredLayer]:
    """The same, from a file's content. `path` is only what messages call it."""
    if content.startswith(hdf5.SIGNATURE):
        return [StoredLayer(*layer) for layer in hdf5.read_layers(path, content)]
    try:
        _, net = split(memoryview(content), _Net, "layer", "layers")
        layers = [*(split(layer, _Layer, "blobs") for layer in net["layer"]), *map(_old_layer, net["layers"])]
        if not layers:
            raise DecodeError
        named = ((layer.name.decode(errors="replace"), views["blobs"]) for layer, views in layers if views["blobs"])
        return [StoredLayer(name, [read_blob(b, f"{path}: layer {name!r}") for b in blobs]) for name, blobs in named]
    except DecodeError:
        raise ModelError(f"{path}: {why_unreadable(content, 'Caffe weight file')}") from None


def _old_layer(content: memoryview) -> tuple[Any, dict[str, list[memoryview]]]:
    layer, views = split(content, _V1Layer, "blobs", "layer")
    return split(views["layer"][-1], _V0Layer, "blobs") if views["layer"] else (layer, views)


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
    pieces: list[Piece] = [caffe_pb2.NetParameter(name=name).SerializeToString()]
    for layer in layers:
        pieces += delimited(_Net, "layer", _layer_pieces(layer, double))
    write_pieces(path, pieces)


def _layer_pieces(layer: SavedLayer, double: bool) -> list[Piece]:
    settings = caffe_pb2.LayerParameter()
    settings.CopyFrom(layer.param)
    settings.ClearField("blobs")
    pieces: list[Piece] = [settings.SerializeToString()]
    for data, diff in zip(layer.data, layer.diffs):
        pieces += delimited(_Layer, "blobs", blob_pieces(data, diff, double))
    return pieces


def write_hdf5_weights(path: FilePath, layers: Sequence[SavedLayer], double: bool = False) -> None:
    dtype = "<f8" if double else "<f4"
    names = Counter(layer.param.name for layer in layers if layer.data)
    if twice := [name for name, count in names.items() if count > 1]:
        raise ModelError(f"{path}: HDF5 stores weights by layer name, and several layers are named {twice[0]!r}")
    if escaped := [name for name in names if hdf5.group_name(name) != name]:
        logger.warning("%s: caffelite reads it whole, but Caffe would skip layers with names like %r", path, escaped[0])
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
