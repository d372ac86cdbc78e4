"""HDF5 files of weights and solver states. h5py is imported on first use."""

import functools
import io
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..errors import ModelError
from ..process.files import FilePath, write_file
from .blobs import StoredBlob

SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SLASH = "%2F"  # a slash in a layer's name would start a subgroup
_DOT = "%2E"  # and a lone dot would name the parent
_MOST_BLOBS = 1024  # of one layer


def is_hdf5(path: FilePath) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return file.read(len(SIGNATURE)) == SIGNATURE


def group_name(layer: str) -> str:
    return _DOT if layer == "." else layer.replace("/", _SLASH)


@contextmanager
def _damage_named(path: FilePath) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError) as error:
        raise ModelError(f"{path}: is a truncated or damaged HDF5 file, or not one of Caffe's: {error}") from None


@contextmanager
def reading(path: FilePath, content: bytes | None = None) -> Iterator[Any]:
    """With `content`, the path is only what messages call it."""
    import h5py

    with _damage_named(path), h5py.File(path if content is None else io.BytesIO(content), "r", locking=False) as file:
        yield file


@contextmanager
def writing(path: FilePath) -> Iterator[Any]:
    """The file is built in memory: the HDF5 library cannot close one cleanly on a full disk."""
    import h5py

    image = io.BytesIO()
    try:
        with h5py.File(image, "w") as file:
            yield file
    except ValueError as error:
        raise ModelError(f"{path}: cannot be written: {error}") from None
    write_file(path, image.getbuffer())


def stored_dataset(path: FilePath, dataset: Any, content: bytes | None = None) -> StoredBlob:
    """Its values are read only once the caller has checked the shape, which a small file may claim is huge."""
    import h5py

    name, is_array = dataset.name, isinstance(dataset, h5py.Dataset) and dataset.shape is not None
    if not is_array or dataset.dtype.kind not in "fiu" or dataset.external or dataset.is_virtual:
        raise ModelError(f"{path}: {name} is not an array of numbers stored in this file")

    @functools.cache
    def read() -> Any:
        with reading(path, content) as file:
            return np.asarray(file[name]).reshape(-1)

    return StoredBlob(dataset.shape, False, read)


def read_layers(path: FilePath, content: bytes | None = None) -> list[tuple[str, list[StoredBlob | None]]]:
    """From the data sets `data/<layer>/<number>`."""
    layers: dict[str, dict[int, StoredBlob]] = defaultdict(dict)

    def visit(name: str, item: Any) -> None:
        layer, _, number = name.rpartition("/")
        if hasattr(item, "dtype") and number.isdecimal() and int(number) < _MOST_BLOBS:
            layer = "." if layer == _DOT else layer.replace(_SLASH, "/")
            layers[layer][int(number)] = stored_dataset(path, item, content)

    with reading(path, content) as file:
        is_link = hasattr(file.get("data", getlink=True), "path")  # it could lead to any other file
        if is_link or not hasattr(file.get("data"), "visititems"):
            raise ModelError(f"{path}: is an HDF5 file with no group `data` of weights, only {list(file)[:5]}")
        file["data"].visititems(visit)
    return [(name, [blobs.get(at) for at in range(max(blobs) + 1)]) for name, blobs in layers.items()]
