"""The GPU's kernels for transformers at the shapes that choose among their variants, and the runs that fuse."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import caffelite
from caffelite import TEST, TRAIN
from caffelite.devices import libraries, reuse
from caffelite.engines import operands
from caffelite.engines.caffe import padded

from ..nets import TOLERANCE, assert_close, inputs, layer, noise, on_numpy
from ..plan.test_fusion import assert_same, both_passes, runs
from .attention_cases import core
from .case import Case, labels
from .test_cases import results

VOCABULARY = 2051


@pytest.fixture
def cudnn(gpu):
    if reason := libraries.why_no_cudnn():
        pytest.skip(reason)


def assert_matches_numpy(case, engine, precision):
    net = case.net(precision)
    net.set_engine("op", engine)
    assert net.plan.choices()[net.graph.nodes[-1]].kernel.replayable
    got = results(case, net, passes=3)
    for name, values in results(case, on_numpy(case.net("fp64"))).items():
        assert_close(got[name], values, 2 * TOLERANCE[precision], name)


def attention(name, scores, depth, settings="", mask=None):
    batch, heads, queries, keys = scores
    shapes = {"q": (batch, queries, heads * depth)} | dict.fromkeys("kv", (batch, keys, heads * depth))
    return core(name, shapes | ({"mask": mask} if mask else {}), f"heads: {heads} {settings}")


SHAPES = [
    attention("causal", (2, 3, 200, 200), 64, "causal: true"),
    attention("cross", (3, 2, 37, 141), 40),
    attention("padding", (3, 2, 70, 131), 32, mask=(3, 131)),
    attention("by-query", (2, 2, 150, 150), 16, "causal: true", mask=(2, 150, 150)),
    attention("by-head", (2, 3, 20, 64), 128, mask=(1, 3, 20, 64)),
    attention("shared", (2, 3, 130, 260), 64, mask=(1, 260)),
    attention("more-queries", (1, 2, 140, 9), 8, "causal: true"),
    attention("one-query", (2, 2, 1, 33), 64),
]


@pytest.mark.parametrize(("case", "precision"), list(zip(SHAPES, ["bf16", "fp16"] * 4)), ids=str)
def test_fused_attention_matches_numpy(cudnn, case, precision):
    assert_matches_numpy(case, "CUDNN", precision)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("case", [*SHAPES, attention("dropout", (3, 2, 9, 45), 5, "attn_dropout: 0.25")], ids=str)
def test_products_around_the_softmax_match_numpy(gpu, case, precision):
    assert_matches_numpy(case, "CAFFE", precision)


@pytest.mark.parametrize(
    ("first", "second"), [("NUMPY", "CUDNN"), ("NUMBA", "CUDNN"), ("CAFFE", "CUDNN"), ("CUDNN", "CAFFE")]
)
def test_the_engine_may_change_between_the_passes(cudnn, first, second):
    case = SHAPES[2]
    net, twin = case.net("bf16"), on_numpy(case.net("fp64"))
    given = case.inputs()
    mask = given["mask"]
    mask[1, :130], mask[1, 130] = 0, 1  # whole tiles are hidden before the first key that is seen
    net.set_engine("op", first)
    y, wanted = (each.forward(**given)["y"] for each in (net, twin))
    assert_close(y, wanted, TOLERANCE["bf16"])
    assert not y[0].any()
    net.set_engine("op", second)
    got, want = (each.backward(y=noise(*y.shape)) for each in (net, twin))
    for name in "qkv":
        assert_close(got[name], want[name], TOLERANCE["bf16"], name)
        assert not got[name][0].any()


def test_fused_attention_takes_a_sequence_whose_scores_would_not_fit(cudnn):
    steps, ones = 200_000, np.ones((1, 200_000, 8))
    net = attention("long", (1, 1, steps, steps), 8, "causal: true").net("bf16")
    assert net.engines["op"] == "CUDNN"
    assert_close(net.forward(q=ones, k=ones, v=ones)["y"], ones, TOLERANCE["bf16"])
    net.set_engine("op", "CAFFE")
    with pytest.raises(MemoryError, match=r"layer 'op'.*too long for memory"):
        net.forward()


def test_cudnn_says_why_it_refuses(cudnn):
    with pytest.raises(caffelite.EngineError, match="set attn_dropout: 0"):
        attention("", (1, 1, 4, 4), 8, "attn_dropout: 0.5").net("bf16").set_engine("op", "CUDNN")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("width", [1, 66, 768, 1601, 5120, 32768])
def test_norms_of_any_width(gpu, width, precision):
    shapes = {"x": (2, 19 if width < 2000 else 2, width)}
    assert_matches_numpy(Case("LayerNorm", "", shapes, "layer_norm_param { epsilon: 1e-5 }"), "CAFFE", precision)
    if width > 1:  # or else the gradient is all rounding
        assert_matches_numpy(Case("RMSNorm", "", shapes, "rms_norm_param { enable_weights: true }"), "CAFFE", precision)


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize(("inputs", "outputs"), [(16, 21), (13, 8), (3, 5)])
def test_products_on_padded_copies(gpu, monkeypatch, inputs, outputs, transpose, precision):
    monkeypatch.setattr(padded, "SMALLEST_SIDE", 1)
    block = f"inner_product_param {{ num_output: {outputs} transpose: {transpose} }}"
    case = Case("InnerProduct", "", {"x": (7, inputs)}, block)
    assert "padded copies" in case.net(precision).explain()
    assert_matches_numpy(case, "CAFFE", precision)


@pytest.mark.parametrize("token", [-1, 6, 2.5, np.nan])
def test_a_bad_token_is_named(gpu, token):
    case = Case("Embed", "", {"x": (4,)}, "embed_param { num_output: 8 input_dim: 6 }", values={"x": labels(6)})
    net = case.net("bf16")
    for _ in range(3):
        net.forward()
    with pytest.raises(caffelite.DataError, match=rf"layer 'op'.*index {token} is not a whole number from 0 to 5"):
        net.forward(x=np.array([0, 1, token, 5]))
    assert_close(net.forward(x=np.arange(4))["y"], net.params["op"][0].data[:4] + net.params["op"][1].data, 0.01)


def gpt(phase, keep=(), width=16, steps=7, **options):
    """Has each run that fuses: GPT-2's blocks with their gains, a TransformerBlock's without, and both norms."""
    sizes, gain = f"heads: 2 embed: {width}", "scale_param { axis: 2 bias_term: true }"
    block = f"transformer_block_param {{ {sizes} attn_dropout: 0 resid_dropout: 0 activation: GELU_BERT"
    table = f'param {{ name: "table" }} embed_param {{ input_dim: {VOCABULARY} num_output: {width} bias_term: false }}'
    head = f'param {{ name: "table" }} inner_product_param {{ num_output: {VOCABULARY} axis: 2 }}'
    text = (
        inputs(tokens=(3, steps), targets=(3, steps)),
        layer("embed", "Embed", "tokens", "embed", table),
        layer("h0", "PositionalEncoder", "embed", "h0", f"positional_encoder_param {{ embed: {width} }}"),
        layer("norm1", "LayerNorm", "h0", "norm1") + layer("gain1", "Scale", "norm1", "gain1", gain),
        layer("attn", "CausalSelfAttention", "gain1", "attn", f"causal_self_attention_param {{ {sizes} }}"),
        layer("h1", "Eltwise", "h0 attn", "h1"),
        layer("norm2", "LayerNorm", "h1", "norm2") + layer("gain2", "Scale", "norm2", "norm2", gain),
        layer("act", "GELU", "norm2", "act") + layer("h2", "Eltwise", "act h1", "h2"),
        layer("h3", "TransformerBlock", "h2", "h3", f"{block} }}"),
        layer("h4", "TransformerBlock", "h3", "h4", f"{block} normalization_type: RMS_NORM }}"),
        layer("norm3", "RMSNorm", "h4", "norm3", "rms_norm_param { enable_weights: true }"),
        layer("logits", "InnerProduct", "norm3", "logits", head),
        layer("loss", "SoftmaxWithLoss", "logits targets", "loss", "softmax_param { axis: 2 }") * (phase == TRAIN),
    )
    net = caffelite.Net.from_string("".join(text), phase, keep=keep, **options)
    for seed, blob in enumerate(blob for blobs in net.params.values() for blob in blobs):
        blob.data[...] = noise(*blob.shape, seed=seed) / (width**0.5 if len(blob.shape) > 1 else 2)
    net.blobs["tokens"].data[...] = tokens = labels(VOCABULARY)((3, steps))
    net.blobs["targets"].data[...] = np.roll(tokens, 1)
    return net


@pytest.fixture
def small_blobs_share(monkeypatch):
    monkeypatch.setattr(reuse, "SMALLEST_ON_GPU", 1)
    monkeypatch.setattr(operands, "SMALLEST_BORROWED", 1)


def test_what_fuses_in_a_transformer():
    assert {
        ("h0_h0_0_split", "norm1", "gain1", "attn/bottom0"),
        ("attn/slice", "attn/core"),
        ("h1", "h1_h1_0_split", "norm2", "gain2"),
        ("h4/mlp/sum", "norm3"),
        ("logits", "loss"),
    } <= set(runs(gpt(TRAIN)))
    assert [run for run in runs(gpt(TRAIN, keep=None)) if "core" in run[-1] or "h1" in run] == []


def test_a_training_step_is_one_cuda_graph(dry_gpu):
    sgd = caffelite.SGD(gpt(TRAIN, precision="bf16"), 0.1)
    for _ in range(3):
        sgd.step()
    assert (dry_gpu.counts["captures"], dry_gpu.counts["replays"]) == (1, 2)
    assert not {"join", "weighted_sum"} & dry_gpu.kernels


@pytest.mark.parametrize("keep", [(), ("h1", "gain1"), None], ids=str)
@pytest.mark.parametrize("phase", [TRAIN, TEST])
@pytest.mark.parametrize(
    ("mode", "precision", "tolerance"),
    [("cpu", "fp32", 1e-4), ("gpu", "fp64", 1e-10), ("gpu", "fp16", 0.02)],
    indirect=["mode"],
)
def test_a_fused_transformer_matches_numpy(mode, small_blobs_share, precision, tolerance, phase, keep):
    net, twin = gpt(phase, keep, precision=precision), on_numpy(gpt(phase, None, precision="fp64"))
    for each in net, net, net, twin:
        both_passes(each, phase)
    assert_same(net, twin, tolerance, keep or ())


def test_fused_attention_works_inside_the_projections_output(cudnn):
    net, twin = (gpt(TRAIN, width=64, steps=70, precision=precision) for precision in ("fp16", "fp64"))
    net.set_engine("attn", "CUDNN")
    assert net.plan.choices()[next(node for node in net.graph.nodes if node.name == "attn/core")].fusion
    for each in net, net, net, on_numpy(twin):
        both_passes(each, TRAIN)
    assert_same(net, twin, 0.02)


@pytest.mark.parametrize("engines", [("NUMPY", "DEFAULT"), ("DEFAULT", "NUMPY")], ids="-".join)
@pytest.mark.parametrize("name", ["loss", "attn/core", "gain2"])
def test_a_run_may_fuse_in_one_pass_only(mode, small_blobs_share, name, engines):
    net, twin = gpt(TRAIN), on_numpy(gpt(TRAIN, None, precision="fp64"))
    both_passes(net, TRAIN)  # what this saves is stale by the next
    for each in net, twin:
        each.blobs["tokens"].data[...] = 1 + np.arange(7)
        each.clear_param_diffs()
    for engine, run_pass in zip(engines, (net.forward_pass, net.backward_pass)):
        net.set_engine(name, engine)
        run_pass()
    both_passes(twin, TRAIN)
    assert_same(net, twin, 1e-4)


@settings(max_examples=10)
@given(data=st.data())
def test_training_survives_any_changes_of_engine(mode, small_blobs_share, data):
    net, twin = gpt(TRAIN, precision="fp64"), on_numpy(gpt(TRAIN, None, precision="fp64"))
    fused = st.sampled_from([name for run in runs(net) for name in run])
    engines = st.sampled_from(["DEFAULT", "NUMPY"])
    for each in (net, twin) * data.draw(st.integers(0, 1)):
        sgd = caffelite.SGD(each, 0.05, 0.9)
        for _ in range(3):
            sgd.step()
    for run_pass in ("forward_pass", "backward_pass") * 2:
        for name in data.draw(st.lists(fused, max_size=6)):
            net.set_engine(name, data.draw(engines))
        for each in net, twin:
            getattr(each, run_pass)()
    assert_same(net, twin, 1e-9)
