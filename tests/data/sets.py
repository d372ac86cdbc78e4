"""Small data sets, written without the code under test, and nets that read them."""

import contextlib
import io
import os
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

import caffelite
from caffelite.proto import caffe_pb2

from ..nets import build, layer


def pictures(count, channels=3, height=6, width=7, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, channels, height, width), np.uint8)


def png(image):
    content = io.BytesIO()
    Image.fromarray(image[0] if len(image) == 1 else image[::-1].transpose(1, 2, 0)).save(content, "PNG")
    return content.getvalue()


def by_pillow(content, grey=False):
    image = Image.open(io.BytesIO(content))
    if grey:
        image.draft("L", None)
        return np.asarray(image)[None]
    return np.asarray(image.convert("RGB")).transpose(2, 0, 1)[::-1]


def datum(image, label, encoded=False):
    if encoded:
        return caffe_pb2.Datum(data=png(image), label=label, encoded=True).SerializeToString()
    values = {"data": image.tobytes()} if image.dtype == np.uint8 else {"float_data": image.ravel().tolist()}
    sizes = dict(zip(("channels", "height", "width"), image.shape))
    return caffe_pb2.Datum(label=label, **sizes, **values).SerializeToString()


def write_records(records, name="db", backend="lmdb"):
    pairs = [(b"%08d" % number, record) for number, record in enumerate(records)]
    if backend == "lmdb":
        room = (1 << 20) + sum(2 * len(record) + 8192 for _, record in pairs)
        with pytest.importorskip("lmdb").open(name, map_size=room) as handle:
            with handle.begin(write=True) as writing:
                writing.cursor().putmulti(pairs)
            used = (handle.info()["last_pgno"] + 1) * handle.stat()["psize"]
        os.truncate(Path(name, "data.mdb"), used)  # on Windows it is as long as its map
    else:
        with pytest.importorskip("plyvel").DB(name, create_if_missing=True) as handle:
            for pair in pairs:
                handle.put(*pair)


def write_database(images, name="db", backend="lmdb", encoded=False):
    """Each image's label is its number."""
    write_records([datum(image, label, encoded) for label, image in enumerate(images)], name, backend)


def read_database(name="db", backend="lmdb"):
    if backend == "lmdb":
        with pytest.importorskip("lmdb").open(name, readonly=True, lock=False) as handle, handle.begin() as reading:
            pairs = list(reading.cursor())
    else:
        with pytest.importorskip("plyvel").DB(name) as handle:
            pairs = list(handle)
    return {key.decode(): caffe_pb2.Datum.FromString(value) for key, value in pairs}


def write_list(images):
    for number, image in enumerate(images):
        Path(f"{number}.png").write_bytes(png(image))
    Path("list.txt").write_text("".join(f"{number}.png {number}\n" for number in range(len(images))))


def write_tables(*sizes, **options):
    """Row n has the label n, and x = [n, -n]."""
    for number, labels in enumerate(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])):
        with h5py.File(f"{number}.h5", "w") as file:
            file.create_dataset("x", data=np.stack([labels, -labels], axis=1).astype(float), **options)
            file["label"] = labels
    Path("tables.txt").write_text("".join(f"{number}.h5\n" for number in range(len(sizes))))


def write_mean(mean):
    sizes = dict(zip(("num", "channels", "height", "width"), (1, *mean.shape)))
    Path("mean.binaryproto").write_bytes(caffe_pb2.BlobProto(data=mean.ravel().tolist(), **sizes).SerializeToString())


def write_windows(image, *windows):
    Path("scene.png").write_bytes(png(image))
    lines = "# 0", "scene.png", *image.shape, len(windows), *windows
    Path("windows.txt").write_text("".join(f"{line}\n" for line in lines))


_SOURCES = {
    "Data": 'data_param { source: "db" ',
    "ImageData": 'image_data_param { source: "list.txt" ',
    "HDF5Data": 'hdf5_data_param { source: "tables.txt" ',
    "WindowData": 'window_data_param { source: "windows.txt" ',
    "MemoryData": "memory_data_param { channels: 3 height: 6 width: 7 ",
}


def feed(kind, batch, settings="", transform="", backend="lmdb"):
    settings += f" backend: {backend.upper()}" * (kind == "Data")
    transform = transform and f"transform_param {{ {transform} }}"
    return layer("feed", kind, "", "x label", f"{_SOURCES[kind]} batch_size: {batch} {settings} }} {transform}")


def reader(kind, batch, settings="", transform="", backend="lmdb", phase=caffelite.TRAIN, **options):
    return build(feed(kind, batch, settings, transform, backend), phase=phase, **options)


def take(net, batches=1):
    """The next batches' x and label, each joined into one array."""
    found = [{name: view.copy() for name, view in net.forward().items()} for _ in range(batches)]
    return tuple(np.concatenate([batch[name] for batch in found]) for name in ("x", "label"))


def read_one_image(folder):
    """The least that launches the kernels for JPEGs and for `transform_param`."""
    with contextlib.chdir(folder):
        write_list(pictures(1))
        Image.open("0.png").save("0.png", "JPEG")
        reader("ImageData", 1).forward()
