import logging
import tracemalloc

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import caffelite
from caffelite import ModelError
from caffelite.proto import caffe_pb2, weights
from caffelite.proto.schema import message_class

from ..nets import assert_close, build, dense, inputs, layer, noise

Minimal = message_class("caffelite.weights.Net")
each_format = pytest.mark.parametrize("save", ["save", "save_hdf5"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights"


def chain(*names, settings="", width=3, **options):
    layers = (dense(f"b{at + 1}", f"b{at}", width, settings) for at in range(len(names)))
    named = (text.replace(f'name: "b{at + 1}"', f'name: "{names[at]}"') for at, text in enumerate(layers))
    return build(inputs(b0=(2, width)), *named, **options)


def values(net):
    return [blob.data.tolist() for each in net.layers for blob in each.blobs]


@each_format
@pytest.mark.parametrize("settings", ["", 'param { name: "shared" }'])
def test_round_trips(mode, path, save, settings):
    names, x = ("a", "a/1x1", "/b/", "\u5c42 0", ".", ""), noise(2, 3)
    first, second = chain(*names, settings=settings), chain(*names, settings=settings)
    getattr(first, save)(path)
    second.forward(b0=x)
    assert second.copy_from(path) == (list(names), [], [])
    assert values(first) == values(second) == values(chain(*names, settings=settings, weights=path))
    assert_close(second.forward()["b6"], first.forward(b0=x)["b6"])


def test_hdf5_has_caffes_layout_and_warns_of_names_that_caffe_skips(path, caplog):
    chain("a", "b", "c/d", settings='param { name: "shared" }').save_hdf5(path)
    with h5py.File(path) as file:
        assert {name: list(group) for name, group in file["data"].items()} == {
            "a": ["0", "1"],
            "b": ["1"],
            "c%2Fd": ["1"],
        }
        assert file["data/a/0"].dtype == np.float32 and file["data/a/0"].shape == (3, 3)
    assert "Caffe would skip layers with names like 'c/d'" in caplog.text


def test_hdf5_from_other_writers_may_nest_its_groups(path):
    with h5py.File(path, "w") as file:
        file["data/a/b/0"], file["data/a/b/1"] = np.eye(3), np.arange(3)
    assert values(chain("a/b", weights=path)) == [np.eye(3).tolist(), [0, 1, 2]]


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda file: file.create_group("model_weights"), r"no group `data`.*model_weights"),
        (lambda file: file.update(data=h5py.ExternalLink("other", "/")), "no group `data`"),
        (lambda file: file.create_dataset("data/a/0", data="text"), "not an array of numbers"),
        (lambda file: file.create_dataset("data/a/0", (3, 3), "f", external="other"), "stored in this file"),
        (lambda file: file.create_dataset("data/a/0", (2**20, 2**20), "f", chunks=True), r"holds \[\(1048576, "),
    ],
)
def test_odd_hdf5_files_are_refused_unread(path, write, message):
    with h5py.File(path, "w") as file:
        write(file)
    with pytest.raises(ModelError, match=message):
        chain("a", weights=path)


def test_damage_inside_a_late_hdf5_array_loads_nothing(path):
    with h5py.File(path, "w") as file:
        file["data/a/0"] = np.eye(3)
        start = file.create_dataset("data/a/1", data=np.ones(3), compression="gzip").id.get_chunk_info(0).byte_offset
    path.write_bytes(path.read_bytes()[:start] + b"junk" + path.read_bytes()[start + 4 :])
    net = chain("a")
    before = values(net)
    with pytest.raises(ModelError, match="damaged HDF5"):
        net.copy_from(path)
    assert values(net) == before


@each_format
def test_the_report_and_the_log_tell_each_layers_fate(path, save, caplog):
    getattr(chain("body", "head"), save)(path)
    with caplog.at_level(logging.INFO, "caffelite"):
        report = chain("body", "new").copy_from(path)
    assert (report.loaded, report.skipped, report.initial) == (["body"], ["head"], ["new"])
    assert caplog.messages == [
        f"Loaded 1 layers from {path}: body",
        "Ignoring source layer head",
        f"Not in {path}, so left at their initial values: new",
    ]
    assert chain("body", "new", weights=path).params["new"][0].data.all()  # its filler has run
    with pytest.raises(ModelError, match=r"no weights for this net's layers \(other\), only for body, head"):
        chain("other").copy_from(path)


def test_layers_of_one_name_pair_up_in_order(path):
    net = chain("same", "same")
    net.save(path)
    assert values(chain("same", "same", weights=path)) == values(net)
    assert values(chain("same", weights=path)) == values(net)[2:]  # as in Caffe, the last one wins
    assert values(chain("same", "same", "same", weights=path)) == values(net)[2:] * 3
    with pytest.raises(ModelError, match="several layers are named 'same'"):
        net.save_hdf5(path)


@pytest.mark.parametrize("version", ["V0", "V1"])
def test_old_binary_layers(mode, path, version):
    old = caffe_pb2.NetParameter()
    stored = old.layers.add().layer if version == "V0" else old.layers.add()
    stored.name = "a"
    stored.blobs.add(num=1, channels=1, height=3, width=3, data=range(9), diff=[7] * 9)
    stored.blobs.add(num=1, channels=1, height=1, width=3, data=[1, 2, 3])
    path.write_bytes(old.SerializeToString())
    assert chain("a", weights=path).forward(b0=np.ones((2, 3)))["b1"].tolist() == [[4, 14, 24]] * 2


def write_raw(path, arrays, kind=2, dtype="<f2"):
    raw = [{"shape": {"dim": a.shape}, "raw_data_type": kind, "raw_data": a.astype(dtype).tobytes()} for a in arrays]
    path.write_bytes(Minimal(layer=[{"name": b"a", "blobs": raw}]).SerializeToString())


@pytest.mark.parametrize(("kind", "dtype"), [(0, "<f8"), (1, "<f4"), (2, "<f2")])
def test_nvcaffes_raw_data(path, kind, dtype):
    write_raw(path, arrays := [noise(3, 3), noise(3)], kind, dtype)
    assert values(chain("a", weights=path)) == [array.tolist() for array in arrays]


@pytest.mark.parametrize(("kind", "message"), [(3, "raw_data_type 3"), (1, r"shape \(3, 3\) holds 4.5 values")])
def test_raw_data_of_another_type_is_refused(path, kind, message):
    write_raw(path, [noise(3, 3), noise(3)], kind)
    with pytest.raises(ModelError, match=f"layer 'a': .*{message}"):
        chain("a", weights=path)


@pytest.mark.parametrize("shape", [(-1,), (1, -1, 1, 1)])
@pytest.mark.parametrize("order", ["mean variance one factor bias", "factor bias mean variance unused"])
def test_nvcaffes_batch_norm_in_both_orders(mode, path, shape, order):
    stored = {name: noise(3, seed=seed) for seed, name in enumerate(["mean", "factor", "bias"])}
    stored |= {"variance": np.float32([0.5, 1, 4]), "one": np.ones(1), "unused": np.float32([500])}
    write_raw(path, [stored[name].reshape(shape) for name in order.split()])
    norm, x = layer("a", "BatchNorm", "x", "y", "batch_norm_param { scale_bias: true }"), noise(4, 3)
    net = build(inputs(x=x.shape), norm, phase=caffelite.TEST, weights=path)
    want = (x - stored["mean"]) / np.sqrt(stored["variance"] + 1e-5) * stored["factor"] + stored["bias"]
    assert_close(net.forward(x=x)["y"], want)


def stored_norm(path, order, channels, axes, raw):
    """Writes the blobs in this order. Returns an input, and its output if the mean and variance count as they are."""
    stored = {name: noise(channels, seed=seed) + 5 for seed, name in enumerate(["mean", "variance", "factor", "bias"])}
    arrays = [(stored | {"0": np.zeros(1)})[name].reshape((1, -1, 1, 1) if axes == 4 else -1) for name in order.split()]
    if raw:
        write_raw(path, arrays, 1, "<f4")
    else:
        blobs = [{"shape": {"dim": array.shape}, "data": array.ravel()} for array in arrays]
        path.write_bytes(caffe_pb2.NetParameter(layer=[{"name": "a", "blobs": blobs}]).SerializeToString())
    x = noise(4, channels)
    normalised = (x - stored["mean"]) / np.sqrt(stored["variance"] + 1e-5)
    return x, normalised * stored["factor"] + stored["bias"] if "bias" in order else normalised


def norm_net(x, affine, **options):
    norm = layer("a", "BatchNorm", "x", "y", f"batch_norm_param {{ scale_bias: {affine} }}")
    return build(inputs(x=x.shape), norm, phase=caffelite.TEST, **options)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("order", "axes", "raw"),
    [
        pytest.param("factor bias 0 mean variance", 4, False, id="0.14"),
        pytest.param("factor bias mean variance 0", 4, False, id="0.15"),
        pytest.param("mean variance 0 factor bias", 1, True, id="0.16"),
        pytest.param("mean variance 0 factor bias", 4, True, id="0.16-4d"),
        pytest.param("mean variance 0 factor bias", 1, False, id="0.16-old-format"),
        pytest.param("mean variance 0", 1, True, id="0.16-no-scale"),
    ],
)
def test_each_version_of_nvcaffes_batch_norm(path, caplog, order, axes, raw, channels):
    x, want = stored_norm(path, order, channels, axes, raw)
    net = norm_net(x, "bias" in order, weights=path)
    assert_close(net.forward(x=x)["y"], want)
    net.save(path)
    assert values(norm_net(x, "bias" in order, weights=path)) == values(net)
    assert "third blob" not in caplog.text


def test_statistics_that_caffe_would_ignore_get_a_warning(path, caplog):
    caplog.set_level(logging.WARNING, "caffelite")
    x, want = stored_norm(path, "mean variance 0", 3, 1, raw=False)
    net = norm_net(x, False, weights=path)
    assert_close(net.forward(x=x)["y"], x / np.sqrt(1e-5))
    assert "net.params['a'][2].data[...] = 1" in caplog.text
    net.params["a"][2].data[...] = 1
    assert_close(net.forward()["y"], want)


@pytest.mark.parametrize("affine", [False, True])
def test_an_untrained_batch_norm_loads_as_it_was_saved(path, caplog, affine):
    (net := norm_net(noise(4, 3), affine)).save(path)
    assert values(norm_net(noise(4, 3), affine, weights=path)) == values(net)
    assert "third blob" not in caplog.text


def test_saving_makes_no_copy(path):
    net = chain("a", width=1000)
    tracemalloc.start()
    net.save(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.1 * path.stat().st_size


@given(st.lists(st.lists(st.sampled_from([0, 1, 3, 32, 70]), max_size=2), max_size=3), st.booleans(), st.booleans())
def test_protobuf_reads_what_is_written_in_pieces(tmp_path_factory, shapes, double, with_diffs):
    path, prefix = tmp_path_factory.mktemp("pieces") / "weights", "double_" * double
    arrays = [noise(*shape[::-1], seed=at).T for at, shape in enumerate(shapes)]
    diffs = [np.asarray(-array) if with_diffs else None for array in arrays]
    param = caffe_pb2.LayerParameter(name="a", type="Any", engine="NUMPY")
    weights.write_weights(path, "net", [weights.SavedLayer(param, arrays, diffs, [])] * 2, double)
    for array in arrays:
        numbers = {prefix + "data": array.ravel()} | ({prefix + "diff": -array.ravel()} if with_diffs else {})
        param.blobs.add(shape={"dim": array.shape}, **numbers)
    assert caffe_pb2.NetParameter.FromString(path.read_bytes()) == caffe_pb2.NetParameter(name="net", layer=[param] * 2)


def test_loading_copies_a_file_once(path):
    net = chain("a", width=1000)
    net.save(path)
    tracemalloc.start()
    net.copy_from(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * path.stat().st_size


def test_too_large_a_model_is_refused_before_writing(path, monkeypatch):
    monkeypatch.setattr(weights, "LARGEST_MESSAGE", 4000)
    with pytest.raises(ModelError, match="save_hdf5"):
        chain("a", width=40).save(path)
    assert not path.exists()
