import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ...nets import noise
from .running import output

X = noise(2, 12, 4, 6)


@given(st.permutations(range(4)), st.integers(0, 4))
def test_permute_puts_the_unnamed_axes_last(mode, order, named):
    full = order[:named] + sorted(order[named:])
    y = output("Permute", f"permute_param {{ order: {order[:named]} }}", x=X)
    assert np.array_equal(y, np.einsum(X, range(4), full))


def test_transpose_reverse_and_crop(mode):
    assert np.array_equal(output("Transpose", "transpose_param { dim: [3, 2, 0, 1] }", x=X), np.einsum("nchw->whnc", X))
    assert np.array_equal(output("Reverse", x=X), X[::-1])
    assert np.array_equal(output("Reverse", "reverse_param { axis: 3 }", x=X), X[..., ::-1])
    cropped = output("CropCenter", "crop_center_param { crop_size: [0, 3, 1, 2] }", x=X)
    assert np.array_equal(cropped, X[:, 3:9, 1:3, 2:4])


def test_shuffle_takes_a_channel_from_each_group_in_turn(mode):
    y = output("ShuffleChannel", "shuffle_channel_param { group: 3 }", x=X)
    assert np.array_equal(y, X[:, [0, 4, 8, 1, 5, 9, 2, 6, 10, 3, 7, 11]])


@pytest.mark.parametrize(("stride", "shape"), [(2, (2, 12, 4, 6)), (3, (1, 18, 3, 6))])
def test_reorg_follows_darknet(mode, stride, shape):
    x, (num, channels, height, width) = noise(*shape), shape
    depth = channels // stride**2
    spread = np.zeros((num, depth, height * stride, width * stride), np.float32)
    gathered = np.zeros_like(x)
    for n, c, h, w in np.ndindex(shape):
        down, across = divmod(c // depth, stride)
        place = n, c % depth, h * stride + down, w * stride + across
        spread[place], gathered[n, c, h, w] = x[n, c, h, w], x.reshape(spread.shape)[place]
    y = output("Reorg", f"reorg_param {{ stride: {stride} }}", x=x)
    assert np.array_equal(y, gathered.reshape(num, -1, height // stride, width // stride))
    assert np.array_equal(output("Reorg", f"reorg_param {{ stride: {stride} reverse: true }}", x=x), spread)
