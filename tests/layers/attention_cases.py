"""Cases for attention. A composite's own case is not in CASES, whose tests look at one node."""

import numpy as np

import caffelite

from .case import Case

SEQUENCE = {"x": (2, 5, 8)}
CROSS = {"q": (2, 3, 8), "k": (2, 5, 8), "v": (2, 5, 8)}


def mask(shape):
    """The first row hides every key."""
    values = (np.random.default_rng(2).random(shape) < 0.7).astype(np.float32)
    values.reshape(-1, shape[-1])[0] = 0
    return values


def masked(kind, block, name, shapes, settings, **options):
    masks = tuple(name for name in shapes if "mask" in name)
    values = dict.fromkeys(masks, mask)
    return Case(kind, name, shapes, f"{block}_param {{ {settings} }}", values=values, fixed=masks, **options)


def core(*arguments, **options):
    return masked("ScaledDotProductAttention", "scaled_dot_product_attention", *arguments, **options)


def composite(kind, block, name, shapes, settings="", **options):
    return masked(kind, block, name, shapes, f"heads: 2 embed: 8 {settings}", phase=caffelite.TEST, **options)


def multihead(*arguments):
    return composite("MultiheadAttention", "multihead_attention", *arguments)


def transformer(*arguments):
    return composite("TransformerBlock", "transformer_block", *arguments)


ATTENTION_CASES = [
    Case("GELU", "exact", {"x": (2, 3, 7)}),
    Case("GELU", "bert-in-place", {"x": (3, 9)}, "gelu_param { enable_bert_version: true }", "x"),
    Case("RMSNorm", "sequence", {"x": (2, 3, 7)}),
    Case("RMSNorm", "gain", {"x": (2, 3, 4)}, "rms_norm_param { axis: 1 epsilon: 0.5 enable_weights: true }"),
    Case("PositionalEncoder", "odd", {"x": (2, 6, 7)}, "positional_encoder_param { embed: 7 block_size: 6 }"),
    Case("PositionalEncoder", "in-place", SEQUENCE, "positional_encoder_param { embed: 8 }", "x"),
    core("cross", CROSS, "heads: 2"),
    core("causal", dict.fromkeys("qkv", (2, 53, 18)), "heads: 3 causal: true"),
    core("aligned", dict.fromkeys("qkv", (3, 9, 16)) | {"mask": (3, 9)}, "heads: 2 causal: true"),
    core("padding", CROSS | {"mask": (2, 5)}, "heads: 4"),
    core("causal-masked", CROSS | {"mask": (2, 3, 5)}, "causal: true"),
    core("mask-by-head", CROSS | {"mask": (1, 2, 3, 5)}, "heads: 2"),
    core("dropout", CROSS | {"mask": (2, 1, 5)}, "heads: 2 attn_dropout: 0.25"),
]
DECODER = SEQUENCE | {"mask": (2, 5, 5), "memory": (2, 3, 8), "memory_mask": (2, 1, 3)}
COMPOSITE_CASES = [
    multihead("cross", CROSS | {"mask": (2, 1, 5)}),
    multihead("bare", CROSS | {"k": (2, 5, 6)}, "bias_term: false weight_init: GPT"),
    composite("CausalSelfAttention", "causal_self_attention", "plain", SEQUENCE, "block_size: 5"),
    transformer("causal", SEQUENCE, "activation: GELU_BERT"),
    transformer("encoder", SEQUENCE | {"mask": (2, 5)}, "block_type: ENCODER activation: GELU hidden_dim: 5"),
    transformer("rms", SEQUENCE, "block_type: ENCODER activation: SILU normalization_type: RMS_NORM bias_term: false"),
    transformer("decoder", DECODER, "block_type: DECODER"),
]
