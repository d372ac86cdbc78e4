"""Attention between queries, keys and values that have been projected already."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ... import ops
from ...blob import Value
from ...devices.formats import FLOAT64, Array, Shape
from ...devices.mode import gpu_mode
from ...errors import ModelError, OutOfMemoryError
from ...layer import Blobs, register_layer
from ...process.randomness import MASK_BITS, mask_bits, mask_count
from ...proto import caffe_pb2
from ..base import ArrayLayer, Traits
from ..softmax import softmax
from .settings import check_length, check_ratios, check_sizes

_COPIES_OF_SCORES = 5  # that a backward pass holds at once


@dataclass(frozen=True)
class ScaledDotProductAttentionSettings:
    heads: int = 1
    causal: bool = False
    attn_dropout: float = 0.0
    block_size: int | None = None

    def __post_init__(self) -> None:
        check_sizes(self, "heads", "block_size")
        check_ratios(self, "attn_dropout")


def _mask_axes(given: Shape, scores: Shape) -> Shape:
    axes = given[:1] + (1,) * (4 - len(given)) + given[1:]
    if not (2 <= len(given) <= 4 and axes[3] == scores[3] and all(a in (1, b) for a, b in zip(axes, scores))):
        batch, heads, queries, keys = scores
        raise ModelError(
            f"its mask has shape {given}; it must be {batch, keys}, {batch, queries, keys} or "
            f"{batch, heads, queries, keys}, where any size but the last may be 1"
        )
    return axes


@register_layer("ScaledDotProductAttention", scaled_dot_product_attention_param=ScaledDotProductAttentionSettings)
class ScaledDotProductAttentionLayer(ArrayLayer):
    """y = softmax(q k' / sqrt(depth)) v for each head, over the keys that the mask, a fourth bottom, leaves."""

    traits = Traits(bottoms=(3, 4), tops=(1, 1), backward_reads="both", labels=(3,))

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        ratio, self._dropout = self.settings.attn_dropout, None
        if ratio and self.phase == caffe_pb2.TRAIN:
            self._dropout = ops.Dropout(round(ratio * 2**MASK_BITS), 1 / (1 - ratio))
            self.carried_values = [mask_count()]
        self.saved_values = [Value(self.blobs.element), *[Value(FLOAT64, (1,))] * bool(self._dropout)]

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        (q, k, v), heads = (blob.shape for blob in bottom[:3]), self.settings.heads
        if len(q) != 3 or len(k) != 3 or k != v or q[::2] != k[::2] or not all(k[1:]):
            raise ModelError(
                "needs queries of shape (batch, steps, embed), and keys and values of one shape that differs from "
                f"that at most in its steps and has some, not {q}, {k} and {v}"
            )
        if q[2] % heads:
            raise ModelError(f"the last axis of shape {q} cannot be divided among {heads} heads")
        check_length(max(q[1], k[1]), self.settings.block_size)
        scores = q[0], heads, q[1], k[1]
        mask = _mask_axes(bottom[3].shape, scores) if bottom[3:] else None
        self._op = ops.Attention(*scores, q[2] // heads, self.settings.causal, mask, self._dropout)
        if not gpu_mode():  # there the engine decides how much memory the scores take
            self._check_room()
        self.save_for_backward(scores[:3])
        top[0].reshape(q)

    def _check_room(self) -> None:
        """As one request, which the system refuses at once. It would grant the copies singly, and then run out."""
        size = _COPIES_OF_SCORES * math.prod(self._op.scores) * self.blobs.element.size
        try:
            self.xp.empty(size, np.uint8)
        except (MemoryError, ValueError):
            raise OutOfMemoryError(self._op.too_long(size)) from None

    def make_up_indices(self, position: int, array: Array, image: Shape, random: Any) -> None:
        array[...] = random.random(array.shape) < 0.75

    def _probabilities(self, bottom: Blobs, log_sums: Blobs = ()) -> Array:
        self._check_room()
        xp, op = self.xp, self._op
        scores = op.by_head(bottom[0].data * op.depth**-0.5) @ op.by_head(bottom[1].data).swapaxes(2, 3)
        hidden = bottom[3].data.reshape(op.mask) == 0 if op.mask else xp.zeros(1, bool)
        if op.causal:
            hidden = hidden | (xp.arange(op.keys) > xp.arange(op.queries)[:, None])
        scores = xp.where(hidden, scores.dtype.type(-np.inf), scores)
        shares = softmax(xp, scores.reshape(-1, op.keys)).reshape(op.scores)
        for saved in log_sums:
            saved.data[...] = op.log_sums(xp, scores, shares)
        return xp.where(hidden, shares.dtype.type(0), shares)  # a row with nothing to see is NaN until now

    def _dropped(self, values: Array, numbers: Blobs) -> Array:
        if not self._dropout:
            return values
        stays = mask_bits(self.xp, numbers[0].data, values.size).reshape(values.shape) >= self._dropout.threshold
        return values * stays * self._dropout.factor

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        for count in self.carried:
            count.data[...] += 1
            for saved in self.saved[1:]:
                saved.data[...] = count.data
        by_head, shares = self._op.by_head, self._probabilities(bottom, self.saved[:1])
        by_head(top[0].data)[...] = self._dropped(shares, self.carried) @ by_head(bottom[2].data)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        by_head, shares = self._op.by_head, self._probabilities(bottom)
        (q, k, v), dy = (by_head(blob.data) for blob in bottom[:3]), by_head(top[0].diff)
        by_head(bottom[2].diff)[...] = self._dropped(shares, self.saved[1:]).swapaxes(2, 3) @ dy
        of_scores = self._dropped(dy @ v.swapaxes(2, 3), self.saved[1:])
        of_scores -= (of_scores * shares).sum(axis=3, keepdims=True)
        of_scores *= shares * self._op.depth**-0.5
        by_head(bottom[0].diff)[...] = of_scores @ k
        by_head(bottom[1].diff)[...] = of_scores.swapaxes(2, 3) @ q

    def op(self) -> ops.Op:
        return self._op

    def flops(self, bottom: Blobs, top: Blobs) -> int:
        return math.prod(self._op.scores) * (4 * self._op.depth + 5)

    def onnx(self, *bottom: Any) -> Any:
        op = self._op
        if op.dropout:
            raise ModelError("cannot be exported: it drops values at random; export a net in the TEST phase")
        q, k, v = (x.reshape(0, 0, op.heads, op.depth) for x in bottom[:3])
        scores = (q * op.depth**-0.5).transpose(0, 2, 1, 3) @ k.transpose(0, 2, 3, 1)
        if op.mask or op.causal:
            seen: Any = bottom[3].reshape(None, *op.mask[1:]).op("Abs").op("Sign") if op.mask else 1.0
            if op.causal:
                seen = scores.builder.full([op.queries, op.keys], 1.0).op("Trilu", upper=0) * seen
            shares = (seen > 0.0).op("Where", scores, np.finfo(np.float32).min).op("Softmax", axis=-1) * seen
        else:
            shares = scores.op("Softmax", axis=-1)
        return (shares @ v.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3).reshape(0, 0, op.heads * op.depth)
