import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import caffelite

from ..layers.case import Case, distinct
from ..layers.cases import CASES
from ..layers.fork_cases import priors
from ..nets import build, builtin_layer_types, inputs, layer, noise
from .running import assert_agree, exported

RANDOM = {"Dropout-train-in-place", "Pooling-stochastic"}
MORE_CASES = [
    Case("LRN", "no-alpha", {"x": (2, 5, 3, 3)}, "lrn_param { alpha: -0.01 local_size: 3 k: 2 }"),
    Case("MVN", "rows", {"x": (3, 8)}, "mvn_param { across_channels: true }"),
    Case("Scale", "scalar", {"x": (2, 3)}, "scale_param { num_axes: 0 bias_term: true }"),
    Case("Slice", "batch", {"x": (4, 3)}, "slice_param { axis: 0 }", "a b"),
    Case("ArgMax", "ties", {"x": (3, 9)}, "argmax_param { top_k: 4 axis: 1 }", values={"x": lambda s: noise(*s) > 0}),
    Case("ArgMax", "values", {"x": (3, 9)}, "argmax_param { out_max_val: true axis: 1 }"),
    Case("Reduction", "all", {"x": (3, 4)}, "reduction_param { operation: MEAN coeff: 2 }"),
    Case("InnerProduct", "whole", {"x": (3, 4)}, "inner_product_param { num_output: 2 axis: 0 }"),
    Case("BatchNorm", "stored-vector", {"x": (5,)}, phase=caffelite.TEST),
]


def trains_only(kind):
    return "Loss" in kind or kind in (
        "Accuracy",
        "SegAccuracy",
        "DetectionEvaluate",
        "MarginInnerProduct",
        "BoxAnnotatorOHEM",
    )


@pytest.mark.parametrize("case", CASES + MORE_CASES, ids=str)
def test_case_matches_onnx_runtime_or_is_refused(case, tmp_path, caplog):
    net = case.net("fp32")
    if trains_only(case.kind) or str(case) in RANDOM:
        with pytest.raises(caffelite.ModelError, match=rf"layer 'op' \({case.kind}\): cannot be exported"):
            exported(net, tmp_path)
        assert not list(tmp_path.iterdir())
        return
    _, run = exported(net, tmp_path)  # its own check tries another batch size
    assert "differs" not in caplog.text
    assert_agree(net, run, **case.inputs())


def test_every_type_that_infers_has_a_converter():
    from caffelite.export.model import CONVERTERS

    left = {kind for kind in builtin_layer_types() - set(CONVERTERS) if not trains_only(kind) and "Data" not in kind}
    own_method = {"LayerNorm", "ROIAlign", "Unpooling"}
    assert left == {"Input", "Python", "Silence", "HDF5Output"} | own_method


sizes = st.integers(1, 4)


@given(st.sampled_from(["MAX", "AVE"]), st.sampled_from(["CEIL", "FLOOR"]), st.tuples(*[sizes] * 6), sizes, sizes)
def test_pooling_keeps_caffes_rounding_and_divisor(tmp_path_factory, method, rounding, window, height, width):
    kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w = window
    settings = (
        f"pool: {method} round_mode: {rounding} kernel_h: {kernel_h} kernel_w: {kernel_w} stride_h: {stride_h} "
        f"stride_w: {stride_w} pad_h: {pad_h % kernel_h} pad_w: {pad_w % kernel_w}"
    )
    shape = 2, 2, height + 3, width + 3
    net = build(inputs(x=shape), layer("pool", "Pooling", "x", "y", f"pooling_param {{ {settings} }}"))
    _, run = exported(net, tmp_path_factory.mktemp("pool"), check=False)
    x = distinct(shape)
    got, want = run(x=x)["y"], net.forward(x=x)["y"]
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("method", ["MAX", "AVE"])
def test_windows_outside_the_bottom_need_no_pad(method, tmp_path):
    """Older ONNX Runtimes merge a Pad into the next pool, and refuse the result."""
    settings = f"pooling_param {{ pool: {method} kernel_size: 1 stride: 3 }}"
    pools = layer("one", "Pooling", "x", "h", settings), layer("two", "Pooling", "h", "y", settings)
    net = build(inputs(x=(1, 2, 14, 15)), *pools)
    model, run = exported(net, tmp_path)
    assert "Pad" not in {node.op_type for node in model.graph.node}
    x = distinct((3, 2, 14, 15))
    want = assert_agree(net, run, x=x)["y"]
    assert want.shape == (3, 2, 3, 3)
    np.testing.assert_array_equal(run(x=x)["y"], want)


def ssd(settings, boxes=1):
    shapes = {"x": (2, 160 * boxes), "scores": (2, 160), "priors": (1, 2, 160)}
    head = layer("out", "DetectionOutput", "x scores priors", "y", f"detection_output_param {{ {settings} }}")
    return build(inputs(**shapes), head, phase=caffelite.TEST)


@given(
    st.sampled_from(["CORNER", "CENTER_SIZE", "CORNER_SIZE"]),
    st.tuples(*[st.booleans()] * 3),
    st.sampled_from([-1, 0, 2]),
    st.tuples(*[st.sampled_from([-1, 3, 25, 500])] * 2),
    st.sampled_from([-9, 0.5, 2, 9]),
    st.integers(1, 3),
)
def test_ssd_head_gives_the_same_rows_in_the_same_order(tmp_path_factory, code, flags, background, tops, least, batch):
    shared, clip, encoded = flags
    net = ssd(
        f"num_classes: 4 code_type: {code} share_location: {shared} clip: {clip} variance_encoded_in_target: {encoded} "
        f"background_label_id: {background} confidence_threshold: {least} keep_top_k: {tops[0]} "
        f"nms_param {{ nms_threshold: 0.3 top_k: {tops[1]} }}",
        1 if shared else 4,
    )
    _, run = exported(net, tmp_path_factory.mktemp("ssd"), check=False)
    offsets = noise(batch, net.blobs["x"].shape[1]) / 3
    assert_agree(net, run, x=offsets, scores=noise(batch, 160, seed=1), priors=priors((1, 2, 160)))


def test_a_threshold_that_adapts_is_refused(tmp_path):
    with pytest.raises(caffelite.ModelError, match=r"layer 'out'.*eta 0\.9"):
        exported(ssd("num_classes: 4 nms_param { nms_threshold: 0.7 eta: 0.9 }"), tmp_path)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Proposal", "proposal_param { ratio: [0.5, 2] scale: 2 post_nms_topn: 9 }"),
        ("Python", "python_param { module: 'rpn.proposal_layer' layer: 'ProposalLayer' param_str: "
                   "'{feat_stride: 16, ratios: [0.5, 2], scales: [2]}' }"),
    ],
)  # fmt: skip
def test_a_two_stage_detector_takes_any_number_of_proposals(kind, settings, tmp_path):
    net = build(
        inputs(x=(1, 4, 4, 6), offsets=(1, 8, 4, 6), info=(1, 3)),
        layer("rois", kind, "x offsets info", "rois", settings),
        layer(
            "pool",
            "ROIPooling",
            "x rois",
            "pool",
            "roi_pooling_param { pooled_h: 2 pooled_w: 2 spatial_scale: 0.0625 }",
        ),
        layer("flat", "Flatten", "pool", "flat"),
        phase=caffelite.TEST,
    )
    _, run = exported(net, tmp_path)
    for batch in 1, 3:
        x, offsets = np.abs(distinct((batch, 4, 4, 6))), noise(batch, 8, 4, 6) / 2
        assert len(assert_agree(net, run, x=x, offsets=offsets, info=[[64, 96, 1]] * batch)["flat"]) > 1
