import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import caffelite

from ...nets import assert_close, build, inputs, layer, noise
from ..case import distinct
from .running import assert_matches_pytorch, one_layer, output

X = noise(2, 3, 7, 5)


@pytest.mark.parametrize(("settings", "scales"), [("scale: 2", 2), ("scale_h: 3 scale_w: 2", (3, 2)), ("", 1)])
def test_upsample_repeats(mode, torch, settings, scales):
    net = one_layer("Upsample", f"upsample_param {{ {settings} }}", x=X)
    assert_matches_pytorch(torch, net, lambda x: torch.nn.functional.interpolate(x, scale_factor=scales))


@pytest.mark.parametrize(
    ("size", "settings"),
    [
        ((6, 8), ""),
        ((5, 8), "scale: 2 pad_out_h: true"),
        ((6, 7), "pad_out_w: true"),
        ((5, 7), "upsample_h: 5 upsample_w: 7"),
    ],
)
def test_unpooling_puts_the_maxima_back(mode, torch, size, settings):
    net = build(
        inputs(x=(2, 3, *size)),
        layer("pool", "Pooling", "x", "maxima mask", "pooling_param { kernel_size: 2 stride: 2 }"),
        layer("op", "Upsample", "maxima mask", "y", f"upsample_param {{ {settings} }}"),
    )
    net.blobs["x"].data[...] = distinct((2, 3, *size))

    def unpool(x):
        pooled = torch.nn.functional.max_pool2d(x, 2, ceil_mode=True, return_indices=True)
        return torch.nn.functional.max_unpool2d(*pooled, 2, output_size=size)

    assert_matches_pytorch(torch, net, unpool)


def test_the_last_value_for_a_place_stays(mode):
    y = output("Upsample", x=[[[[1, 2, 3]]]], mask=[[[[7, 7, 0]]]])
    assert y.tolist() == [[[[3, 0, 0, 0, 0, 0], [0, 2, 0, 0, 0, 0]]]]


@pytest.mark.parametrize("place", [-1, 8, 0.5, np.nan, np.inf])
def test_a_mask_is_checked(mode, place):
    with pytest.raises(
        caffelite.DataError, match=f"'op'.*the mask holds {place}, which is no place in a plane of 2 x 4"
    ):
        output("Upsample", x=[[[[1, 2]]]], mask=[[[[0, place]]]])


def bilinear(torch, size, crop=np.s_[:]):
    return lambda x, *_: torch.nn.functional.interpolate(x[..., crop, crop], size, mode="bilinear", align_corners=True)


@given(st.tuples(*[st.integers(1, 12)] * 4))
def test_interp_aligns_the_corners(mode, torch, sizes):
    net = one_layer("Interp", "interp_param {{ height: {} width: {} }}".format(*sizes), x=noise(2, 3, *sizes[2:]))
    assert_matches_pytorch(torch, net, bilinear(torch, sizes[:2]))


@pytest.mark.parametrize(
    ("settings", "size", "crop"),
    [
        ("zoom_factor: 4", (25, 17), np.s_[:]),
        ("shrink_factor: 3", (3, 2), np.s_[:]),
        ("shrink_factor: 2 zoom_factor: 3", (10, 7), np.s_[:]),
        ("zoom_factor: 2 pad_beg: -1 pad_end: -2", (7, 3), np.s_[1:-2]),
        ("", (4, 9), np.s_[:]),
    ],
)
def test_interp_sizes(mode, torch, settings, size, crop):
    net = one_layer("Interp", f"interp_param {{ {settings} }}", x=X, like=np.zeros((1, 1, 4, 9)))
    assert_matches_pytorch(torch, net, bilinear(torch, size, crop))


def test_interp_keeps_a_nan_to_its_neighbours(mode):
    y = output("Interp", "interp_param { zoom_factor: 2 }", x=[[[[np.nan, 1, 2]]]])
    assert_close(y, [[[[np.nan, np.nan, 1, 1.5, 2]]]])
