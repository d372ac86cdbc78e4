"""Attention with its projections."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...layer import register_layer
from ..base import Traits
from ..composite import CompositeLayer, Parts
from .settings import AttentionSettings

_GPT_DEVIATION = 0.02


class WeightInit(enum.Enum):
    GPT = enum.auto()
    ENCODER_DECODER = enum.auto()


@dataclass(frozen=True)
class MultiheadAttentionSettings(AttentionSettings):
    weight_init: WeightInit = WeightInit.ENCODER_DECODER


@dataclass(frozen=True)
class Sublayers:
    """Adds the runs of parts that attention layers and transformer blocks are made of. Each method returns a top."""

    parts: Parts
    settings: AttentionSettings
    init: WeightInit

    def linear(self, name: str, x: str, outputs: int, deviation: float = _GPT_DEVIATION) -> str:
        fields: dict[str, Any] = {"num_output": outputs, "axis": 2, "bias_term": self.settings.bias_term}
        if self.init is WeightInit.GPT:
            fields["weight_filler"] = {"type": "gaussian", "std": deviation}
        else:
            fields["weight_filler"] = fields["bias_filler"] = {"type": "xavier"}
        return self.parts.add(name, "InnerProduct", x, parameters=1 + fields["bias_term"], inner_product_param=fields)

    def output(self, name: str, x: str) -> str:
        """Every layer adds two of these to the residual stream, so they start smaller."""
        y = self.linear(name, x, self.settings.embed, _GPT_DEVIATION / math.sqrt(2 * self.settings.layers))
        ratio = self.settings.resid_dropout
        return self.parts.add("dropout", "Dropout", y, dropout_param={"dropout_ratio": ratio}) if ratio else y

    def _attend(self, *bottom: str, causal: bool) -> str:
        fields = {name: getattr(self.settings, name) for name in ("heads", "attn_dropout", "block_size")}
        block: dict[str, Any] = {"scaled_dot_product_attention_param": fields | {"causal": causal}}
        return self.output("c_proj", self.parts.add("core", "ScaledDotProductAttention", *bottom, leads=True, **block))

    def multihead(self, *bottom: str) -> str:
        projected = [self.linear(f"c_attn{role}", x, self.settings.embed) for role, x in zip("QKV", bottom)]
        return self._attend(*projected, *bottom[3:], causal=False)

    def causal(self, x: str) -> str:
        packed = self.linear("c_attn", x, 3 * self.settings.embed)
        return self._attend(*self.parts.split("slice", packed, 2, "qkv"), causal=True)


@register_layer("MultiheadAttention", multihead_attention_param=MultiheadAttentionSettings)
class MultiheadAttentionLayer(CompositeLayer):
    """From queries, keys, values and an optional mask. Each of the three has a projection, and so has the result."""

    traits = Traits(bottoms=(3, 4), tops=(1, 1))

    def expand(self, parts: Parts, bottom: Sequence[str]) -> None:
        Sublayers(parts, self.settings, self.settings.weight_init).multihead(*bottom)


@register_layer("CausalSelfAttention", causal_self_attention_param=AttentionSettings)
class CausalSelfAttentionLayer(CompositeLayer):
    """Each step attends to itself and those before it. One projection gives the queries, keys and values."""

    traits = Traits(bottoms=(1, 1), tops=(1, 1))

    def expand(self, parts: Parts, bottom: Sequence[str]) -> None:
        Sublayers(parts, self.settings, WeightInit.GPT).causal(bottom[0])
