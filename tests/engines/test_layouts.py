"""The GPU's general kernels, at shapes that take each of their ways, with their bottoms in either layout."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import caffelite
from caffelite import ops
from caffelite.engines.caffe import teams
from caffelite.plan.select import Selector

from ..layers.case import Case, distinct, labels, probabilities
from ..layers.cases import CASES, deconvolution, pooling
from ..layers.support import net_on
from ..layers.test_cases import results
from ..nets import TOLERANCE, assert_close, noise, on_numpy
from ..plan.blocks import BLOCKS
from ..plan.test_fusion import both_passes, runs
from .test_methods import each_method

GENERAL = ops.Broadcast, ops.Largest, ops.MaskedPool, ops.Maximum, ops.PlaneLRN, ops.PointwiseLoss, ops.Rearrange
GENERAL += ops.RegionPool, ops.Resample, ops.Standardise, ops.StoredNorm, ops.Total, ops.Unpool
MAPS, ODD = (3, 16, 12, 10), (2, 5, 33, 37)
BALANCED = "loss_param { class_balanced: true ignore_label: 2 normalization: VALID }"
PIXELS = "norm_param { across_spatial: false channel_shared: false }"


def ties(shape):
    return np.round(noise(*shape))


def rois(shape):
    """Some hang over the map's edges, and some lie outside it."""
    random = np.random.default_rng(0)
    corners = np.sort(random.integers(-24, 120, (shape[0], 2, 2)) / 4, axis=1).reshape(-1, 4)
    return np.column_stack([random.integers(3, size=shape[0]), corners])


def regions(kind, name, own):
    return Case(kind, name, {"x": MAPS, "rois": (20, 5)}, own, values={"x": ties, "rois": rois})


SETS = [
    *(
        case
        for name, shape in {"maps": MAPS, "odd": ODD}.items()
        for case in (
            Case("Axpy", name, {"a": shape[:2], "x": shape, "z": shape}),
            Case("Bias", name, {"x": shape}, tops="x"),
            Case("MVN", name, {"x": shape}),
            Case("Normalize", name, {"x": shape}, PIXELS, "x"),
        )
    ),
    Case("Scale", "gate", {"x": MAPS, "s": MAPS[:2]}, "scale_param { axis: 0 bias_term: true }", "x"),
    Case("Scale", "by-pixel", {"x": MAPS, "s": MAPS[2:]}, "scale_param { axis: 2 }"),
    Case("Scale", "by-row", {"x": MAPS, "s": MAPS[1:3]}),
    Case("Scale", "by-value", {"x": MAPS, "s": MAPS}, "scale_param { axis: 0 }"),
    Case("Scale", "scalar", {"x": MAPS}, "scale_param { num_axes: 0 }"),
    Case("MVN", "items", {"x": MAPS}, "mvn_param { across_channels: true }"),
    Case("Normalize", "items", {"x": MAPS}, "norm_param { channel_shared: false }"),
    Case("Normalize", "rows", {"x": (5, 1200)}, PIXELS),
    *(Case("Reduction", str(axis), {"x": MAPS}, f"reduction_param {{ axis: {axis} coeff: 2 }}") for axis in (0, 2, 3)),
    Case("SigmoidCrossEntropyLoss", "balanced", {"x": ODD, "t": ODD}, BALANCED, values={"t": labels(3)}),
]
OTHERS = [
    Case("Interp", "pyramid", {"x": (2, 8, 2, 1)}, "interp_param { height: 30 width: 31 }"),
    Case("Interp", "many-planes", {"x": (3, 7, 9, 9)}, "interp_param { height: 130 width: 101 }"),
    Case("Interp", "shrink", {"x": MAPS}, "interp_param { height: 5 width: 4 pad_end: -1 }"),
    Case("Upsample", "many-lines", {"x": (1, 7, 601, 6)}, "upsample_param { scale: 2 }"),
    Case("Upsample", "maps", {"x": MAPS}, "upsample_param { scale: 2 }"),
    Case("Upsample", "clashes", {"x": MAPS, "mask": MAPS}, values={"mask": labels(100)}),
    Case("Eltwise", "ties", {"x": ODD, "z": ODD}, "eltwise_param { operation: MAX }", values={"x": ties, "z": ties}),
    Case("Crop", "maps", {"x": MAPS, "like": (1, 1, 7, 4)}, "crop_param { offset: [3, 4] }"),
    Case("Crop", "channels", {"x": MAPS, "like": (2, 8, 12, 9)}, "crop_param { axis: 0 offset: [1, 4, 0, 1] }"),
    Case("Tile", "channels", {"x": MAPS}, "tile_param { axis: 1 tiles: 2 }"),
    Case("ArgMax", "pixels", {"x": ODD}, "argmax_param { axis: 1 top_k: 3 }", values={"x": ties}),
    Case("ArgMax", "many-pixels", {"x": (1, 3, 130, 130)}, "argmax_param { axis: 1 }", values={"x": ties}),
    Case("ArgMax", "items", {"x": ODD}, "argmax_param { top_k: 5 out_max_val: true }", values={"x": ties}),
    Case("ArgMax", "values", {"x": MAPS}, "argmax_param { axis: 2 top_k: 2 out_max_val: true }"),
    Case("EuclideanLoss", "maps", {"x": ODD, "t": ODD}),
    Case("EuclideanLoss", "flat-targets", {"x": MAPS, "t": (3, 1920)}),
    Case("SigmoidCrossEntropyLoss", "maps", {"x": ODD, "t": ODD}, values={"t": probabilities}),
    Case("HingeLoss", "maps", {"x": MAPS, "t": (3,)}, values={"x": distinct, "t": labels(1920)}),
    regions("ROIPooling", "many", "roi_pooling_param { pooled_h: 3 pooled_w: 7 spatial_scale: 0.5 }"),
    regions("PSROIPooling", "many", "psroi_pooling_param { output_dim: 4 group_size: 2 spatial_scale: 0.4 }"),
    regions("ROIAlign", "many", "roi_align_param { pooled_h: 3 pooled_w: 2 spatial_scale: 0.5 }"),
    pooling("global", ODD, "pool: AVE global_pooling: true"),
    pooling("large-windows", (2, 16, 21, 20), "pool: AVE kernel_size: 9 stride: 7 pad: 2"),
]
DECONVOLUTIONS = [
    deconvolution("bilinear", (2, 3, 10, 5), "num_output: 3 group: 3 kernel_size: 16 stride: 8"),
    deconvolution("one-channel", (1, 1, 5, 7), "num_output: 1 kernel_size: 3 stride: 2 pad: 1"),
    deconvolution(
        "few-channels", (2, 4, 11, 6), "num_output: 6 group: 2 kernel_size: [5, 2] stride: [2, 3] pad: [3, 0]"
    ),
    deconvolution("gaps", (1, 5, 4, 4), "num_output: 4 kernel_size: [2, 3] stride: [3, 1] pad: 1"),
]


@pytest.fixture(params=["plain", "channels-last"])
def layout(request, gpu, monkeypatch):
    made, last = Selector._setting, request.param != "plain"
    monkeypatch.setattr(Selector, "_setting", lambda *given: replace(made(*given), channels_last=last))


def check(case, precision):
    got, want = results(case, net_on(case, "CAFFE", precision), passes=3), results(case, on_numpy(case.net("fp64")))
    for name, values in want.items():
        assert_close(got[name], values, TOLERANCE[precision], f"{case}: {name}")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("case", SETS + OTHERS, ids=str)
def test_kernels_match_float64(layout, case, precision):
    check(case, precision)


@pytest.mark.parametrize("layout", ["channels-last"], indirect=True)
def test_the_small_cases_do_too(layout):
    for case in CASES:
        if issubclass(case.op_type, GENERAL):
            check(case, "fp64")


@pytest.mark.parametrize("case", SETS, ids=str)
def test_blocks_may_share_a_set(layout, case, monkeypatch):
    monkeypatch.setattr(teams, "_MOST_STEPS_ALONE", 0)
    check(case, "fp32")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("case", DECONVOLUTIONS, ids=str)
def test_every_method_of_deconvolution(layout, case, precision, monkeypatch):
    for _ in each_method(monkeypatch):
        check(case, precision)


def test_mvn_is_accurate_with_a_large_mean_and_a_wild_corner(layout):
    x = 1000 + noise(2, 8, 64, 64)
    x[0, :, 0, 0] = 0
    case = Case("MVN", "offset", {"x": x.shape}, values={"x": lambda _: x})
    check(case, "fp32")


def test_argmax_takes_nan_for_the_largest(gpu):
    x = np.array([[1, np.nan, np.inf, np.nan, -np.inf]])
    case = Case("ArgMax", "nan", {"x": x.shape}, "argmax_param { top_k: 5 }", values={"x": lambda _: x})
    assert net_on(case, "CAFFE", "fp32").forward()["y"].ravel().tolist() == [3, 1, 2, 0, 4]


def test_a_bad_label_is_named(gpu):
    case = Case("HingeLoss", "bad", {"x": (3, 4), "t": (3,)}, values={"t": lambda _: [0, 4, 1]})
    with pytest.raises(caffelite.DataError, match=r"'op'.*label 4 is not a whole number from 0 to 3"):
        net_on(case, "CAFFE", "fp32").forward()


@st.composite
def moves(draw):
    shape = tuple(draw(st.lists(st.sampled_from([1, 2, 3, 8]), min_size=2, max_size=5)))
    axis, order = draw(st.integers(0, len(shape) - 1)), draw(st.permutations(range(len(shape))))
    like = tuple(draw(st.integers(1, size)) for size in shape)
    offsets = [draw(st.integers(0, size - kept)) for size, kept in zip(shape, like)]
    return draw(
        st.sampled_from(
            [
                Case("Crop", "any", {"x": shape, "like": like}, f"crop_param {{ axis: 0 offset: {offsets} }}"),
                Case("Transpose", "any", {"x": shape}, f"transpose_param {{ dim: {order} }}"),
                Case("Reverse", "any", {"x": shape}, f"reverse_param {{ axis: {axis} }}"),
                Case("Tile", "any", {"x": shape}, f"tile_param {{ axis: {axis} tiles: 3 }}"),
            ]
        )
    )


@settings(max_examples=60)
@given(moves())
def test_any_rearrangement(layout, case):
    check(case, "fp32")


@pytest.mark.parametrize("phase", [caffelite.TRAIN, caffelite.TEST])
def test_a_16_bit_net_stays_in_one_graph_and_one_layout(dry_gpu, phase):
    net = BLOCKS["excited"].net(phase, precision="bf16")
    for _ in range(3):
        both_passes(net, phase)
    assert dry_gpu.counts["captures"] <= 1 + 2 * (phase == caffelite.TRAIN) and "plain maths" not in net.explain()
    chosen = {node.name: choice.kernel for node, choice in net.plan.choices().items()}
    assert all(chosen[name].channels_last for name in ("first", "gated", "unit", "zoom", "cut", "bias"))
    fused = {("a/gate", "first", "first/act"), ("b/gate", "gated", "second", "second/act")}
    assert (fused <= set(runs(net))) == (phase == caffelite.TEST)
