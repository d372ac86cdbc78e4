"""Real-valued labels in lists and records, and transforms on HDF5."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import caffelite
from caffelite.cli import main
from caffelite.data.lists import read_image_list
from caffelite.proto import caffe_pb2

from ..nets import assert_close, build, layer
from .sets import feed, pictures, reader, take, write_list, write_mean, write_records, write_tables

LABELS = [[0.5, -2, 1e-3], [1, 0, 7]]


def write_vectors():
    write_list(images := pictures(2))
    Path("1.png").rename("take 2")
    Path("list.txt").write_text("0.png 0.5 -2\t1e-3\r\n\ntake 2 1 0 7 \n")
    return images


def test_a_list_of_vectors(mode):
    images, net = write_vectors(), reader("ImageData", 2, "label_size: 3")
    assert net.blobs["label"].shape == (2, 3)
    x, labels = take(net)
    assert_array_equal(x, images)
    assert_array_equal(labels, np.float32(LABELS))


@pytest.mark.parametrize("flags", [[], ["-encode_type", "png"]])
def test_a_database_of_vectors(mode, flags):
    pytest.importorskip("lmdb")
    images = write_vectors()
    assert main(["convert_imageset", "-label_size", "3", *flags, ".", "list.txt", "db"]) == 0
    net = reader("Data", 2, precision="fp64")
    assert net.blobs["label"].shape == (2, 3)
    x, labels = take(net)
    assert_array_equal(x, images)
    assert_array_equal(labels, LABELS)
    assert main(["compute_image_mean", "db", "mean"]) == 0


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=4))
def test_the_count_alone_says_where_a_name_ends(labels):
    Path("list.txt").write_text(f"frame 1 2 {' '.join(map(repr, labels))}")
    assert read_image_list("list.txt", len(labels)) == [("frame 1 2", tuple(labels), 1)]


@pytest.mark.parametrize(
    ("line", "size", "message"),
    [
        ("0.png 1 2", 0, r"0\.png 1: the image cannot be read.*count them in label_size"),
        ("0.png 0.5", 0, "not a whole number.*set label_size"),
        ("0.png 1", 2, "needs a name, then 2 labels"),
        ("0.png 1 nan", 2, "the label 'nan'"),
        ("0.png 1 1e60", 2, r"the label 1e\+60 is not finite in float32"),
    ],
)
def test_bad_lines(line, size, message):
    write_list(pictures(1))
    Path("list.txt").write_text(line)
    with pytest.raises(caffelite.DataError, match=f"list.txt: line 1: .*{message}"):
        reader("ImageData", 1, f"label_size: {size}")


def test_a_batchs_records_have_equally_many_labels():
    pixel = {"channels": 1, "height": 1, "width": 1, "data": b"a"}
    write_records([caffe_pb2.Datum(**pixel, **more).SerializeToString() for more in ({"label": 1}, {"labels": [1]})])
    with pytest.raises(caffelite.DataError, match=r"'00000001': has 1 real-valued labels, but .* one whole label"):
        reader("Data", 2).forward()
    assert list(build(feed("Data", 2).replace('top: "label"', "")).forward()) == ["x"]


def hdf5_reader(transform, phase=caffelite.TRAIN, **arrays):
    with h5py.File("0.h5", "w") as file:
        file.update(arrays)
    Path("tables.txt").write_text("0.h5")
    settings = f'hdf5_data_param {{ source: "tables.txt" batch_size: 4 }} transform_param {{ {transform} }}'
    return build(layer("feed", "HDF5Data", "", " ".join(arrays), settings), phase=phase)


@pytest.mark.parametrize("phase", [caffelite.TRAIN, caffelite.TEST])
def test_hdf5_is_transformed_as_a_list_is_and_its_maps_follow(mode, phase):
    write_list(images := pictures(3))
    write_mean(pictures(1, seed=1)[0])
    transform = 'crop_size: 4 mirror: true scale: 0.5 mean_file: "mean.binaryproto" color_order: RGB'

    def seeded(make, *arguments, **options):
        caffelite.set_random_seed(3)
        return make(*arguments, phase=phase, **options)

    net = seeded(hdf5_reader, transform, x=images, label=np.arange(3), maps=images[:, 0])
    listed = seeded(reader, "ImageData", 4, transform=transform)
    plain = seeded(reader, "ImageData", 4, transform="crop_size: 4 mirror: true")
    for _ in range(3):
        got, want = net.forward(), listed.forward()
        assert_close(got["x"], want["x"])
        assert_array_equal(got["label"], want["label"])
        assert_array_equal(got["maps"], plain.forward()["x"][:, 0])


def test_hdf5_refuses_what_cannot_follow():
    with pytest.raises(caffelite.DataError, match=r"'half': has planes of \(3, 3\)"):
        hdf5_reader("mirror: true", x=pictures(2), half=pictures(2, 1, 3, 3))
    assert hdf5_reader("scale: 2", x=pictures(2), half=pictures(2, 1, 3, 3)).forward()["half"].shape == (4, 1, 3, 3)
    write_tables(3)
    with pytest.raises(caffelite.DataError, match=r"'x': has rows of shape \(2,\)"):
        reader("HDF5Data", 1, transform="scale: 2")
