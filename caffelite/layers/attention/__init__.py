"""Attention, and the layers that transformers put around it. Names and settings follow MyCaffe's."""

from . import core, gelu, multihead, positional_encoder, rms_norm, transformer_block  # noqa: F401
