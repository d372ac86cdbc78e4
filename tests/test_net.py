import logging
import pickle
import subprocess
import sys

import numpy as np
import pytest

import caffelite
from caffelite import EngineError, ModelError

from .nets import ROOT, assert_close, build, conv, dense, inputs, layer, log_softmax, noise

LOSS = layer("loss", "SoftmaxWithLoss", "fc label", "loss")


def test_the_public_names_stay():
    released = "SGD TEST TRAIN Blob CaffeliteError DataError EngineError GradientError Layer ModelError Net"
    released += " check_gradients layer_type_list proto register_layer set_device set_mode_cpu set_mode_gpu"
    assert {*released.split(), "set_random_seed", "synchronize"} <= set(caffelite.__all__)
    assert all(hasattr(caffelite, name) for name in caffelite.__all__)
    assert isinstance(pickle.loads(pickle.dumps(ModelError("x"))), RuntimeError)


def test_import_loads_neither_numba_nor_cupy():
    code = "import sys, caffelite; sys.exit(bool({'numba', 'cupy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_splits_get_caffes_names_and_sum_gradients(mode):
    net = build(
        inputs(x=(2, 3)), layer("act", "ReLU", "x", "x"), layer("sum", "Eltwise", "x x", "z"), dense("a", "x", 2)
    )
    assert list(net.layer_dict) == ["input", "act", "x_act_0_split", "sum", "a"]
    assert net.bottom_names["sum"] == ["x_act_0_split_0", "x_act_0_split_1"]
    assert (net.inputs, net.outputs) == (["x"], ["a", "z"])
    x = noise(2, 3)
    net.forward(x=x)
    gradient = net.backward(a=np.ones((2, 2)), z=np.ones((2, 3)))["x"]
    assert_close(gradient, (x > 0) * (2 + net.params["a"][0].data.sum(0)))


def test_an_in_place_layer_may_follow_another_reader_of_its_blob(mode):
    net = build(
        inputs(x=(2, 3)), dense("h", "x", 4), dense("early", "h", 2), layer("act", "TanH", "h", "h"), precision="fp64"
    )
    assert caffelite.check_gradients(net, {"x": noise(2, 3)}) < 1e-6
    (w, b), (v, c) = ([blob.data for blob in net.params[name]] for name in ("h", "early"))
    h, outputs = noise(2, 3) @ w.T + b, net.forward()
    assert_close(outputs["early"], h @ v.T + c)
    assert_close(outputs["h"], np.tanh(h))


def test_shared_parameters_are_one_and_add_their_gradients(mode):
    shared = 'param { name: "w" }'
    net = build(inputs(x=(2, 3)), dense("a", "x", 3, shared), dense("b", "a", 3, shared), precision="fp64")
    assert np.shares_memory(net.params["a"][0].data, net.params["b"][0].data)
    assert caffelite.check_gradients(net, {"x": noise(2, 3)}) < 1e-6


def test_loss_weights_scale_gradients_and_survive_reshapes_and_in_place_layers(mode):
    net = build(inputs(x=(2, 3)), layer("act", "ReLU", "x", "y"), layer("twice", "Power", "y", "y", "loss_weight: 0.5"))
    assert net.blob_loss_weights["y"] == 0.5
    for rows in 2, 2, 5:
        net.blobs["x"].reshape(rows, 3)
        net.forward(x=np.ones((rows, 3)))
        assert_close(net.backward()["x"], np.full((rows, 3), 0.5))


def test_gradients_go_only_between_learning_and_a_loss(mode):
    layers = inputs(x=(2, 3), label=(2,)), dense("h", "x", 3), dense("side", "h", 2)
    for cut, moved in ("", {"h", "fc"}), ("propagate_down: false", {"fc"}):
        net = build(*layers, dense("fc", "h", 4, cut), LOSS, force_backward=False)
        net.forward(x=noise(2, 3), label=np.zeros(2))
        net.blobs["side"].diff[...] = 1
        assert not net.backward()["x"].any()
        assert {name for name, blobs in net.params.items() if blobs[0].diff.any()} == moved


@pytest.mark.parametrize(
    ("state", "present"),
    [({}, "train plain"), ({"phase": caffelite.TEST, "level": 2}, "deep plain"), ({"stages": "fancy"}, "train")],
)
def test_phase_level_and_stage_rules(state, present):
    rules = {
        "train": "include { phase: TRAIN }",
        "deep": "include { min_level: 1 }",
        "plain": 'exclude { stage: "fancy" }',
    }
    net = build(inputs(x=(1,)), *(layer(name, "ReLU", "x", "x", rule) for name, rule in rules.items()), **state)
    assert list(net.layer_dict)[1:] == present.split()


def test_views_stay_live_on_the_cpu():
    net = build(inputs(x=(2, 3)), layer("op", "Softmax", "x", "y"))
    x, y = net.blobs["x"].data, net.blobs["y"].data
    for seed in range(3):
        x[...] = noise(2, 3, seed=seed)
        net.forward_pass()
        assert_close(y, np.exp(log_softmax(x)))


def test_layers_after_end_need_not_fit(mode):
    net = build(inputs(x=(1, 2, 4, 4)), conv("c", "x", 3), layer("act", "ReLU", "c", "c"), dense("fc", "c", 2))
    net.blobs["x"].reshape(1, 2, 7, 5)
    assert net.forward(end="c")["c"].shape == (1, 3, 7, 5)
    with pytest.raises(ModelError, match=r"'fc'.*48.*105"):
        net.forward()
    with pytest.raises(ModelError, match="reshaped since its forward pass"):
        net.backward()
    net.blobs["x"].reshape(1, 2, 4, 4)
    assert net.forward()["fc"].shape == (1, 2)


def test_an_empty_batch_gives_empty_results_and_no_loss(mode):
    layers = (
        conv("c", "x", 3),
        layer("norm", "BatchNorm", "c", "c"),
        layer("p", "Softmax", "c", "c"),
        dense("fc", "c", 2),
    )
    net = build(inputs(x=(0, 2, 4, 4), label=(0,)), *layers, LOSS)
    assert net.forward()["loss"] == 0
    assert net.backward()["x"].shape == (0, 2, 4, 4)
    assert not net.params["norm"][2].data.any()


def test_bad_arguments_say_what_is_wrong():
    net = build(inputs(x=(2, 3)), dense("head", "x", 2))
    with pytest.raises(ValueError, match="did you mean 'head'"):
        net.forward(end="haed")
    with pytest.raises(ModelError, match=r"\['y'\] must be the net's inputs"):
        net.forward(y=noise(2, 3))
    with pytest.raises(ModelError, match=r"\(1, 3\) does not fit blob 'x'"):
        net.forward(x=noise(1, 3))
    with pytest.raises(ModelError, match="fp8"):
        build(inputs(x=(1,)), precision="fp8")
    net.params["head"][0].reshape(1, 1)
    with pytest.raises(ModelError, match="parameters were reshaped"):
        net.forward()


def test_an_engine_in_a_file_is_a_preference_with_one_notice(caplog):
    layers = (
        layer("a", "Softmax", "x", "a", "engine: CUDNN"),
        layer("b", "Softmax", "a", "b", "softmax_param { engine: CUDNN }"),
    )
    net = build(inputs(x=(2, 3)), *layers, layer("c", "Softmax", "b", "c", "softmax_param { engine: NUMPY }"))
    with caplog.at_level(logging.WARNING, "caffelite"):
        net.forward()
        net.forward()
    assert len(caplog.records) == 1 and "set_mode_gpu" in caplog.text
    assert net.engines == {"input": "NUMPY", "a": "NUMBA", "b": "NUMBA", "c": "NUMPY"}
    assert net.explain().count("fallback: CUDNN cannot run it") == 2


def test_set_engine_is_strict_and_a_refusal_changes_nothing():
    net = build(inputs(x=(2, 3)), dense("fc", "x", 2), layer("prob", "Softmax", "fc", "prob"))
    net.set_engine("prob", "NUMPY")
    for name, engine, reason in (
        ("prob", "CUDNN", "set_mode_gpu"),
        ("input", "NUMBA", "no kernel"),
        ("fc", "cudnn", "'CUDNN'"),
    ):
        with pytest.raises(EngineError, match=reason):
            net.set_engine(name, engine)
    assert net.engines == {"input": "NUMPY", "fc": "NUMBA", "prob": "NUMPY"}
    net.set_engine("prob", "DEFAULT")
    assert net.engines["prob"] == "NUMBA"


def test_precision_comes_from_the_argument_then_the_prototxt():
    text = "precision: FP64\n" + inputs(x=(1,))
    assert build(text).blobs["x"].data.dtype == np.float64
    assert build(text, precision="bf16").blobs["x"].data.dtype == np.float32


def test_keep_guards_the_blobs_that_it_drops():
    layers = inputs(x=(2, 3)), dense("a", "x", 3), dense("b", "a", 3), dense("c", "b", 3)
    net = build(*layers, keep=["b"])
    assert sorted(net.forward(["b", "x"])) == ["b", "c", "x"]
    assert net.forward(start="c")["c"].shape == net.blobs["a"].shape
    for action in lambda: net.blobs["a"].data, lambda: net.forward(start="b"), lambda: net.backward_pass(end="b"):
        with pytest.raises(ModelError, match=r"'a'.*`keep`"):
            action()
    with pytest.raises(ModelError, match="`keep` names 'bb'"):
        build(*layers, keep=["bb"])
