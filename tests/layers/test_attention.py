"""The attention layers against PyTorch, on every engine, and their errors."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import caffelite

from ..nets import assert_close, build, inputs, layer, noise, on_numpy
from .attention_cases import ATTENTION_CASES, COMPOSITE_CASES, CROSS, SEQUENCE, core, multihead, transformer
from .case import Case


def in_pytorch(torch, kind, settings, bottom, weights):
    functional, weights = torch.nn.functional, iter(weights)

    def linear(x):
        return functional.linear(x, next(weights), next(weights) if settings.bias_term else None)

    def attend(q, k, v, mask=None, causal=False):
        q, k, v = (x.unflatten(2, (settings.heads, -1)).transpose(1, 2) for x in (q, k, v))
        seen = torch.ones(q.shape[2], k.shape[2], dtype=bool)
        seen = seen.tril() if causal else seen
        if mask is not None:
            seen = seen & (mask != 0)[(slice(None), *[None] * (4 - mask.ndim))]
        return functional.scaled_dot_product_attention(q, k, v, seen).transpose(1, 2).flatten(2)

    def multi(q, k, v, mask=None):
        return linear(attend(linear(q), linear(k), linear(v), mask))

    def causal(x):
        return linear(attend(*linear(x).chunk(3, 2), causal=True))

    def norm(x):
        if settings.normalization_type.name == "RMS_NORM":
            return functional.rms_norm(x, x.shape[2:], eps=1e-5)
        return functional.layer_norm(x, x.shape[2:], eps=1e-10)

    def gelu(x, bert):
        return functional.gelu(x, approximate="tanh" if bert else "none")

    def block(x, mask=None, memory=None, memory_mask=None):
        x = x + (causal(norm(x)) if "CAUSAL" in settings.block_type.name else multi(*[norm(x)] * 3, mask))
        x = x if memory is None else x + multi(norm(x), memory, memory, memory_mask)
        name, h = settings.activation.name, linear(norm(x))
        return x + linear(gelu(h, "BERT" in name) if "GELU" in name else getattr(functional, name.lower())(h))

    def rms(x):
        row, gain = x.shape[settings.axis or 2 :], next(weights, None)
        return functional.rms_norm(x, row, None if gain is None else gain.reshape(row), settings.epsilon)

    def positions(x):
        _, steps, embed = x.shape
        waves = [[(math.sin, math.cos)[i % 2](t / 1e4 ** (2 * i / embed)) for i in range(embed)] for t in range(steps)]
        return x * embed**0.5 + torch.tensor(waves, dtype=x.dtype)

    return {
        "GELU": lambda x: gelu(x, settings.enable_bert_version),
        "RMSNorm": rms,
        "PositionalEncoder": positions,
        "ScaledDotProductAttention": lambda *given: attend(*given, causal=settings.causal),
        "MultiheadAttention": multi,
        "CausalSelfAttention": causal,
        "TransformerBlock": block,
    }[kind](*bottom)


def both_passes(case, net):
    """The top, then the gradients of the bottoms that have one and of the parameters."""
    y = net.forward(**case.inputs())[case.tops].copy()
    diffs = net.backward(**{case.tops: noise(*y.shape, seed=20)})
    return [y, *(diffs[name] for name in case.shapes if name not in case.fixed), *(b.diff for b in parameters(net))]


def parameters(net):
    return net.params.get("op", ())


def assert_all_close(got, want, tolerance):
    """On one scale, because the gradient of the keys' bias is zero but for rounding."""
    for ours, theirs in zip(got, want, strict=True):
        assert_close(ours, theirs, tolerance, scale=max(np.abs(each).max() for each in want))


@pytest.mark.parametrize("case", [c for c in ATTENTION_CASES + COMPOSITE_CASES if c.name != "dropout"], ids=str)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp64", 1e-11), ("fp32", 1e-4)])
def test_values_and_gradients_match_pytorch(mode, case, precision, tolerance):
    torch = pytest.importorskip("torch")
    net = case.net(precision)
    bottom = {name: torch.tensor(x, dtype=torch.float64, requires_grad=True) for name, x in case.inputs().items()}
    weights = [torch.tensor(blob.data, dtype=torch.float64, requires_grad=True) for blob in parameters(net)]
    y = in_pytorch(torch, case.kind, net.layer_dict["op"].settings, bottom.values(), weights)
    sources = [x for name, x in bottom.items() if name not in case.fixed] + weights
    gradients = torch.autograd.grad(y, sources, torch.tensor(noise(*y.shape, seed=20)).double())
    assert_all_close(both_passes(case, net), [each.detach().numpy() for each in (y, *gradients)], tolerance)


@pytest.mark.parametrize("case", COMPOSITE_CASES, ids=str)
def test_composites_match_finite_differences(mode, case):
    net = case.net("fp64")
    for blob in parameters(net):
        blob.data[...] *= 0.3
    assert caffelite.check_gradients(net, samples=4, step=1e-5) < 1e-6


@pytest.mark.parametrize("case", COMPOSITE_CASES, ids=str)
def test_composites_export(case, tmp_path, caplog):
    pytest.importorskip("onnxruntime")
    from ..export.running import assert_agree, exported

    net = case.net("fp32")
    for blob in parameters(net):
        blob.data[...] *= 0.3
    _, run = exported(net, tmp_path)
    assert "differs" not in caplog.text
    assert_agree(net, run, **case.inputs())


@given(*[st.integers(1, most) for most in (3, 3, 70, 70, 40)], st.booleans(), st.booleans())
def test_numba_matches_the_plain_maths_at_any_shape(batch, heads, queries, keys, depth, causal, masked):
    shapes = {"q": (batch, queries, heads * depth)} | dict.fromkeys("kv", (batch, keys, heads * depth))
    shapes |= {"mask": (batch, queries, keys)} if masked else {}
    case = core("any", shapes, f"heads: {heads} causal: {causal}")
    net = case.net("fp32")
    assert net.engines["op"] == "NUMBA"
    assert_all_close(both_passes(case, net), both_passes(case, on_numpy(case.net("fp64"))), 1e-5)


@pytest.mark.parametrize("plain", [False, True])
def test_a_fully_masked_row_gives_zeros(mode, plain):
    case = core("masked", CROSS | {"mask": (2, 3, 5)}, "heads: 2")
    net = case.net("fp32")
    y, dq, *others = both_passes(case, on_numpy(net) if plain else net)
    assert not y[0, 0].any() and not dq[0, 0].any() and y[1].all()
    assert all(np.isfinite(each).all() for each in others)


def test_dropout_keeps_the_mean_and_draws_anew(mode):
    net = core("dropout", dict.fromkeys("qkv", (4, 64, 1)), "attn_dropout: 0.5").net("fp32")
    ones = np.ones((4, 64, 1))
    first, second = (net.forward(q=ones, k=ones, v=ones)["y"].copy() for _ in range(2))
    assert abs(first.mean() - 1) < 0.05 and abs(first.std() - 1 / 8) < 0.04 and (first != second).any()


def test_the_gpus_kernel_binds_without_a_gpu(dry_gpu):
    case = core("dropout", CROSS | {"mask": (2, 5)}, "heads: 2 attn_dropout: 0.25 causal: true")
    both_passes(case, case.net("bf16"))
    assert {"attention_shares", "attention_slopes"} <= dry_gpu.kernels


def test_mycaffes_spelling_of_normalization_type():
    assert transformer("", SEQUENCE, "normaliation: RMS_NORM").net("fp32").layer_dict["op/mlp/norm"].type == "RMSNorm"


def test_gelu_of_huge_values(mode):
    for bert in "true", "false":
        net = build(inputs(x=(2,)), layer("op", "GELU", "x", "y", f"gelu_param {{ enable_bert_version: {bert} }}"))
        assert net.forward(x=np.array([-(2.0**100), 2.0**100]))["y"].tolist() == [0, 2.0**100]
        assert net.backward(y=np.ones(2))["x"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (multihead("", CROSS | {"mask": (2, 3)}), r"its mask has shape \(2, 3\); it must be \(2, 5\), \(2, 3, 5\) or"),
        (multihead("", CROSS | {"v": (2, 4, 8)}), r"not \(2, 3, 8\), \(2, 5, 8\) and \(2, 4, 8\)"),
        (multihead("", SEQUENCE), "has 1 bottoms; it takes 3 to 4"),
        (multihead("", CROSS, "attn_dropout: 1"), "attn_dropout is 1; it must be"),
        (multihead("", CROSS, "layers: 0"), "layers is 0; it must be from 1"),
        (core("", CROSS, "heads: 3"), "cannot be divided among 3 heads"),
        (transformer("", SEQUENCE, "block_size: 4"), "5 steps is longer than its block_size, 4"),
        (transformer("", SEQUENCE, "block_type: DECODER"), "with block_type DECODER it takes x, its mask"),
        (transformer("", {"x": (2, 5, 6)}), r"not \(2, 5, 6\), \(2, 5, 8\)"),
        (Case("CausalSelfAttention", "", SEQUENCE, "causal_self_attention_param { embed: 8 }"), "among 6 heads"),
        (Case("CausalSelfAttention", "", SEQUENCE, "param {} " * 5), "has 5 `param` blocks but 4 parameters"),
        (Case("PositionalEncoder", "", SEQUENCE), r"\(batch, steps, 192\), not \(2, 5, 8\)"),
    ],
)
def test_bad_layers_are_named(case, message):
    with pytest.raises(caffelite.ModelError, match=rf"layer 'op' \({case.kind}\).*{message}"):
        case.net("fp32")


@pytest.mark.parametrize("plain", [False, True])
def test_a_sequence_too_long_for_memory_is_refused_and_the_net_goes_on(mode, plain):
    """The plain maths gets only the core, since it would be slow to run a block's first layers on so many steps."""
    case = core("", dict.fromkeys("qkv", (2, 5, 8)), "heads: 2") if plain else transformer("", SEQUENCE)
    net = on_numpy(case.net("fp32")) if plain else case.net("fp32")
    before = net.forward()["y"].copy()
    for name in case.shapes:
        net.blobs[name].reshape(1, 4_000_000, 8)
    with pytest.raises(MemoryError, match=r"layer 'op'.*too long for memory.*\(1, 2, 4000000, 4000000\)"):
        net.forward()
    for name in case.shapes:
        net.blobs[name].reshape(2, 5, 8)
    assert_close(net.forward(**case.inputs())["y"], before)
