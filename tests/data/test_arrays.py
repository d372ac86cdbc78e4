"""HDF5Data, HDF5Output, MemoryData and DummyData."""

import signal
import tempfile
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import caffelite
from caffelite import DataError, ModelError
from caffelite.data import hdf5, hdf5_files
from caffelite.data.hdf5_files import append_rows, write_rows

from ..nets import build, inputs, layer, noise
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


@settings(max_examples=25)
@given(st.lists(st.integers(1, 12), min_size=1, max_size=3), st.integers(1, 9), st.integers(1, 200), st.booleans())
def test_batches_do_not_depend_on_how_many_rows_are_held(sizes, batch, room, shuffle):
    write_tables(*sizes, maxshape=(None, 2), chunks=(3, 1))

    def batches():
        caffelite.set_random_seed(0)
        return take(reader("HDF5Data", batch, "shuffle: true" * shuffle), 8)

    want = batches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hdf5, "_MOST_HELD", room)
        patch.setattr(hdf5, "_FEWEST_READ", room // 4)
        for mine, theirs in zip(batches(), want):
            assert_array_equal(mine, theirs)


def write_labels(name, labels, shape=(-1,)):
    with h5py.File(name, "w") as file:
        file["x"] = file["label"] = np.reshape(labels, shape)


@pytest.mark.parametrize("files", [1, 2])
def test_files_may_be_written_again_while_their_nets_live(files):
    Path("tables.txt").write_text("0.h5\n" * files)
    nets = []
    for round in range(20):
        write_labels("0.h5", [round, -round])
        nets.append(reader("HDF5Data", 2))
        assert take(nets[-1])[1].tolist() == [round, -round]
    assert take(nets[0], 9)[1][-1] == 0 or files > 1
    for net in nets:
        assert len(take(net, 9)[1]) == 18


def test_a_failure_met_while_reading_ahead_is_not_held_against_a_mended_file():
    write_tables(1, 1)
    net = reader("HDF5Data", 1)
    Path("1.h5").write_bytes(b"")
    net.forward()
    prefetcher = net.layers[0]._prefetcher
    slot, error = prefetcher.take()
    assert isinstance(error, DataError)
    prefetcher.take = lambda: (slot, error)
    write_tables(1, 1)
    assert take(net, 3)[1].tolist() == [1, 0, 1]


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_the_script_need_not_close_its_file_and_may_link_to_others(libver):
    write_tables(3)
    Path("tables.txt").write_text("open.h5")
    with h5py.File("open.h5", "w", libver=libver) as file:
        file["x"], file["label"] = h5py.ExternalLink("0.h5", "x"), [7, 8, 9]
        x, labels = take(reader("HDF5Data", 3))
    assert (x[:, 0].tolist(), labels.tolist()) == ([0, 1, 2], [7, 8, 9])


def test_rows_may_differ_by_axes_of_size_one():
    write_tables(1, 1, 1)
    for number, shape in enumerate([(1, 1, 2, 3), (1, 2, 3), (1, 2, 1, 3, 1)]):
        write_labels(f"{number}.h5", np.arange(6) + 6 * number, shape)
    assert_array_equal(take(reader("HDF5Data", 3))[0], np.arange(18.0).reshape(3, 1, 2, 3))
    write_labels("1.h5", range(6), (1, 3, 2))
    with pytest.raises(DataError, match=r"1.h5: data set 'x' has rows of shape \(3, 2\)"):
        reader("HDF5Data", 3)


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


def test_a_missing_file_is_called_so():
    Path("tables.txt").write_text("lost.h5")
    with pytest.raises(DataError, match=r"lost\.h5: cannot be read as HDF5: No such file"):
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


@settings(max_examples=20)
@given(st.lists(st.integers(1, 70), min_size=2, max_size=8), st.sampled_from([1, 33, 5000]))
def test_appended_rows_read_back(counts, width):
    rows = noise(sum(counts), width)
    with tempfile.TemporaryDirectory() as folder:
        for at, part in enumerate(np.split(rows, np.cumsum(counts)[:-1])):
            (append_rows if at else write_rows)(f"{folder}/out.h5", "out.h5", {"a": part, "b": -part[:, :1]})
        with h5py.File(f"{folder}/out.h5") as file:
            assert_array_equal(file["a"], rows)
            assert_array_equal(file["b"], -rows[:, :1])


@pytest.mark.parametrize("room", [0, 30_000])
@pytest.mark.parametrize("earlier", [0, 2])
def test_a_full_disk_leaves_the_output_as_it_was_and_the_net_usable(earlier, room):
    resource = pytest.importorskip("resource")
    sink = layer("out", "HDF5Output", "x y", "", 'hdf5_output_param { file_name: "out.h5" }')
    net = build(inputs(x=(8, 4000), y=(8,)), sink)
    Path("out.h5").write_text("old")
    for _ in range(earlier):
        net.forward()
    before, limits = Path("out.h5").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + room, limits[1]))
    try:
        with pytest.raises(DataError, match=r": out\.h5: cannot be written: File too large"):
            net.forward()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert Path("out.h5").read_bytes() == before
    net.forward()
    with h5py.File("out.h5") as file:
        assert len(file["data"]) == len(file["label"]) == 8 * (earlier + 1)


def test_rows_that_cannot_be_appended_change_nothing():
    write_rows("out.h5", "out.h5", {"a": noise(2, 3), "b": noise(2, 3)})
    whole = Path("out.h5").read_bytes()
    for content, message in [(whole, "cannot follow 'b'"), (whole[:2000], "cannot be"), (b"text", "cannot be")]:
        Path("out.h5").write_bytes(content)
        with pytest.raises(DataError, match=message):
            append_rows("out.h5", "out.h5", {"a": noise(2, 3), "b": noise(2, 4)})
        assert Path("out.h5").read_bytes() == content


def test_ctrl_c_waits_for_a_whole_append(monkeypatch):
    write_rows("out.h5", "out.h5", {"a": noise(2, 3)})
    write = hdf5_files._Draft.write
    monkeypatch.setattr(hdf5_files._Draft, "write", lambda *given: signal.raise_signal(signal.SIGINT) or write(*given))
    with pytest.raises(KeyboardInterrupt):
        append_rows("out.h5", "out.h5", {"a": noise(2, 3)})
    with h5py.File("out.h5") as file:
        assert file["a"][:].shape == (4, 3)


def test_memory_data_wraps_sees_edits_and_restarts_with_new_arrays(mode):
    net, data, labels = reader("MemoryData", 2), noise(4, 3, 6, 7), noise(4, 1, 1, 1)
    with pytest.raises(DataError, match="set_input_arrays"):
        net.forward()
    net.layers[0].set_arrays(data, labels)
    assert_array_equal(take(net, 5)[0], data[np.arange(10) % 4])
    labels[2:] = 9
    assert take(net, 1)[1].tolist() == [[[[9]]]] * 2
    net.forward()
    net.layers[0].set_arrays(-data, labels)
    assert_array_equal(take(net)[0], -data[:2])


def test_memory_data_keeps_a_position_restored_before_its_arrays_came():
    net = reader("MemoryData", 2)
    net.layers[0].resume({"seed": 0, "consumed": 7})
    net.layers[0].set_arrays(noise(4, 3, 6, 7), np.arange(4, dtype=np.float32))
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
        reader("MemoryData", 2).layers[0].set_arrays(data, labels)


def dummy(settings):
    return build(layer("feed", "DummyData", "", "x label", f"dummy_data_param {{ {settings} }}"))


def test_dummy_data_refills_only_random_tops(mode):
    net = dummy('num: 9 channels: [50, 1] height: 1 width: 1 data_filler { type: "uniform" } data_filler { value: 2 }')
    state = caffelite.layers.fillers.generator().bit_generator.state
    x, labels = take(net, 2)
    assert (x.shape, set(labels.ravel())) == ((18, 50, 1, 1), {2})
    assert (x[:9] != x[9:]).all()
    assert abs(x.mean() - 0.5) < 0.05
    net.blobs["label"].data[...] = 5
    assert (take(net)[1] == 5).all()
    assert caffelite.layers.fillers.generator().bit_generator.state == state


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
