"""A layer that is made of parts is still one layer to its users."""

import copy

import numpy as np
import pytest

import caffelite
from caffelite import dnn
from caffelite.proto import caffe_pb2

from ..nets import assert_close, build, inputs, layer, noise

X = noise(2, 5, 8)
SHAPES = [(24, 8), (24,), (8, 8), (8,), (32, 8), (32,), (8, 32), (8,)]


def block(name, bottom, top, settings="", kind="TransformerBlock"):
    return layer(name, kind, bottom, top, f"transformer_block_param {{ heads: 2 embed: 8 }} {settings}")


def two(first="", second="", **options):
    layers = inputs(x=X.shape), block("a", "x", "h", first), block("b", "h", "y", second, "transformer_block")
    return build(*layers, phase=caffelite.TEST, **options)


def output(net):
    return net.forward(x=X)["y"].copy()


def test_parameters_are_under_its_own_name(tmp_path):
    net = two()
    assert {name: [blob.shape for blob in blobs] for name, blobs in net.params.items()} == {"a": SHAPES, "b": SHAPES}
    assert net.layer_dict["b"].type == "TransformerBlock" and net.layer_dict["b"].blobs is net.params["b"]
    net.save(tmp_path / "w")
    stored = caffe_pb2.NetParameter.FromString((tmp_path / "w").read_bytes()).layer
    assert [(each.name, len(each.blobs)) for each in stored] == [("input", 0), ("a", 8), ("b", 8)]


@pytest.mark.parametrize("save", ["save", "save_hdf5"])
def test_weights_load_by_its_name(mode, save, tmp_path):
    net, other, path = two(), two(), tmp_path / "weights"
    getattr(net, save)(path)
    assert other.copy_from(path) == (["a", "b"], [], [])
    for loaded in other, two(weights=path):
        np.testing.assert_array_equal(output(loaded), output(net))


def test_copies_sharing_and_assignment(mode):
    net, shared, assigned = two(), two(), two()
    shared.share_with(net)
    for name, blobs in net.params.items():
        assigned.params[name] = blobs
    net.params["b"][7].data[...] = 3
    for other in shared, assigned, copy.deepcopy(net):
        np.testing.assert_array_equal(output(other), output(net))
        assert (other.params["b"][7].data == 3).all()
    with pytest.raises(caffelite.ModelError, match=r"layer 'a'.*must keep the shapes"):
        net.params["a"] = net.params["a"][:4]


def test_param_blocks_count_through_its_parts():
    net = two('param {} param {} param { name: "w" }', 'param {} param {} param { name: "w" }')
    assert [np.shares_memory(a.data, b.data) for a, b in zip(*net.params.values())] == [at == 2 for at in range(8)]


def test_a_pass_may_start_and_end_at_it(mode):
    net = two()
    y, h = output(net), net.forward(end="a")["h"].copy()
    dy = noise(*y.shape, seed=1)
    net.backward(y=dy)
    dh = net.blobs["h"].diff.copy()
    net.blobs["y"].data[...], net.blobs["h"].data[...], net.blobs["h"].diff[...] = 0, h, 0
    assert_close(net.forward(start="b")["y"], y)
    assert_close(net.backward(start="b", end="b", y=dy)["h"], dh)


def test_in_place_with_keep_and_a_loss_weight(mode):
    net = two()
    layers = block("a", "x", "x"), block("b", "x", "y", "loss_weight: 2")
    other = build(inputs(x=X.shape), *layers, phase=caffelite.TEST, keep=[])
    other.share_with(net)
    assert_close(output(other), output(net))
    net.backward(y=np.full(X.shape, 2))
    other.backward()
    assert_close(other.params["a"][0].diff, net.params["a"][0].diff, 1e-4)


def test_propagate_down_stops_at_it():
    net = two("", "propagate_down: false loss_weight: 1", force_backward=False)
    output(net)
    net.backward()
    assert net.params["b"][0].diff.any() and not net.params["a"][0].diff.any()


def test_its_engine_is_its_attentions_and_other_parts_follow_where_they_can():
    net = two("engine: NUMPY")
    assert [net.engines[name] for name in ("a", "a/mlp/fc", "b", "b/mlp/fc")] == ["NUMPY"] * 2 + ["NUMBA"] * 2
    net.set_engine("a", "NUMBA")
    assert [net.engines[name] for name in ("a", "a/mlp/fc", "a/mlp/norm")] == ["NUMBA", "NUMBA", "NUMPY"]
    with pytest.raises(caffelite.EngineError, match=r"layer 'a'.*CUDNN cannot run it"):
        net.set_engine("a", "CUDNN")


@pytest.mark.parametrize("precision", ["tf32", "bf16", "fp16"])
def test_narrow_types(gpu, precision):
    net, narrow = two(), two(precision=precision)
    narrow.share_with(net)
    for _ in range(3):  # the third is a replay
        got, want = ((output(each), each.backward(y=X)["x"].copy()) for each in (narrow, net))
    assert_close(np.array(got), np.array(want), 5e-2)
    assert narrow.engines["a"] == "CAFFE"


def test_dnn_refuses_it(tmp_path):
    (tmp_path / "net").write_text(inputs(x=X.shape) + block("a", "x", "y"))
    with pytest.raises(caffelite.ModelError, match=r"layer 'a'.*made of parts; use caffelite\.Net"):
        dnn.readNetFromCaffe(str(tmp_path / "net"))


def test_two_of_one_name_are_refused():
    with pytest.raises(caffelite.ModelError, match="needs a name that no earlier layer has"):
        build(inputs(x=X.shape), block("a", "x", "h"), block("a", "h", "y"))
