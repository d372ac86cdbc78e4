"""The warning for a Crop that counts on its fork to find the offsets."""

import logging
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from caffelite.net.subnet import Subnet

from ...nets import build, inputs, layer

IMAGE = inputs(x=(1, 1, 64, 64))


@pytest.fixture
def advice(caplog):
    caplog.set_level(logging.WARNING, "caffelite")

    def of(*layers):
        caplog.clear()
        build(IMAGE, *layers)
        return re.findall(r"layer '(\w+)' \(Crop\).*?add crop_param \{ offset: (.*?) \}", caplog.text)

    return of


def sliding(kind, bottom, top, settings):
    block = f"num_output: 1 weight_filler {{ value: 1 }} {settings}"
    return layer(top, kind, bottom, top, f"convolution_param {{ {block} }}")


def halved(bottom, top):
    return layer(top, "Pooling", bottom, top, "pooling_param { pool: AVE kernel_size: 2 stride: 2 }")


@given(st.integers(2, 20), st.integers(1, 3), st.integers(1, 2))
def test_the_offset_given_centres_the_picture(advice, pad, halvings, dilation):
    path = [sliding("Convolution", "x", "p0", f"kernel_size: 3 pad: {pad} dilation: {dilation}")]
    path += [layer("relu", "ReLU", "p0", "p0"), *(halved(f"p{at}", f"p{at + 1}") for at in range(halvings))]
    path += [sliding("Deconvolution", f"p{halvings}", "up", f"kernel_size: {2 << halvings} stride: {1 << halvings}")]
    [(name, offset)] = advice(*path, layer("crop", "Crop", "up x", "y"))
    assert name == "crop"
    # A ramp passes through symmetric windows unchanged, but for a factor and the steps that pooling leaves.
    net = build(IMAGE, *path, layer("crop", "Crop", "up x", "y", f"crop_param {{ offset: {offset} }}"))
    ramp, flat = (net.forward(x=np.broadcast_to(x, (1, 1, 64, 64)))["y"][0, 0, 32].copy() for x in (np.arange(64), 1))
    window = slice(32 - (1 << halvings) // 2, 32 + (1 << halvings) // 2)
    assert (ramp / flat)[window].mean() == pytest.approx(31.5, abs=1e-3)


def test_each_axis_and_each_crop_gets_its_own(advice):
    assert advice(
        sliding("Convolution", "x", "wide", "kernel_size: 1 pad_h: 5 pad_w: 7"),
        layer("given", "Crop", "wide x", "cut", "crop_param { offset: [5, 7] }"),
        layer("first", "Crop", "wide cut", "a"),
        sliding("Convolution", "a", "again", "kernel_size: 1 pad: 2"),
        layer("second", "Crop", "again x", "b"),
    ) == [("first", "[5, 7]"), ("second", "2")]


@pytest.mark.parametrize(
    ("before", "settings"),
    [
        (sliding("Convolution", "x", "a", "kernel_size: 3 pad: 1"), ""),
        (sliding("Convolution", "x", "a", "kernel_size: 3 pad: 9"), "crop_param { offset: 0 }"),
        (sliding("Deconvolution", "x", "a", "kernel_size: 4 stride: 2"), ""),
        (layer("other", "Input", "", "a", "input_param { shape { dim: [1, 1, 70, 70] } }"), ""),
    ],
    ids=["aligned", "explicit", "another-scale", "unrelated"],
)
def test_no_warning(advice, before, settings):
    assert not advice(before, layer("crop", "Crop", "a x", "y", settings))


def test_a_copy_does_not_warn_again(caplog):
    caplog.set_level(logging.WARNING, "caffelite")
    net = build(IMAGE, sliding("Convolution", "x", "a", "kernel_size: 1 pad: 2"), layer("crop", "Crop", "a x", "y"))
    graph = net.graph
    Subnet(net, graph.written_nodes()[1:], [graph.named["y"]])
    assert caplog.text.count("has no crop_param") == 1
