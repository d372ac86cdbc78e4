import copy
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format
from hypothesis import given
from hypothesis import strategies as st

import caffelite
from caffelite import ModelError, NetSpec, coord_map, to_proto
from caffelite import layers as L
from caffelite import params as P
from caffelite.proto import caffe_pb2

from ..nets import layer


def parsed(*layers):
    return text_format.Parse("".join(layers), caffe_pb2.NetParameter())


def image(size=16):
    return L.Input(shape={"dim": [1, 1, size, size]})


def test_names_and_order():
    n = NetSpec()
    n.data, n.label = L.Data(ntop=2)
    left, n["right/half"] = L.Slice(L.ReLU(n.data, in_place=True), ntop=2)
    n.total = L.Eltwise(L.TanH(left), L.TanH(n["right/half"]), name="sum")
    n.quiet = L.Silence(n.label, ntop=0)
    assert n.to_proto() == parsed(
        layer("data", "Data", "", "data label"),
        layer("ReLU1", "ReLU", "data", "data"),
        layer("Slice1", "Slice", "data", "Slice1 right/half"),
        layer("TanH1", "TanH", "Slice1", "TanH1"),
        layer("TanH2", "TanH", "right/half", "TanH2"),
        layer("sum", "Eltwise", "TanH1 TanH2", "total"),
        layer("quiet", "Silence", "label"),
    )
    assert n.label.to_proto() == parsed(layer("Data1", "Data", "", "Data1 Data2"))
    assert copy.deepcopy(n).to_proto() == n.to_proto() and not hasattr(n, "absent")


@pytest.mark.parametrize(
    "kind, settings, text",
    [
        ("Pooling", {"pool": P.Pooling.AVE, "loss_weight": 2}, "pooling_param { pool: AVE } loss_weight: 2"),
        ("Convolution", {"kernel_size": (3, np.int64(5))}, "convolution_param { kernel_size: [3, 5] }"),
        ("Convolution", {"pad": (3 - 1) / 2, "bias_term": 0}, "convolution_param { pad: 1 bias_term: false }"),
        ("Convolution", {"param": [{}, {"lr_mult": np.float32(2)}], "pad": []}, "param {} param { lr_mult: 2 }"),
        ("Deconvolution", {"stride": 2}, "convolution_param { stride: 2 }"),
        ("Deconvolution", {"convolution_param": {"stride": 2}}, "convolution_param { stride: 2 }"),
        ("Softmax", {"algorithm": P.Softmax.LOG}, "softmax_param { algorithm: LOG }"),
        ("Softmax", {"engine": P.Softmax.DEFAULT}, "softmax_param { engine: DEFAULT }"),
        ("InnerProduct", {"engine": "NUMPY"}, "engine: NUMPY"),
        (
            "Data",
            {"source": Path("db"), "include": {"phase": 1}},
            'data_param { source: "db" } include { phase: TEST }',
        ),
        ("Input", {"shape": caffe_pb2.BlobShape(dim=[2])}, "input_param { shape { dim: 2 } }"),
        ("Permute", {"order": np.array([0, 2, 1])}, "permute_param { order: [0, 2, 1] }"),
        ("Normalize", {"across_spatial": False}, "norm_param { across_spatial: false }"),
        ("ConvolutionDepthwise", {"kernel_size": 3}, "convolution_param { kernel_size: 3 }"),
    ],
)
def test_where_settings_go(kind, settings, text):
    assert getattr(L, kind)(**settings).to_proto() == parsed(layer(f"{kind}1", kind, "", f"{kind}1", text))


def test_a_long_unnamed_chain_needs_no_recursion():
    top = image()
    for _ in range(3000):
        top = L.TanH(top)
    assert to_proto(top).layer[-1].name == "TanH3000"


def test_the_ssd_forks_methods_yield_to_tops():
    n = NetSpec()
    n.update(a=image(), b=image())
    del n["a"]
    assert n.keys() == list(n) == ["b"] and n.vals() == [n.b]
    n.update = gate = L.Sigmoid(n.b)
    assert n.update is gate


def test_the_ssd_forks_update_changes_a_layers_settings():
    n = NetSpec()
    n.x = image()
    n.conv = L.Convolution(n.x, num_output=2, kernel_size=3)
    n.update("conv", {"dilation": 2, "num_output": 5})
    settings = n.to_proto().layer[1].convolution_param
    assert (settings.num_output, settings.dilation, settings.kernel_size) == (5, [2], [3])


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda: L.Pooling(kernal_size=2).to_proto(), "'Pooling1'.*'kernal_size'; did you mean 'kernel_size'"),
        (lambda: L.Convolution(pad=1.5).to_proto(), "'Convolution1'.*pad cannot be 1.5"),
        (lambda: L.Convolution(num_output=-1).to_proto(), "num_output cannot be -1"),
        (lambda: L.Convolution(weight_filler="xavier").to_proto(), "written as a dict"),
        (lambda: L.Convolution(weight_filler={"typ": "x"}).to_proto(), "did you mean 'type'"),
        (lambda: L.ReLU(in_place=True).to_proto(), "in place on 0 bottoms"),
        (lambda: to_proto(L.Data(ntop=2)), "is a tuple"),
        (lambda: P.Pooling.AVG, "did you mean 'AVE'"),
        (lambda: P.Poolin, "did you mean 'Pooling'"),
        (lambda: NetSpec().conv, "no top 'conv'"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(ModelError, match=message):
        mistake()


def test_a_bottom_must_be_a_top():
    with pytest.raises(TypeError, match="Silence input 0 is not a Top"):
        L.Silence([image()])


@given(st.integers(0, 3), st.integers(0, 3), st.integers(2, 4), st.integers(1, 2), st.sampled_from([1, 3]))
def test_a_crop_puts_a_spot_back_where_it_was(extra_pad, radius, half_stride, dilation, width):
    """Symmetric filters keep a spot's centre of mass, if the last one undoes the stride exactly."""
    stride, ones = 2 * half_stride - 1, {"num_output": 1, "bias_term": False, "weight_filler": {"value": 1}}
    n = NetSpec()
    n.data = image(64)
    kernel, pad = (2 * radius + 1, width), 8 + extra_pad
    wide = L.ReLU(L.Convolution(n.data, kernel_size=kernel, pad=pad, dilation=dilation, **ones))
    small = L.Pooling(wide, pooling_param={"pool": P.Pooling.AVE, "kernel_size": stride, "stride": stride})
    big = L.Deconvolution(small, kernel_h=stride, kernel_w=stride, stride=stride, **ones)
    n.out = coord_map.crop(big, n.data)
    net = caffelite.Net.from_string(str(n.to_proto()))
    net.blobs["data"].data[0, 0, 20 : 20 + stride, 30 : 30 + stride] = 1
    out = net.forward()["out"][0, 0]
    centre = (np.indices(out.shape) * out).sum((1, 2)) / out.sum()
    np.testing.assert_allclose(centre, np.array([20, 30]) + stride // 2, atol=1e-3)


def test_a_map_through_many_branches():
    data = top = image()
    for _ in range(200):
        top = L.Eltwise(L.ReLU(top), L.TanH(top))
    pooled = L.Pooling(top, kernel_size=4, stride=2)
    assert np.hstack(coord_map.coord_map_from_to(pooled, data)).tolist() == [1, 2, 1.5]
    assert np.hstack(coord_map.coord_map_from_to(data, pooled)).tolist() == [1, 0.5, -0.75]
    assert list(coord_map.crop(top, data).to_proto().layer[-1].crop_param.offset) == [0]


@pytest.mark.parametrize(
    "kind, settings, error, message",
    [
        ("InnerProduct", {}, RuntimeError, "no chain of spatial layers"),
        ("Pooling", {"global_pooling": True}, RuntimeError, "no chain of spatial layers"),
        ("Pooling", {"kernel_size": 2, "stride": 2}, AssertionError, "different scales"),
        ("Convolution", {"kernel_size": 3}, AssertionError, r"at \[-1"),
        ("Convolution", {"kernel_size": 2, "pad": 2}, AssertionError, r"at \[1.5"),
    ],
)
def test_impossible_crops(kind, settings, error, message):
    data = image()
    with pytest.raises(error, match=message):
        coord_map.crop(getattr(L, kind)(data, **settings), data)
