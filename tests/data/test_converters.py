import gzip
import os
import struct
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import caffelite
from caffelite.cli import main
from caffelite.data.writing import new_database
from caffelite.proto import caffe_pb2

from ..nets import assert_close, dense
from .sets import feed, pictures, read_database, reader, take, write_database, write_list

pytest.importorskip("lmdb")


def run(command):
    assert main(command.split()) == 0


@pytest.fixture
def fails(capsys):
    """Checks the message, and that nothing is left behind."""

    def fails(command, message):
        before = set(os.listdir())
        assert main(command.split()) == 1
        assert message in capsys.readouterr().err
        assert set(os.listdir()) == before

    return fails


def write_idx(name, array, pack=bytes):
    header = struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape)
    Path(name).write_bytes(pack(header + array.astype(np.uint8).tobytes()))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_mnist(pack, backend):
    images = pictures(5, 1)
    write_idx("images", images[:, 0], pack)
    write_idx("labels", np.arange(5), pack)
    run(f"convert_mnist_data images labels db -backend={backend}")
    records = read_database(backend=backend)
    assert list(records) == [f"0000000{number}" for number in range(5)]
    assert records["00000003"] == caffe_pb2.Datum(channels=1, height=6, width=7, data=images[3].tobytes(), label=3)


def test_bad_idx_files(fails):
    write_idx("images", pictures(5, 1)[:, 0])
    write_idx("labels", np.arange(5))
    write_idx("few", np.arange(4))
    write_idx("cut", pictures(5, 1)[:, 0], lambda content: content[:-1])
    write_idx("cut.gz", np.arange(5), lambda content: gzip.compress(content)[:-3])
    Path("page").write_text("<html>")
    fails("convert_mnist_data labels images db", "labels: holds labels, not images")
    fails("convert_mnist_data images few db", "images has 5 images, but few 4 labels")
    fails("convert_mnist_data cut labels db", "cut: is truncated")
    fails("convert_mnist_data images cut.gz db", "cut.gz: is truncated or damaged")
    fails("convert_mnist_data page labels db", "page: is not an IDX file")
    fails("convert_mnist_data images gone db", "gone: cannot be read")
    fails("convert_mnist_data images labels no/db", "no/db: cannot be written")


@pytest.mark.parametrize("flags", ["", "-encoded", "--encode_type bmp", "-shuffle -check_size"])
def test_imageset_round_trip(flags, backend):
    images = pictures(40)
    write_list(images)
    run(f"convert_imageset {flags} -backend {backend} ./ list.txt db")
    records = read_database(backend=backend)
    x, labels = take(reader("Data", 40, backend=backend))
    assert list(records) == [f"{number:08d}_{label:.0f}.png" for number, label in enumerate(labels)]
    assert sorted(labels) == list(range(40))
    assert (sorted(labels) != list(labels)) == ("shuffle" in flags)
    assert_array_equal(x, images[labels.astype(int)])
    if flags == "-encoded":
        assert records["00000000_0.png"].data == Path("0.png").read_bytes()


@pytest.mark.parametrize("flags", ["", "-encoded", "-encode_type=jpg"])
@pytest.mark.parametrize(("size", "shape"), [("", (6, 7)), ("-resize_height 4 -resize_width 9", (4, 9))])
def test_imageset_grey_and_resized(flags, size, shape):
    write_list(np.full((2, 3, 6, 7), 80, np.uint8))
    run(f"convert_imageset . list.txt db -gray {flags} {size}")
    assert_array_equal(take(reader("Data", 2))[0], np.full((2, 1, *shape), 80))


def test_imageset_skips_bad_images_but_fails_on_none_and_never_overwrites(fails, caplog):
    write_list([*pictures(2), *pictures(1, height=9)])
    fails("convert_imageset elsewhere/ list.txt db", "nothing could be converted")
    fails("convert_imageset ./ list.txt db -check_size", "line 3: ./2.png: has shape (3, 9, 7)")
    fails("convert_imageset ./ list.txt db -resize_width 3", "are 0 and 3")
    os.remove("1.png")
    run("convert_imageset ./ list.txt db/")
    assert "line 2: ./1.png" in caplog.text
    fails("convert_imageset ./ list.txt db -gray", "db: already exists")
    assert {key: record.channels for key, record in read_database().items()} == {
        "00000000_0.png": 3,
        "00000002_2.png": 3,
    }


def test_the_map_grows_and_long_keys_fit():
    record = caffe_pb2.Datum(data=bytes(1 << 20))
    with new_database("db", "lmdb") as database:
        for number in range(9):
            database.put(f"{number:08d}_{'x' * 600}", record.SerializeToString())
    assert list(read_database().values()) == [record] * 9


def test_an_interrupted_conversion_leaves_nothing(backend):
    with pytest.raises(KeyboardInterrupt), new_database("db", backend) as database:
        database.put("0", b"")
        database.commit()
        raise KeyboardInterrupt
    assert not os.listdir()


@pytest.mark.parametrize("encoded", [False, True])
def test_mean(encoded, backend, caplog):
    images = pictures(5)
    write_database(images, backend=backend, encoded=encoded)
    run(f"compute_image_mean -backend {backend} db mean.binaryproto")
    blob = caffe_pb2.BlobProto.FromString(Path("mean.binaryproto").read_bytes())
    assert_close(np.reshape(blob.data, (blob.num, blob.channels, blob.height, blob.width)), images.mean(0)[None])
    assert f"mean_value channel [2]: {images[:, 2].mean():g}" in caplog.text


def test_the_mean_of_mixed_sizes_is_refused(fails):
    write_database([*pictures(1), *pictures(1, height=9)])
    fails("compute_image_mean db mean.binaryproto", "record '00000001': has shape (3, 9, 7)")


def test_extract_features(mode, fails):
    write_database(pictures(5))
    Path("net.prototxt").write_text(feed("Data", 2) + dense("fc", "x", 3))
    net = caffelite.Net("net.prototxt", caffelite.TEST)
    net.save("weights")
    want = np.concatenate([net.forward()["fc"].copy() for _ in range(3)])
    run(f"extract_features weights net.prototxt fc,label features,labels 3 lmdb {mode.upper()}")
    records = read_database("features")
    assert list(records) == [f"{number:010d}" for number in range(6)]
    assert {(record.channels, record.height, record.width) for record in records.values()} == {(3, 1, 1)}
    assert_close([list(record.float_data) for record in records.values()], want)
    assert [record.float_data[0] for record in read_database("labels").values()] == [0, 1, 2, 3, 4, 0]
    fails("extract_features weights net.prototxt fc,fc2 a,b 1 lmdb", "no blob 'fc2'")
    fails("extract_features weights net.prototxt fc,label a 1 lmdb", "a database of its own")
    fails("extract_features weights net.prototxt fc a 0 lmdb", "nothing could be converted")
