"""Layers that no recording of Caffe covers: the random ones, the later ones, and those without a top or a bottom."""

import numpy as np
import pytest

import caffelite

from ..nets import assert_close, build, conv, dense, inputs, layer, log_softmax, noise
from .case import distinct
from .forks.running import assert_matches_pytorch, one_layer


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_parameter_is_learnt_and_adds_to_its_gradient(mode):
    own = layer("p", "Parameter", "", "p", "parameter_param { shape { dim: 2 dim: 3 } }")
    net, x = build(inputs(x=(2, 3)), own, layer("loss", "EuclideanLoss", "p x", "loss")), noise(2, 3)
    net.forward(x=x)
    net.backward()
    net.backward()
    assert_close(net.params["p"][0].diff, -x)
    caffelite.SGD(net, learning_rate=2).step()
    assert_close(net.forward(blobs=["p"])["p"], x)


@pytest.mark.parametrize("in_place", [False, True])
def test_silence_hides_an_output_and_gives_it_no_gradient(mode, in_place):
    quiet = layer("act", "TanH", "a", "a") * in_place + layer("quiet", "Silence", "a")
    net = build(inputs(x=(2, 4)), layer("cut", "Slice", "x", "a b"), quiet)
    assert list(net.forward(x=noise(2, 4))) == ["b"]
    net.blobs["a"].diff[...] = 7
    assert net.backward(b=np.ones((2, 2)))["x"].tolist() == [[0, 0, 1, 1]] * 2


def test_a_filter_that_selects_nothing_empties_the_layers_above_it(mode):
    def above(x, label):
        return (
            conv("c", x, 4),
            layer("n", "BatchNorm", "c", "c"),
            layer("p", "Pooling", "c", "p", "pooling_param { kernel_size: 2 }"),
            layer("flat", "Reshape", "p", "flat", "reshape_param { shape { dim: [0, -1] } }"),
            dense("fc", "flat", 3),
            layer("hits", "Accuracy", f"fc {label}", "hits"),
            layer("loss", "SoftmaxWithLoss", f"fc {label}", "loss"),
        )

    chooser = layer("choose", "Filter", "x label keep", "xs labels")
    net = build(inputs(x=(4, 2, 3, 3), label=(4,), keep=(4,)), chooser, *above("xs", "labels"))
    x, label = noise(4, 2, 3, 3), np.float32([0, 2, 1, 2])
    losses = []
    for keep in [0, 1, 1, 0], [0, 0, 0, 0], [0, 1, 1, 0]:
        net.clear_param_diffs()
        losses.append(float(net.forward(x=x, label=label, keep=np.float32(keep))["loss"]))
        assert net.backward()["x"].any(axis=(1, 2, 3)).tolist() == keep
        assert net.blobs["fc"].shape == (sum(keep), 3) and net.params["c"][0].diff.any() == any(keep)
        assert all(np.isfinite(blob.data).all() for blob in [*net.params["n"], net.blobs["hits"]])
    assert losses[0] == pytest.approx(losses[2]) and losses[0] > 0 == losses[1]


STOCHASTIC = "pooling_param { pool: STOCHASTIC kernel_size: 2 stride: 2 }"


def test_stochastic_pooling_draws_in_proportion_and_the_gradient_follows(mode):
    x = np.tile(np.float32([[1, 0], [3, 4]]), (1, 2, 100, 100))
    net = one_layer("Pooling", STOCHASTIC, x=x)
    y = net.forward()["y"].copy()
    shares = [(y == value).mean() for value in (0, 1, 3, 4)]
    assert shares == pytest.approx([0, 1 / 8, 3 / 8, 4 / 8], abs=0.015) and not shares[0]
    assert_close(net.backward(y=np.ones_like(y))["x"], x == y.repeat(2, axis=2).repeat(2, axis=3))
    assert (net.forward()["y"] != y).any()


def test_stochastic_pooling_gives_the_draws_mean_in_testing(mode):
    net = one_layer("Pooling", STOCHASTIC, phase=caffelite.TEST, x=np.float32([[[[1, 0, 0, 0], [3, 4, 0, 0]]]]))
    assert_close(net.forward()["y"], [[[[26 / 8, 0]]]])


@pytest.mark.parametrize(
    ("phase", "settings", "dropped", "factor"),
    [
        (caffelite.TRAIN, "", 0.2, 1.25),
        (caffelite.TEST, "", 0, 1),
        (caffelite.TRAIN, "scale_train: false", 0.2, 1),
        (caffelite.TEST, "scale_train: false", 0, 0.8),
        (caffelite.TEST, "sample_weights_test: true", 0.2, 1.25),
    ],
)
def test_dropout_statistics(mode, phase, settings, dropped, factor):
    net = one_layer("Dropout", f"dropout_param {{ dropout_ratio: 0.2 {settings} }}", phase=phase, x=np.ones((200, 200)))
    first, second = (net.forward()["y"].copy() for _ in range(2))
    assert_close(first, (first != 0) * factor)
    assert (first == 0).mean() == pytest.approx(dropped, abs=0.01)
    for a, b in (first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1]):  # independent of each other
        assert ((a == 0) & (b == 0)).mean() == pytest.approx(dropped**2, abs=0.005)


def test_swish(mode, torch):
    net = one_layer("Swish", "swish_param { beta: 1.5 }", x=noise(3, 40) * np.float32([[1], [5], [50]]))
    assert_matches_pytorch(torch, net, lambda x: x * torch.sigmoid(1.5 * x))


def test_clip(mode, torch):
    net = one_layer("Clip", "clip_param { min: -0.5 max: 1 }", x=np.append(distinct((40,)), [-0.5, 1]))
    assert_matches_pytorch(torch, net, lambda x: x.clamp(-0.5, 1))


@pytest.mark.parametrize("legacy", [False, True])
def test_contrastive_loss(mode, legacy):
    a, b, same = noise(12, 3).astype(float), noise(12, 3, seed=1), np.arange(12) % 3 == 0
    own = f"contrastive_loss_param {{ margin: 2.5 legacy_version: {legacy} }}"
    net, distance = one_layer("ContrastiveLoss", own, a=a, b=b, same=same), np.linalg.norm(a - b, axis=1)
    shortfall = np.maximum(2.5 - distance ** (2 if legacy else 1), 0)
    assert 0 < (shortfall[~same] > 0).mean() < 1
    assert_close(net.forward()["y"], np.where(same, distance**2, shortfall ** (1 if legacy else 2)).sum() / 24)
    slope = np.where(same, 1, -np.sign(shortfall) if legacy else -shortfall / (distance + 1e-4))
    gradients = net.backward()
    assert_close(gradients["a"], slope[:, None] * (a - b) / 12)
    assert_close(gradients["b"], -gradients["a"])


def test_lstm(mode, torch):
    own = 'recurrent_param { num_output: 3 weight_filler { type: "gaussian" } bias_filler { type: "gaussian" } }'
    net = one_layer("LSTM", own, x=noise(5, 2, 4), marks=np.float32([[0, 0]] + [[1, 1]] * 4))
    peer, order = (
        torch.nn.LSTM(4, 3).double(),
        np.r_[0:6, 9:12, 6:9],
    )  # PyTorch has the candidate before the output gate

    def lstm(x, _, weights, bias, recurrent):
        given = {"weight_ih_l0": weights, "bias_ih_l0": bias, "weight_hh_l0": recurrent, "bias_hh_l0": 0 * bias}
        return torch.func.functional_call(peer, {name: values[order] for name, values in given.items()}, (x,))[0]

    assert_matches_pytorch(torch, net, lstm)


@pytest.mark.parametrize(("settings", "divisor"), [("", 2), ("loss_param { loss_scale: 1 }", 6)])
def test_mycaffes_second_cross_entropy(mode, settings, divisor):
    x, label = noise(2, 5, 3), np.array([[0, 4, 1], [2, 2, 3]])
    net = one_layer("softmaxcrossentropy2_loss", settings, x=x, label=label)
    assert_close(net.forward()["y"], -np.take_along_axis(log_softmax(x), label[:, None], 1).sum() / divisor)


@pytest.mark.parametrize(("shape", "axes"), [((5,), (0,)), ((3, 5), (1,)), ((2, 3, 5), (2,)), ((2, 3, 4, 5), (2, 3))])
def test_layer_norm_takes_mycaffes_axes_and_keeps_small_differences(mode, shape, axes):
    x = (noise(*shape) + 1000).astype(float)
    net = build(inputs(x=shape), layer("op", "LAYERNORM", "x", "x"))
    assert_close(net.forward(x=x)["x"], (x - x.mean(axes, keepdims=True)) / x.std(axes, keepdims=True), 1e-4)
