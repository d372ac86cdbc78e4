"""Layers that users add, and the gradient checker that they check them with."""

import numpy as np
import pytest

import caffelite

from .nets import assert_close, build, dense, inputs, layer, noise


@caffelite.register_layer("Gain")
class Gain(caffelite.Layer):
    """y = gain * x**2. With param_str "wrong", its backward pass forgets the factor 2."""

    def setup(self, bottom, top):
        self.blobs.add_blob(1)
        self.blobs[0].data[...] = 1.5
        self.kept_view = self.blobs[0].data

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = self.blobs[0].data * bottom[0].data ** 2

    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[...] += (top[0].diff * bottom[0].data ** 2).sum()
        if propagate_down[0]:
            bottom[0].diff[...] = (
                (1 if self.param_str == "wrong" else 2) * self.blobs[0].data * bottom[0].data * top[0].diff
            )


@caffelite.register_layer("PositiveRows")
class PositiveRows(caffelite.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(1, bottom[0].shape[1])

    def forward(self, bottom, top):
        rows = bottom[0].data[bottom[0].data[:, 0] > 0]
        if not len(rows):
            raise KeyError("no row")
        top[0].reshape(*rows.shape)
        top[0].data[...] = rows


def with_gain(settings="", **options):
    return build(
        inputs(x=(2, 3)), dense("h", "x", 4), layer("gain", "Gain", "h", "h", settings), dense("fc", "h", 2), **options
    )


def test_a_users_layer_learns_in_place_between_built_in_ones(mode):
    net = with_gain(precision="fp64")
    before = net.params["gain"][0].data.copy()
    assert caffelite.check_gradients(net, {"x": noise(2, 3)}) < 1e-6
    assert net.params["gain"][0].data == before
    net.params["gain"][0].data[...] = 4
    assert net.layer_dict["gain"].kept_view == 4
    assert net.engines["gain"] == "NUMPY" and "Gain" in caffelite.layer_type_list()


def test_the_checker_names_a_wrong_gradient():
    with pytest.raises(caffelite.GradientError, match=r"input 'x' at \[\d, \d\]: backward gives"):
        caffelite.check_gradients(
            with_gain('python_param { param_str: "wrong" }', precision="fp64"), {"x": noise(2, 3)}
        )


def test_the_checker_refuses_a_check_that_could_not_fail():
    with pytest.raises(caffelite.ModelError, match="fp64"):
        caffelite.check_gradients(with_gain())
    with pytest.raises(caffelite.ModelError, match="force_backward"):
        caffelite.check_gradients(with_gain(precision="fp64", force_backward=False))


def test_shapes_may_depend_on_the_data_and_exceptions_keep_their_type(mode):
    net = build(inputs(x=(4, 2)), layer("pick", "PositiveRows", "x", "rows"), layer("act", "TanH", "rows", "y"))
    for signs in [1, -1, 1, 1], [1, -1, -1, -1], [1, 1, 1, 1], [1, -1, 1, 1]:
        x = np.outer(signs, [0.5, 2])
        assert_close(net.forward(x=x)["y"], np.tanh(x[x[:, 0] > 0]))
    with pytest.raises(KeyError) as caught:
        net.forward(x=-np.ones((4, 2)))
    assert "layer 'pick'" in caught.value.__notes__[0]


def test_only_layers_can_be_registered():
    with pytest.raises(TypeError, match="subclass"):
        caffelite.register_layer("Dictionary")(dict)
