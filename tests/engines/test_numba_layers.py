"""The NUMBA engine's layers against the plain maths in float64. Its kernels check no bounds, so these tests do."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import caffelite
from caffelite.devices import cores, memory
from caffelite.engines.numba import conv, cuts, products, winograd
from caffelite.engines.operands import Operands

from ..layers.case import Case
from ..layers.cases import convolution, deconvolution, pooling
from ..layers.test_cases import results
from ..nets import assert_close, build, copy_params, inputs, layer, noise, on_numpy

WIDTHS = st.sampled_from([1, 2, 3, 5, 8, 15, 16, 17, 31, 32, 33, 48])  # around the vectors and the tiles
MARGIN = 32


@pytest.fixture(autouse=True)
def fences(monkeypatch):
    """NaN lies around every buffer and in all scratch memory: it must neither reach a result nor be overwritten."""
    margins, scratch = [], Operands.scratch

    def fenced(count, dtype):
        whole = np.zeros(count * np.dtype(dtype).itemsize + 8 * MARGIN, np.uint8)
        margins.extend([whole[: 4 * MARGIN], whole[-4 * MARGIN :]])
        margins[-2][...] = margins[-1][...] = 255
        return whole[4 * MARGIN : -4 * MARGIN].view(dtype)

    def poisoned(*arguments, **options):
        (array := scratch(*arguments, **options)).view(np.uint8)[...] = 255
        return array

    monkeypatch.setattr(memory, "aligned_zeros", fenced)
    monkeypatch.setattr(memory, "_PADDING", 1)
    monkeypatch.setattr(Operands, "scratch", poisoned)
    yield
    assert all((margin == 255).all() for margin in margins)


def assert_matches(case):
    net = case.net("fp32")
    assert net.engines["op"] == "NUMBA"
    got = results(case, net, passes=2)
    for name, values in results(case, on_numpy(case.net("fp64"))).items():
        assert_close(got[name], values, what=name)


@st.composite
def convolutions(draw):
    axes = draw(st.sampled_from([1, 2, 2, 2, 3]))
    kernel, stride, dilation, pad, more = (
        draw(st.lists(st.integers(*bounds), min_size=axes, max_size=axes))
        for bounds in ((1, 4), (1, 3), (1, 2), (0, 2), (0, 24 // axes**2))
    )
    groups, depth, width = draw(st.tuples(st.integers(1, 3), WIDTHS, WIDTHS) | st.tuples(WIDTHS, *[st.just(1)] * 2))
    make = draw(st.sampled_from([convolution, deconvolution]))
    least = [(k - 1) * d + 1 - 2 * p if make is convolution else 1 + 2 * p for k, d, p in zip(kernel, dilation, pad)]
    shape = draw(st.integers(1, 3)), groups * depth, *(max(size, 1) + extra for size, extra in zip(least, more))
    own = f"kernel_size: {kernel} stride: {stride} dilation: {dilation} pad: {pad} group: {groups}"
    return make("drawn", shape, f"num_output: {groups * width} {own} bias_term: {draw(st.booleans())}")


@settings(max_examples=120)
@given(convolutions())
def test_convolutions_of_any_shape(case):
    assert_matches(case)


@given(st.data())
def test_narrow_groups(data):
    depth, width, stride = data.draw(
        st.sampled_from([(1, 3, 1), (1, 3, 2), (1, 5, 1), (2, 2, 2), (4, 3, 1), (8, 3, 1)])
    )
    groups, height, down, *pad = (data.draw(st.integers(*each)) for each in ((2, 21), (1, 4), (1, 3), (0, 4), (0, 3)))
    shape = 2, groups * depth, height + data.draw(st.integers(0, 6)), width + data.draw(st.integers(0, 20))
    own = f"kernel_size: {[height, width]} stride: {[down, stride]} pad: {pad} group: {groups}"
    assert_matches(convolution("drawn", shape, f"num_output: {groups * depth} {own}"))


@given(st.integers(2, 9), st.integers(1, 9), st.sampled_from([(1, 1), (3, 5), (40, 31)]))
def test_shuffles(groups, depth, plane):
    own = f"shuffle_channel_param {{ group: {groups} }}"
    assert_matches(Case("ShuffleChannel", "drawn", {"x": (2, groups * depth, *plane)}, own))


@given(st.data())
def test_pooling_of_any_shape(data):
    kernel = data.draw(st.tuples(st.integers(1, 4), st.integers(1, 4)))
    pad, stride = [data.draw(st.integers(0, size - 1)) for size in kernel], data.draw(st.integers(1, 4))
    shape = 2, data.draw(WIDTHS), *(size + data.draw(st.integers(0, 7)) for size in kernel)
    own = "kernel_h: {} kernel_w: {} pad_h: {} pad_w: {}".format(*kernel, *pad)
    own += f" stride: {stride} pool: {data.draw(st.sampled_from(['MAX', 'AVE']))}"
    case = pooling("drawn", shape, own)
    if "MAX" in own:  # a window beyond the image gives the lowest number of each type
        case.values["x"] = lambda shape: np.round(noise(*shape))  # with ties
        got, want = results(case, case.net("fp32")), results(case, on_numpy(case.net("fp32")))
        for name, values in want.items():
            assert_close(got[name], values, 0, name)
    else:
        assert_matches(case)


@given(st.sampled_from([1, 2, 4, 5, 6, 7, 8, 15, 300]), WIDTHS | st.sampled_from([1030, 4100]), WIDTHS, st.booleans())
def test_inner_products_of_any_shape(rows, depth, outputs, transpose):
    own = f"inner_product_param {{ num_output: {outputs} transpose: {transpose} }}"
    assert_matches(Case("InnerProduct", "drawn", {"x": (rows, depth)}, own))


@given(
    st.sampled_from(
        [
            ("BatchNorm", ""),
            ("BatchNorm", "batch_norm_param { use_global_stats: true }"),
            ("Scale", "scale_param { bias_term: true }"),
            ("PReLU", ""),
            ("TanH", ""),
            ("Sigmoid", ""),
            ("ReLU6", "relu6_param { negative_slope: 0.5 }"),
            ("LRN", "lrn_param { alpha: 2 }"),
            ("LRN", "lrn_param { alpha: 2 local_size: 33 beta: 0.3 }"),
            ("Permute", "permute_param { order: [0, 2, 3, 1] }"),
        ]
    ),
    WIDTHS,
    st.sampled_from([(1, 3), (3, 5), (16, 1), (37, 29)]),
)
def test_layers_over_channels(kind, channels, plane):
    values = {"x": lambda shape: 3 * noise(*shape)}
    assert_matches(Case(kind[0], "drawn", {"x": (3, channels, *plane)}, kind[1], values=values))


LARGE = [
    convolution("deep", (1, 200, 5, 5), "num_output: 40 kernel_size: 3 pad: 1"),
    convolution("many-pixels", (5, 3, 40, 37), "num_output: 20 kernel_size: 5"),
    convolution("one-pixel", (3, 70, 1, 1), "num_output: 301 kernel_size: 1"),
    convolution("wide", (1, 70, 18, 18), "num_output: 300 kernel_size: 1"),
    convolution("depthwise", (2, 40, 33, 30), "num_output: 40 kernel_size: 3 pad: 1 stride: 2 group: 40"),
    deconvolution("in-chunks", (7, 6, 20, 20), "num_output: 18 kernel_size: 4 stride: 2 pad: 1"),
    Case("InnerProduct", "wide", {"x": (9, 40)}, "inner_product_param { num_output: 1100 transpose: true }"),
    pooling("whole", (2, 17, 60, 50), "pool: AVE global_pooling: true"),
]


@pytest.mark.parametrize("case", LARGE, ids=str)
def test_work_that_is_cut_into_many_units(case):
    assert_matches(case)


def test_blocks_and_chunks_of_the_smallest_size(monkeypatch):
    monkeypatch.setattr(products, "_BLOCK", 5)
    monkeypatch.setattr(cuts, "_UNIT_TIME", 0)
    monkeypatch.setattr(conv, "_COLUMN_BUDGET", 1)
    monkeypatch.setattr(conv, "_SHORTEST_SPAN", 7)
    assert_matches(convolution("cut", (3, 10, 7, 6), "num_output: 70 kernel_size: 3 pad: 1 group: 2"))


def twins(*layers, **options):
    """For inference, with the same random weights. The second runs each layer's plain maths in float64."""
    net, twin = (
        build(*layers, phase=caffelite.TEST, force_backward=False, **own) for own in (options, {"precision": "fp64"})
    )
    rng = np.random.default_rng(0)
    for name, blobs in net.params.items():
        for blob in blobs:
            values = rng.standard_normal(blob.shape) / np.sqrt(np.prod(blob.shape[1:]))
            blob.data[...] = np.abs(values) + 0.5 if net.layer_dict[name].type == "BatchNorm" else values
    copy_params(net, twin)
    return net, on_numpy(twin)


def assert_same_outputs(net, twin, tolerance=5e-6, **given):
    for each in net, twin:
        for name, values in given.items():
            each.blobs[name].reshape(values.shape)
    got = net.forward(**given)
    for name, values in twin.forward(**given).items():
        assert_close(got[name], values, tolerance, name)


def test_every_tile_with_every_remainder():
    for width in 1, 16, 17, 33, 50, 64, 70, 90, 140:
        own = f"inner_product_param {{ num_output: {width} }}"
        nets = twins(inputs(x=(5, 801)), layer("y", "InnerProduct", "x", "y", own))
        for rows in *range(5, 16), 100:
            assert_same_outputs(*nets, x=noise(rows, 801))


def slide(name, bottom, settings, kind="Convolution"):
    return layer(name, kind, bottom, name, f"convolution_param {{ {settings} }}")


@given(st.data())
def test_winograd(data):
    groups, depth, width = data.draw(st.sampled_from([(1, 16, 16), (1, 17, 40), (1, 45, 19), (2, 16, 48)]))
    pad, sizes = data.draw(st.integers(0, 2)), data.draw(st.tuples(st.integers(15, 27), st.integers(15, 27)))
    shape = data.draw(st.integers(1, 5)), groups * depth, *sizes
    net, twin = twins(
        inputs(x=shape), slide("y", "x", f"num_output: {groups * width} kernel_size: 3 pad: {pad} group: {groups}")
    )
    assert "Winograd" in net.explain()
    height = data.draw(st.sampled_from([2, 4]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "_BUDGET", 1)
        patch.setattr(winograd, "_tile_height", lambda _: height)
        assert_same_outputs(net, twin, 1e-5, x=noise(*shape))


@given(st.sampled_from([16, 18, 50, 1600]), st.integers(1, 41), st.integers(1, 2), st.integers(1, 3))
def test_few_filters_take_channels_in_pairs(depth, width, groups, kernel):
    shape = 2, groups * depth, 5, 4
    own = f"num_output: {groups * width} kernel_size: {kernel} pad: {kernel // 2} group: {groups}"
    assert_same_outputs(*twins(inputs(x=shape), slide("y", "x", own), layer("z", "PReLU", "y", "y")), x=noise(*shape))


@given(st.data())
def test_pooling_for_inference(data):
    kernel, stride = data.draw(st.integers(2, 3)), data.draw(st.integers(1, 2))
    shape = 2, data.draw(WIDTHS), *(data.draw(st.integers(kernel, 19)) for _ in range(2))
    own = f"kernel_size: {kernel} stride: {stride} pad: {data.draw(st.integers(0, kernel - 1))}"
    pool = layer("y", "Pooling", "x", "y", f"pooling_param {{ {own} pool: {data.draw(st.integers(0, 1))} }}")
    assert_same_outputs(*twins(inputs(x=shape), pool), x=noise(*shape))


def test_winograd_stays_accurate_over_many_channels():
    net, twin = twins(inputs(x=(1, 512, 14, 14)), slide("y", "x", "num_output: 32 kernel_size: 3 pad: 1"))
    assert "Winograd" in net.explain()
    assert_same_outputs(net, twin, 1e-5, x=np.abs(noise(1, 512, 14, 14)))


@pytest.mark.parametrize("kind", ["TanH", "Sigmoid"])
def test_squashing_is_accurate_for_every_value(kind):
    sizes = np.concatenate([np.geomspace(1e-20, 80, 3000), [0, 1e30, np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    net, twin = twins(inputs(x=x.shape), layer("y", kind, "x", "y"))
    assert net.engines["y"] == "NUMBA"
    np.testing.assert_allclose(net.forward(x=x)["y"], twin.forward(x=x)["y"], rtol=2e-6)


HEADS = {
    "direct": slide("y", "x", "num_output: 20 kernel_size: 5 pad: 2"),
    "Winograd": slide("y", "x", "num_output: 20 kernel_size: 3 pad: 1 bias_term: false"),
    "depthwise": slide("y", "x", "num_output: 20 kernel_size: 3 pad: 1 group: 20"),
    "narrow groups": slide("y", "x", "num_output: 20 kernel_size: 3 pad: 1 group: 5"),
    "transposed": slide("y", "x", "num_output: 20 kernel_size: 3 pad: 1 group: 2", "Deconvolution"),
    "transposed 1x1": slide("y", "x", "num_output: 20 kernel_size: 1", "Deconvolution"),
    "product": layer("y", "InnerProduct", "x", "y", "inner_product_param { num_output: 20 }"),
    "none": layer("y", "AbsVal", "x", "y"),
}
ACTIVATIONS = {
    "ReLU": ("ReLU", ""),
    "leaky": ("ReLU", "relu_param { negative_slope: 0.25 }"),
    "ReLU6": ("ReLU6", ""),
    "PReLU": ("PReLU", ""),
}


def block(head, activation, shape):
    kind, own = ACTIVATIONS[activation]
    return twins(
        inputs(x=shape, other=shape),
        HEADS[head],
        layer("norm", "BatchNorm", "y", "y"),
        layer("scale", "Scale", "y", "y", "scale_param { bias_term: true }"),
        layer("sum", "Eltwise", "other y", "sum"),
        layer("last", kind, "sum", "sum", own),
        keep=[],
    )


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("head", HEADS)
def test_fused_layers_follow_edits_and_reshapes(head, activation):
    shapes = [(2, 20), (9, 20), (1, 20)] if head == "product" else [(2, 20, 12, 11), (5, 20, 17, 23), (1, 20, 3, 2)]
    net, twin = block(head, activation, shapes[0])
    assert f"fused with {'norm' if head == 'none' else 'y'}" in net.explain().rpartition("\nlast ")[2]
    for shape, edited in zip(shapes * 2, [*net.params] * 3):
        assert_same_outputs(net, twin, 1e-5, x=noise(*shape), other=3 * noise(*shape, seed=1))
        for each in net, twin:
            each.params[edited][0].data[...] *= -0.5


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("head", sorted(set(HEADS) - {"Winograd"}))
def test_nan_reaches_what_it_should_and_nothing_else(head, activation):
    shape = (6, 20) if head == "product" else (2, 20, 7, 8)
    x, other = noise(*shape), noise(*shape, seed=1)
    x.flat[-1], other.flat[:3] = np.nan, (np.nan, np.inf, -np.inf)
    assert_same_outputs(*block(head, activation, shape), x=x, other=other)


@pytest.mark.parametrize("own", ["kernel_size: 3 stride: 2", "kernel_size: 2", "pool: AVE kernel_size: 3 pad: 1"])
def test_pooling_keeps_nan(own):
    x = noise(1, 5, 9, 9)
    x[0, 1, 4, 4], x[0, 2, 0, 0], x[0, 3, 8, 8] = np.nan, np.inf, np.nan
    assert_same_outputs(*twins(inputs(x=x.shape), layer("y", "Pooling", "x", "y", f"pooling_param {{ {own} }}")), x=x)


def branching(shape, **options):
    return twins(
        inputs(x=shape),
        slide("a", "x", "num_output: 17 kernel_size: 3 pad: 1"),
        slide("b", "a", "num_output: 1 kernel_size: 1"),
        layer("c", "Pooling", "a", "c", "pooling_param { kernel_size: 3 pad: 1 }"),
        layer("joined", "Concat", "c b a", "joined"),
        layer("cut", "Slice", "joined", "p q", "slice_param { slice_point: 5 }"),
        layer("tall", "Concat", "p p", "tall", "concat_param { axis: 2 }"),
        layer("flat", "Flatten", "q", "flat"),
        **options,
    )


@pytest.mark.parametrize("keep", [None, []])
def test_layouts_mix_in_a_branching_net(keep):
    net, twin = branching((2, 3, 9, 8), keep=keep)
    for shape in (2, 3, 9, 8), (1, 3, 70, 61), (3, 3, 1, 1), (2, 3, 9, 8):
        assert_same_outputs(net, twin, x=noise(*shape))


def test_a_view_of_an_inner_blob_stays_live_and_a_reshaped_one_can_be_read():
    net, twin = branching((1, 3, 40, 40))
    view = net.blobs["a"].data
    for seed in range(2):
        assert_same_outputs(net, twin, x=noise(1, 3, 40, 40, seed=seed))
        assert_close(view, twin.blobs["a"].data)
    net.blobs["x"].reshape(1, 3, 7, 5)
    net.reshape()
    assert net.blobs["c"].data.shape == (1, 17, 7, 5)


@pytest.mark.parametrize("step", [1, 2])
def test_a_large_input_is_copied_whole_and_unchanged(monkeypatch, step):
    monkeypatch.setattr(cores, "chosen", 2)
    x = noise(3, step * 200_001)[:, ::step]
    x[0, 0], x[-1, -1] = 1e-42, -0.0
    net = build(inputs(x=x.shape), layer("y", "ReLU", "x", "y"))
    for _ in range(2):  # the first pass loads the engine
        net.blobs["x"].data[...] = 1
        net.forward(x=x)
        assert net.blobs["x"].data.tobytes() == x.tobytes()


def test_inference_allocates_no_diffs():
    net, _ = branching((2, 3, 9, 8))
    net.forward()
    assert not any(value.diff._buffers for node in net.graph.nodes for value in node.top + node.params)


def test_memory_grows_no_faster_than_the_batch():
    def allocated(batch):
        net, _ = block("Winograd", "ReLU", (batch, 20, 40, 40))
        tracemalloc.start()
        try:
            net.forward()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    allocated(1)  # loads the kernels
    assert allocated(40) <= 10 * allocated(4)


@pytest.mark.parametrize("rule", ["SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam", "AdamW"])
@pytest.mark.parametrize("more", ["", 'regularization_type: "L1" clip_gradients: 0.5'])
def test_training_follows_the_plain_maths(tmp_path, monkeypatch, rule, more):
    (tmp_path / "net.prototxt").write_text(
        inputs(x=(6, 3, 9, 9), label=(6,))
        + slide("a", "x", 'num_output: 18 kernel_size: 3 weight_filler { type: "xavier" }')
        + layer("relu", "ReLU", "a", "a")
        + layer("b", "Pooling", "a", "b", "pooling_param { kernel_size: 2 stride: 2 }")
        + layer(
            "c", "InnerProduct", "b", "c", 'inner_product_param { num_output: 37 weight_filler { type: "xavier" } }'
        )
        + layer("loss", "SoftmaxWithLoss", "c label", "loss")
    )
    momentum = 0 if rule in ("AdaGrad", "RMSProp") else 0.9
    (tmp_path / "solver.prototxt").write_text(
        f'net: "net.prototxt" type: "{rule}" base_lr: 0.01 lr_policy: "fixed" momentum: {momentum} delta: 0.01 '
        f"weight_decay: 0.01 solver_mode: CPU random_seed: 1 {more}"
    )
    monkeypatch.chdir(tmp_path)
    ours, plain = (caffelite.get_solver("solver.prototxt") for _ in range(2))
    on_numpy(plain.net)
    for solver in ours, plain:
        solver.net.blobs["x"].data[...], solver.net.blobs["label"].data[...] = noise(6, 3, 9, 9), np.arange(6)
        solver.step(4)
    for name, blobs in plain.net.params.items():
        for got, want in zip(ours.net.params[name], blobs):
            assert_close(got.data, want.data, 2e-5, name)
            assert_close(got.diff, want.diff, 1e-4, name)


@settings(max_examples=80)
@given(st.data())
def test_detections(data):
    def pick(*values):
        return data.draw(st.sampled_from(values))

    priors, classes, shared = pick(1, 2, 7, 300), pick(1, 2, 5), pick(True, False)
    own = f"""num_classes: {classes} share_location: {shared} background_label_id: {pick(-1, 0, 1)}
        code_type: {pick("CORNER", "CENTER_SIZE", "CORNER_SIZE")} clip: {pick(True, False)}
        keep_top_k: {pick(-1, 0, 3, 40)} {pick("", "confidence_threshold: 0.25")}
        nms_param {{ nms_threshold: {pick(0, 0.3, 0.7)} eta: {pick(1, 0.9)} top_k: {pick(-1, 0, 5, 100)} }}"""
    rng = np.random.default_rng(data.draw(st.integers(0, 1000)))
    corners = rng.random((priors, 2))
    given = {
        "offsets": rng.standard_normal((2, priors * 4 * (1 if shared else classes))),
        "scores": rng.integers(32, size=(2, priors * classes)) / 32,  # with ties
        "priors": np.stack([np.hstack([corners, corners + 0.3]).ravel(), np.full(4 * priors, 0.2)])[None],
    }
    shapes = {name: values.shape for name, values in given.items()}
    detect = layer("y", "DetectionOutput", " ".join(given), "y", f"detection_output_param {{ {own} }}")
    net, twin = twins(inputs(**shapes), detect)
    assert net.engines["y"] == "NUMBA"
    assert_same_outputs(net, twin, **given)
