"""HDF5Data, HDF5Output, MemoryData and DummyData."""

import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import caffelite
from caffelite import DataError, ModelError

from ..nets import build, layer, noise
from .sets import feed, reader, take, write_tables


@pytest.mark.parametrize("precision", ["fp32", "fp64"])
def test_batches_span_files_and_skip_empty_ones(mode, precision):
    write_tables(3, 0, 4)
    x, labels = take(reader("HDF5Data", 5, precision=precision), 7)
    assert_array_equal(labels, np.arange(35) % 7)
    assert_array_equal(x, np.stack([labels, -labels], axis=1))


def test_shuffling_orders_the_files_and_their_rows_anew_each_epoch():
    write_tables(6, 6, 6, compression="gzip")
    x, labels = take(reader("HDF5Data", 4, "shuffle: true"), 27)
    epochs = labels.reshape(6, 18)
    assert_array_equal(np.sort(epochs), [range(18)] * 6)
    assert_array_equal(x[:, 0], labels)
    files = epochs.reshape(6, 3, 6) // 6
    assert (files == files[..., :1]).all()
    assert len({tuple(order) for order in files[..., 0]}) > 1
    assert len({tuple(rows) for rows in labels.reshape(-1, 6) % 6}) > 12


def test_a_large_file_is_not_loaded_whole():
    with h5py.File("big file.h5", "w") as file:
        file.create_dataset("x", (10**7, 1000), "f4", chunks=(4, 1000), fillvalue=3)
        file.create_dataset("label", (10**7,), "i4", chunks=(1000,))
    Path("tables.txt").write_bytes(b"\xef\xbb\xbfbig file.h5 \r\n\r\n")
    tracemalloc.start()
    try:
        assert (take(reader("HDF5Data", 4), 3)[0] == 3).all()
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        ({"x": np.zeros((2, 2)), "labels": np.zeros(2)}, "has no data set 'label'.*did you mean 'labels'"),
        ({"x": np.zeros((2, 2)), "label": np.zeros(3)}, "data set 'label' has 3 rows, but 'x' has 2"),
        ({"x": np.zeros((2, 5)), "label": np.zeros(2)}, r"data set 'x' has rows of shape \(5,\).*\(2,\)"),
        ({"x": np.zeros((2, 2)), "label": [b"a", b"b"]}, "data set 'label' must be an array of numbers"),
        ({"x": 1.0, "label": 1.0}, "data set 'x' must be an array of numbers"),
        (None, "cannot be read as HDF5"),
    ],
)
def test_bad_files_are_refused(sets, message):
    write_tables(2, 2)
    with h5py.File("1.h5", "w") as file:
        file.update(sets or {})
    if sets is None:
        Path("1.h5").write_text("version https://git-lfs")
    with pytest.raises(DataError, match=f"tables.txt: line 2: 1.h5: {message}"):
        reader("HDF5Data", 1)


def test_a_source_that_is_itself_hdf5_is_refused():
    write_tables(2)
    Path("0.h5").replace("tables.txt")
    with pytest.raises(DataError, match=r"tables\.txt: is an HDF5 file; a text file that lists such files"):
        reader("HDF5Data", 1)


def test_hdf5_output_appends_each_pass(mode):
    write_tables(5)
    Path("out.h5").write_text("old")
    net = build(
        feed("HDF5Data", 2), layer("out", "HDF5Output", "x label", "", 'hdf5_output_param { file_name: "out.h5" }')
    )
    assert Path("out.h5").read_text() == "old"
    for _ in range(3):
        net.forward()
        net.backward()
    with h5py.File("out.h5") as file:
        assert (file["data"].shape, file["label"].shape) == ((6, 2, 1, 1), (6, 1, 1, 1))
        assert file["label"][:].ravel().tolist() == file["data"][:, 0].ravel().tolist() == [0, 1, 2, 3, 4, 0]


def test_memory_data_wraps_sees_edits_and_restarts_with_new_arrays(mode):
    net, data, labels = reader("MemoryData", 2), noise(4, 3, 6, 7), noise(4, 1, 1, 1)
    with pytest.raises(DataError, match="set_input_arrays"):
        net.forward()
    net.layers[0]._set_arrays(data, labels)
    assert_array_equal(take(net, 5)[0], data[np.arange(10) % 4])
    labels[2:] = 9
    assert take(net, 1)[1].tolist() == [[[[9]]]] * 2
    net.forward()
    net.layers[0]._set_arrays(-data, labels)
    assert_array_equal(take(net)[0], -data[:2])


def test_memory_data_keeps_a_position_restored_before_its_arrays_came():
    net = reader("MemoryData", 2)
    net.layers[0]._resume({"seed": 0, "consumed": 7})
    net.layers[0]._set_arrays(noise(4, 3, 6, 7), np.arange(4, dtype=np.float32))
    assert take(net, 2)[1].ravel().tolist() == [3, 0, 1, 2]


@pytest.mark.parametrize(
    ("data", "labels", "message"),
    [
        (np.zeros((2, 3, 6, 7)), noise(2), "float32, not float64"),
        (noise(2, 3, 6, 7), [0, 1], "float32, not list"),
        (noise(2, 3, 7, 6).transpose(0, 1, 3, 2), noise(2), "C-contiguous"),
        (noise(2, 3, 7, 6), noise(2), r"must be \(3, 6, 7\)"),
        (noise(2, 3, 6, 7), noise(2, 5), "one for each of the 2 rows"),
        (noise(3, 3, 6, 7), noise(3), "3 rows; give a multiple of the batch_size, 2"),
    ],
)
def test_memory_data_refuses_other_arrays(data, labels, message):
    with pytest.raises(ModelError, match=message):
        reader("MemoryData", 2).layers[0]._set_arrays(data, labels)


def dummy(settings):
    return build(layer("feed", "DummyData", "", "x label", f"dummy_data_param {{ {settings} }}"))


def test_dummy_data_refills_only_random_tops(mode):
    net = dummy('num: 9 channels: [50, 1] height: 1 width: 1 data_filler { type: "uniform" } data_filler { value: 2 }')
    state = caffelite.fillers.generator().bit_generator.state
    x, labels = take(net, 2)
    assert (x.shape, set(labels.ravel())) == ((18, 50, 1, 1), {2})
    assert (x[:9] != x[9:]).all()
    assert abs(x.mean() - 0.5) < 0.05
    net.blobs["label"].data[...] = 5
    assert (take(net)[1] == 5).all()
    assert caffelite.fillers.generator().bit_generator.state == state


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("", "give one shape, or one for each of the 2 tops, not 0"),
        ("shape { dim: 1 } num: 1", "not both"),
        ("num: 1 channels: 1 height: 1", "give one width"),
        ('shape { dim: 1 } data_filler { type: "gausian" }', "did you mean 'gaussian'"),
    ],
)
def test_dummy_data_checks_its_settings(settings, message):
    with pytest.raises(ModelError, match=message):
        dummy(settings)
