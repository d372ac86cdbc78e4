import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...errors import ModelError
from ...layer import register_layer
from ..base import Traits
from ..composite import CompositeLayer, Parts
from .multihead import Sublayers, WeightInit
from .settings import AttentionSettings, check_sizes


class BlockType(enum.Enum):
    CAUSAL_SELF_ATTENTION = enum.auto()
    ENCODER = enum.auto()
    DECODER = enum.auto()


class Activation(enum.Enum):
    RELU = enum.auto()
    GELU = enum.auto()
    GELU_BERT = enum.auto()
    SILU = enum.auto()


class Normalization(enum.Enum):
    LAYER_NORM = enum.auto()
    RMS_NORM = enum.auto()


_BOTTOMS = {
    BlockType.CAUSAL_SELF_ATTENTION: ((1,), "only x"),
    BlockType.ENCODER: ((1, 2), "x and an optional mask"),
    BlockType.DECODER: ((4,), "x, its mask, the encoder's output and that one's mask"),
}


@dataclass(frozen=True)
class TransformerBlockSettings(AttentionSettings):
    attn_dropout: float = 0.1
    resid_dropout: float = 0.1
    block_type: BlockType = BlockType.CAUSAL_SELF_ATTENTION
    activation: Activation = Activation.RELU
    normalization_type: Normalization = Normalization.LAYER_NORM
    normaliation: Normalization | None = None  # the same, as MyCaffe's files spell it
    hidden_dim: int = 0  # 0 is four times embed
    enable_ln_cuda_impl: bool = False  # changes nothing

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hidden_dim:
            check_sizes(self, "hidden_dim")


@register_layer("TransformerBlock", transformer_block_param=TransformerBlockSettings)
class TransformerBlockLayer(CompositeLayer):
    """x += attention(norm(x)); in a decoder, x += attention(norm(x), encoder's output); then x += mlp(norm(x))."""

    traits = Traits(bottoms=(1, 4), tops=(1, 1))

    def expand(self, parts: Parts, bottom: Sequence[str]) -> None:
        settings, kind, x = self.settings, self.settings.block_type, bottom[0]
        counts, wanted = _BOTTOMS[kind]
        if len(bottom) not in counts:
            raise ModelError(f"has {len(bottom)} bottoms; with block_type {kind.name} it takes {wanted}")
        causal = kind is BlockType.CAUSAL_SELF_ATTENTION
        init = WeightInit.GPT if causal else WeightInit.ENCODER_DECODER
        attn, cross, mlp = (Sublayers(parts.within(name), settings, init) for name in ("attn", "cross", "mlp"))

        normal = self._normalised(attn.parts, x)
        if causal:  # MyCaffe's block does not hand bias_term on to this one
            y = replace(attn, settings=replace(settings, bias_term=True)).causal(normal)
        else:
            y = attn.multihead(normal, normal, normal, *bottom[1:2])
        x = attn.parts.add("sum", "Eltwise", x, y)
        if kind is BlockType.DECODER:
            y = cross.multihead(self._normalised(cross.parts, x), bottom[2], bottom[2], bottom[3])
            x = cross.parts.add("sum", "Eltwise", x, y)
        y = mlp.linear("fc", self._normalised(mlp.parts, x), settings.hidden_dim or 4 * settings.embed)
        mlp.parts.add("sum", "Eltwise", x, mlp.output("proj", self._activated(mlp.parts, y)))

    def _normalised(self, parts: Parts, x: str) -> str:
        is_rms = (self.settings.normaliation or self.settings.normalization_type) is Normalization.RMS_NORM
        return parts.add("norm", "RMSNorm" if is_rms else "LayerNorm", x)

    def _activated(self, parts: Parts, x: str) -> str:
        activation = self.settings.activation
        if activation in (Activation.RELU, Activation.SILU):
            return parts.add("act", "ReLU" if activation is Activation.RELU else "Swish", x)
        return parts.add("act", "GELU", x, gelu_param={"enable_bert_version": activation is Activation.GELU_BERT})
