import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import caffelite
from caffelite.cli import main

from ..layers.case import distinct
from ..layers.cases import CASES
from ..nets import build, conv, dense, inputs, layer, noise
from .running import assert_agree, dims, exported, onnx
from .test_layers import RANDOM, trains_only

ON_IMAGES = [
    case
    for case in CASES
    if len(next(iter(case.shapes.values()), ())) == 4 and not trains_only(case.kind) and str(case) not in RANDOM
]
ALWAYS_DYNAMIC = {
    "Crop",
    "Flatten",
    "Interp",
    "LRN",
    "MVN",
    "Normalize",
    "Permute",
    "PReLU",
    "ShuffleChannel",
    "Softmax",
}


def pool(bottom, top, settings):
    return layer(top.split()[0], "Pooling", bottom, top, f"pooling_param {{ {settings} }}")


@pytest.mark.parametrize("case", ON_IMAGES, ids=str)
def test_a_layer_passes_the_check_at_another_size_or_is_named(case, tmp_path, caplog):
    net = case.net("fp32")
    try:
        model, run = exported(net, tmp_path, dynamic_size=True)
    except caffelite.CaffeliteError as error:
        assert f"layer 'op' ({case.kind})" in str(error) and case.kind not in ALWAYS_DYNAMIC
        assert not list(tmp_path.iterdir())
        return
    assert "differs" not in caplog.text and any(dims(each)[2:] == ["height", "width"] for each in model.graph.input)
    assert_agree(net, run, **case.inputs())


sizes = st.integers(1, 4)


@given(st.sampled_from(["MAX", "AVE", "STOCHASTIC"]), st.sampled_from(["CEIL", "FLOOR"]), st.tuples(*[sizes] * 6))
def test_pooling_keeps_caffes_rounding_and_divisor_at_every_size(tmp_path_factory, method, rounding, window):
    kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w = window
    settings = (
        f"pool: {method} round_mode: {rounding} kernel_h: {kernel_h} kernel_w: {kernel_w} stride_h: {stride_h} "
        f"stride_w: {stride_w} pad_h: {pad_h % kernel_h} pad_w: {pad_w % kernel_w}"
    )
    net = build(inputs(x=(1, 2, kernel_h, kernel_w)), pool("x", "y", settings), phase=caffelite.TEST)
    _, run = exported(net, tmp_path_factory.mktemp("pool"), check=False, dynamic_size=True)
    for more in range(5):
        x = distinct((2, 2, kernel_h + more, kernel_w + 4 - more))
        net.blobs["x"].reshape(x.shape)
        x = np.abs(x) if method == "STOCHASTIC" else x
        np.testing.assert_allclose(run(x=x)["y"], net.forward(x=x)["y"], rtol=1e-5, atol=1e-6)


HALVE = "pool: MAX kernel_size: 2 stride: 2"
UP = 'convolution_param { num_output: 4 kernel_size: 4 stride: 2 weight_filler { type: "xavier" } }'
NETS = {
    "fcn": [
        pool("c", "p", HALVE),
        layer("up", "Deconvolution", "p", "up", UP),
        layer("crop", "Crop", "up x", "y", "crop_param { offset: 1 }"),
    ],
    "unpooling": [pool("c", "p mask", HALVE), layer("up", "Upsample", "p mask", "y")],
    "region proposals": [layer("pairs", "Reshape", "c", "y", "reshape_param { shape { dim: [0, 2, -1, 0] } }")],
    "inner axes": [
        layer("turn", "Permute", "c", "t", "permute_param { order: [0, 2, 1, 3] }"),
        layer("flat", "Flatten", "t", "y", "flatten_param { axis: 1 end_axis: 2 }"),
    ],
    "sub-pixel": [layer("shuffle", "Reshape", "c", "y", "reshape_param { pixelshuffler: 2 }")],
    "global pooling": [pool("c", "p", "pool: AVE global_pooling: true"), dense("y", "p", 3)],
    "pyramid": [
        pool("c", "p", HALVE),
        layer("up", "Upsample", "p", "up", "upsample_param { scale: 2 }"),
        layer("sum", "Eltwise", "up c", "y"),
    ],
}


@pytest.mark.parametrize("name", NETS)
def test_a_net_runs_at_sizes_that_its_export_never_saw(name, tmp_path):
    net = build(inputs(x=(1, 3, 8, 8)), conv("c", "x", 4), *NETS[name])
    model, run = exported(net, tmp_path, dynamic_size=True, check=name != "unpooling")
    assert dims(model.graph.input[0]) == ["batch", 3, "height", "width"]
    for shape in [(3, 3, 6, 14), (1, 3, 2, 4)] + [(2, 3, 11, 7)] * (name not in ("pyramid", "unpooling")):
        want = assert_agree(net, run, x=noise(*shape))["y"]
        assert all(size in (None, "batch", real) for size, real in zip(dims(model.graph.output[0]), want.shape))


@pytest.mark.parametrize(
    "last",
    [
        dense("fixed", "c", 3),
        layer("fixed", "SPP", "c", "y", "spp_param { pyramid_height: 2 }"),
        layer("fixed", "PriorBox", "c x", "y", "prior_box_param { min_size: 2 }"),
        layer("fixed", "Reshape", "c", "y", "reshape_param { shape { dim: 0 dim: 256 } }"),
    ],
)
def test_a_layer_that_needs_one_size_is_named(last, tmp_path):
    net = build(inputs(x=(1, 3, 8, 8)), conv("c", "x", 4), last)
    with pytest.raises(caffelite.ModelError, match=r"layer 'fixed'.*(cannot be dynamic|needs fixed sizes)"):
        exported(net, tmp_path, dynamic_size=True)
    exported(net, tmp_path, dynamic_size=True, outputs=["c"])


def test_a_net_without_images_is_refused(tmp_path):
    with pytest.raises(caffelite.ModelError, match="no input has the axes"):
        exported(build(inputs(x=(2, 3)), dense("y", "x", 2)), tmp_path, dynamic_size=True)


@caffelite.register_layer("DivideByWidth")
class DivideByWidth(caffelite.extend.ArrayLayer):
    def reshape(self, bottom, top):
        top[0].reshape(bottom[0].shape)
        self.width = float(bottom[0].width)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data / self.width

    def onnx(self, x):
        return x / self.width


def test_the_check_finds_a_size_that_was_built_in(tmp_path):
    net = build(inputs(x=(1, 3, 8, 8)), layer("op", "DivideByWidth", "x", "y"))
    exported(net, tmp_path)
    with pytest.raises(caffelite.ModelError, match="output 'y' differs"):
        exported(net, tmp_path, dynamic_size=True)


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = inputs(x=(1, 3, 8, 8), low=(1, 4, 4, 4)) + conv("c", "x", 4) + pool("c", "p", HALVE)
    (tmp_path / "net.prototxt").write_text(text + layer("sum", "Eltwise", "p low", "y"))
    caffelite.Net("net.prototxt").save("net.caffemodel")
    assert not main(["export", "--dynamic_size", "net.prototxt", "net.caffemodel", "net.onnx"])
    found = [dims(each)[2:] for each in onnx.load("net.onnx").graph.input]
    assert found == [["height", "width"], ["low_height", "low_width"]]
