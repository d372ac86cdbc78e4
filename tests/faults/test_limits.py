"""What is too large is refused at once, under its layer's name."""

import numpy as np
import pytest

import caffelite
from caffelite import ModelError
from caffelite.proto import text

from ..layers.forks.running import output
from ..nets import assert_close, build, inputs, layer, noise

HUGE = 2**31


def system_grants_a_terabyte():
    try:
        np.empty(2**40, np.int8)
    except MemoryError:
        return False
    return True


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("Convolution", f"convolution_param {{ num_output: 1 kernel_size: {HUGE} }}", "kernel_size is 2147483648"),
        ("Convolution", f"convolution_param {{ num_output: 1 kernel_size: 1 stride: {HUGE} }}", "stride is 2147483648"),
        ("Deconvolution", "convolution_param { num_output: 1 kernel_size: 2 stride: 9000000 }", "cannot have shape"),
        ("Pooling", f"pooling_param {{ kernel_size: {HUGE} stride: {HUGE} }}", "the limit is"),
        ("Pooling", "pooling_param { kernel_size: 9000 pad: 8999 }", "exceeds the input"),
        ("LRN", f"lrn_param {{ local_size: {HUGE + 1} }}", "local_size is 2147483649"),
        ("SPP", f"spp_param {{ pyramid_height: {HUGE} }}", "the limit is 16"),
        ("Tile", f"tile_param {{ tiles: {HUGE - 1} }}", "cannot have shape"),
        ("Reshape", f"reshape_param {{ shape {{ dim: {[1] * 99 + [-1]} }} }}", "cannot have 100 axes"),
    ],
)
def test_huge_settings(kind, settings, message):
    with pytest.raises(ModelError, match=f"layer 'op' .*{message}"):
        build(inputs(x=(4, 4, 8, 8)), layer("op", kind, "x", "y", settings))


@pytest.mark.skipif(system_grants_a_terabyte(), reason="this system promises memory that it lacks")
@pytest.mark.parametrize("keep", [None, []])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Tile", f"tile_param {{ tiles: {HUGE - 1} }}"),
        ("InnerProduct", f"inner_product_param {{ num_output: {HUGE} }}"),
        ("InnerProduct", f'inner_product_param {{ num_output: {HUGE} weight_filler {{ type: "xavier" }} }}'),
    ],
)
def test_terabytes_within_the_limits_are_out_of_memory(kind, settings, keep):
    layers = layer("small", "Scale", "x", "x"), layer("op", kind, "x", "y", settings)
    with pytest.raises(ModelError, match=r"layer 'op' .*(out of memory|no room)"):
        build(inputs(x=(1, 512)), *layers, keep=keep).forward()


def test_a_window_mostly_in_the_padding_costs_only_its_overlap(mode):
    x = noise(1, 2, 3, 3)
    pooled = output("Pooling", "pooling_param { kernel_size: 255 pad: 127 }", x=x)
    assert_close(pooled, np.broadcast_to(x.max(axis=(2, 3), keepdims=True), x.shape))


def test_a_prototxts_size_is_checked_before_it_is_read(tmp_path):
    with (tmp_path / "net").open("wb") as file:
        file.truncate(text.LARGEST_PROTOTXT + 1)
    with pytest.raises(ModelError, match="net: is larger than the limit"):
        caffelite.Net(tmp_path / "net")


def test_layer_count(monkeypatch):
    monkeypatch.setattr(text, "MOST_LAYERS", 3)
    with pytest.raises(ModelError, match=":4: has more layers than the limit of 3"):
        caffelite.Net.from_string("layer { }\n" * 9)


@pytest.mark.parametrize("opening", ["layer { ", "layers { layer { ", "[", "layer: ["])
def test_nesting_ends_where_the_schema_does(opening):
    with pytest.raises(ModelError, match="<string>:1: ") as caught:
        caffelite.Net.from_string(opening * 5000)
    assert len(str(caught.value)) < 1000
