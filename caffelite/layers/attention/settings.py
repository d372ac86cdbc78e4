"""The settings that the attention layers share, and their checks."""

from dataclasses import dataclass

from ...errors import ModelError

_LARGEST = 2**28  # four times this still fits an InnerProduct's num_output


def check_sizes(settings: object, *names: str) -> None:
    for name in names:
        if (size := getattr(settings, name)) is not None and not 1 <= size <= _LARGEST:
            raise ValueError(f"{name} is {size}; it must be from 1 to {_LARGEST}")


def check_ratios(settings: object, *names: str) -> None:
    for name in names:
        if not 0 <= (ratio := getattr(settings, name)) < 1:
            raise ValueError(f"{name} is {ratio:g}; it must be at least 0 and below 1")


def check_length(steps: int, block_size: int | None) -> None:
    if block_size is not None and steps > block_size:
        raise ModelError(f"a sequence of {steps} steps is longer than its block_size, {block_size}")


@dataclass(frozen=True)
class AttentionSettings:
    heads: int = 6
    embed: int = 192
    block_size: int | None = None  # the most steps
    layers: int = 6  # in the whole model, which scales the first weights of the projections
    attn_dropout: float = 0.0
    resid_dropout: float = 0.0
    bias_term: bool = True
    enable_cuda_scaled_dot_product_attention: bool = False  # MyCaffe's choice of its own kernels, which changes nothing

    def __post_init__(self) -> None:
        check_sizes(self, "heads", "embed", "block_size", "layers")
        check_ratios(self, "attn_dropout", "resid_dropout")
        if self.embed % self.heads:
            raise ValueError(f"embed {self.embed} cannot be divided among {self.heads} heads")
