"""Whatever a user does between passes, a net gives what the plain maths gives without in-place layers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import caffelite
from caffelite.engines import ENGINES

from ..nets import TOLERANCE, assert_close, build, conv, copy_params, dense, inputs, layer, noise, on_numpy

UNARY = {
    "TanH": "",
    "Sigmoid": "",
    "ReLU": "relu_param { negative_slope: 0.25 }",
    "PReLU": "",
    "BatchNorm": "",
    "Scale": 'scale_param { bias_term: true filler { type: "gaussian" } }',
    "Softmax": "",
    "Convolution": 'convolution_param { num_output: 3 kernel_size: 1 weight_filler { type: "xavier" } }',
}


@given(st.lists(st.tuples(st.sampled_from(sorted(UNARY)), st.booleans()), min_size=1, max_size=5), st.data())
def test_in_place_layers_change_nothing(mode, chain, data):
    def chained(allow_in_place):
        layers, name = [inputs(x=(2, 3, 4))], "x"
        for number, (kind, in_place) in enumerate(chain):
            top = name if in_place and allow_in_place else f"v{number}"
            layers.append(layer(f"l{number}", kind, name, top, UNARY[kind]))
            name = top
        return build(*layers, precision="fp64"), name

    (net, output), (twin, twin_output) = chained(True), chained(False)
    copy_params(net, on_numpy(twin))
    x, dy, cut = noise(2, 3, 4) + 0.001, noise(2, 3, 4, seed=1), data.draw(st.integers(0, len(chain)))
    names = list(net.layer_dict)
    assert_close(
        net.forward(x=x, end=names[cut])[net.top_names[names[cut]][0]],
        twin.forward(x=x, blobs=twin.blobs)[twin.top_names[names[cut]][0]],
        1e-10,
    )
    if cut < len(chain):
        net.forward(start=names[cut + 1])
    assert_close(net.blobs[output].data, twin.blobs[twin_output].data, 1e-10)
    net.blobs[output].diff[...] = dy
    if cut < len(chain):
        net.backward(end=names[cut + 1])
    assert_close(net.backward(start=names[cut])["x"], twin.backward(**{twin_output: dy})["x"], 1e-9, scale=1)
    for name, blobs in twin.params.items():
        for ours, expected in zip(net.params[name], blobs):
            assert_close(ours.diff, expected.diff, 1e-9, name, scale=1)


def block(**options):
    return build(
        inputs(x=(2, 8, 6, 6), label=(2,)),
        conv("c1", "x", 8),
        layer("norm", "BatchNorm", "c1", "c1"),
        layer("scale", "Scale", "c1", "c1", "scale_param { bias_term: true }"),
        layer("squash", "TanH", "c1", "c1"),
        conv("c2", "c1", 8),
        layer("sum", "Eltwise", "c2 x", "sum"),
        layer("prob", "Softmax", "sum", "sum", "softmax_param { algorithm: LOG }"),
        layer("pool", "Pooling", "sum", "pool", "pooling_param { pool: AVE global_pooling: true }"),
        dense("fc", "pool", 5),
        layer("loss", "SoftmaxWithLoss", "fc label", "loss"),
        **options,
    )


def assert_same_state(net, twin, tolerance):
    for name, blob in twin.blobs.items():
        assert_close(net.blobs[name].data, blob.data, tolerance, f"{name} data")
        assert_close(net.blobs[name].diff, blob.diff, tolerance, f"{name} diff", scale=1e-2)
    for name, blobs in twin.params.items():
        for ours, expected in zip(net.params[name], blobs):
            assert_close(ours.diff, expected.diff, tolerance, f"{name} gradient", scale=1e-1)


LAYERS = ["c1", "norm", "scale", "squash", "c2", "sum", "prob", "pool", "fc", "loss"]
ACTIONS = st.one_of(
    st.tuples(st.just("passes"), st.integers(1, 3)),
    st.tuples(st.just("reshape"), st.sampled_from([(2, 8, 6, 6), (3, 8, 5, 7), (1, 8, 4, 4)])),
    st.tuples(st.just("engine"), st.tuples(st.sampled_from(LAYERS), st.sampled_from(["DEFAULT", *ENGINES]))),
    st.tuples(st.just("edit"), st.sampled_from(["c1", "scale", "c2", "fc"])),
    st.tuples(st.just("halves"), st.sampled_from(range(len(LAYERS) - 1))),
)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@given(actions=st.lists(ACTIONS, min_size=3, max_size=10))
def test_any_sequence_of_actions_matches_numpy(mode, precision, actions):
    net, twin, shape = block(precision=precision), on_numpy(block(precision="fp64")), (2, 8, 6, 6)
    copy_params(net, twin)
    is_wide = mode == "cpu" and "bfloat16" not in str(net.explain())
    for seed, (action, detail) in enumerate(actions):
        if action == "reshape":
            shape = detail
        elif action == "engine":
            try:
                net.set_engine(*detail)
            except caffelite.EngineError:
                continue
        for each in net, twin:
            if action == "edit":
                each.params[detail][0].data[...] *= -1
            for name, values in ("x", noise(*shape, seed=seed)), ("label", np.arange(shape[0])):
                each.blobs[name].reshape(values.shape)
                each.blobs[name].data[...] = values
            for _ in range(detail if action == "passes" else 1):
                each.clear_param_diffs()
                each.forward_pass(end=LAYERS[detail] if action == "halves" else None)
                if action == "halves":
                    each.forward_pass(start=LAYERS[detail + 1])
                each.backward_pass()
        assert_same_state(net, twin, 10 * TOLERANCE["fp32"] if precision == "fp32" or is_wide else 0.15)


def test_a_net_that_mixes_numpy_caffe_and_cudnn_has_the_right_gradients(gpu):
    net = block(precision="fp64")
    chosen = {"c1": "CUDNN", "norm": "NUMPY", "scale": "CAFFE", "c2": "CAFFE", "prob": "CUDNN", "fc": "NUMPY"}
    for name, engine in chosen.items():
        net.set_engine(name, engine)
    assert chosen.items() <= net.engines.items()
    assert caffelite.check_gradients(net, {"x": noise(2, 8, 6, 6), "label": np.arange(2)}, samples=8) < 1e-6


def test_switching_engine_or_mode_keeps_weights_and_results(gpu):
    net, given = block(), {"x": noise(2, 8, 6, 6), "label": np.arange(2)}
    weights, expected = net.params["c2"][0].data.copy(), net.forward(["fc"], **given)["fc"].copy()
    for engine in "NUMPY", "CAFFE", "CUDNN", "DEFAULT":
        net.set_engine("c2", engine)
        assert_close(net.forward(["fc"], **given)["fc"], expected, 2e-5)
    caffelite.set_mode_cpu()
    assert_close(net.forward(["fc"], **given)["fc"], expected, 2e-5)
    assert np.array_equal(net.params["c2"][0].data, weights)
