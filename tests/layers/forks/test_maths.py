import numpy as np
import pytest

from ...nets import assert_close, noise
from .running import assert_matches_pytorch, one_layer, output

X = noise(2, 6, 7, 5)


def with_noisy_parameters(net):
    for seed, blob in enumerate(net.params["op"], 3):
        blob.data[...] = noise(*blob.shape, seed=seed)
    return net


def test_relu6(mode, torch):
    assert_matches_pytorch(torch, one_layer("ReLU6", x=[[-3, 0, 0.5, 5.9, 6, 8]]), torch.nn.functional.relu6)
    assert_close(output("ReLU6", "relu6_param { negative_slope: 0.5 }", x=[-3, 2, 7]), [-1.5, 2, 6])


@pytest.mark.parametrize("x", [3 * X, [-1e4, -100, -20, 19, 21, 100, 1e4]])
def test_mish(mode, torch, x):
    assert_matches_pytorch(torch, one_layer("Mish", x=x), torch.nn.functional.mish)


@pytest.mark.parametrize("factors", [(2, 6, 1, 1), (2, 6)])
def test_axpy_scales_its_second_bottom(mode, torch, factors):
    net = one_layer("Axpy", a=noise(*factors, seed=1), x=X, z=noise(*X.shape, seed=2))
    assert_matches_pytorch(torch, net, lambda a, x, z: a.reshape(2, 6, 1, 1) * x + z)


@pytest.mark.parametrize(
    ("kind", "settings", "filters"),
    [
        ("ConvolutionDepthwise", "", 6),
        ("ConvolutionDepthwise", "num_output: 4 group: 2", 6),
        ("DepthwiseConvolution", "num_output: 6 group: 6", 6),
        ("DepthwiseConvolution", "num_output: 12 group: 6", 12),
    ],
)
def test_depthwise(mode, torch, kind, settings, filters):
    geometry = "kernel_h: 3 kernel_w: 2 stride: 2 pad: 1 dilation: 2"
    net = with_noisy_parameters(one_layer(kind, f"convolution_param {{ {settings} {geometry} }}", x=X))
    assert [blob.shape for blob in net.params["op"]] == [(filters, 1, 3, 2), (filters,)]
    assert_matches_pytorch(torch, net, lambda x, w, b: torch.nn.functional.conv2d(x, w, b, 2, 1, 2, groups=6))


@pytest.mark.parametrize("across", [False, True])
@pytest.mark.parametrize("shared", [False, True])
def test_normalize(mode, torch, across, shared):
    net = one_layer("Normalize", f"norm_param {{ across_spatial: {across} channel_shared: {shared} eps: 0.25 }}", x=X)
    assert net.params["op"][0].shape == (() if shared else (6,)) and (net.params["op"][0].data == 1).all()

    def normalize(x, scale):
        return scale.reshape(-1, 1, 1) * x / ((x * x).sum((1, 2, 3) if across else 1, keepdim=True) + 0.25).sqrt()

    assert_matches_pytorch(torch, with_noisy_parameters(net), normalize)


def test_normalize_leaves_zeros(mode):
    assert not output("Normalize", x=np.zeros((1, 3, 2, 2))).any()


@pytest.mark.parametrize("weights", [[], ["inside"], ["inside", "outside"]])
def test_smooth_l1(mode, torch, weights):
    arrays = {name: noise(5, 8, seed=seed) for seed, name in enumerate(["x", "t", *weights])}

    def loss(x, t, inside=1, outside=1):
        errors = torch.nn.functional.smooth_l1_loss(inside * x, inside * t, reduction="none", beta=1 / 4)
        return (outside * errors).sum() / 5

    net = one_layer("SmoothL1Loss", "smooth_l1_loss_param { sigma: 2 }", **arrays)
    assert_matches_pytorch(torch, net, loss, learnt=2)


def test_smooth_l1_takes_legacy_shapes_and_no_rows(mode):
    assert output("SmoothL1Loss", x=[[3, 0.5]], t=np.zeros((1, 2, 1, 1))) == 2.625
    assert output("SmoothL1Loss", x=np.zeros((0, 4)), t=np.zeros((0, 4))) == 0
