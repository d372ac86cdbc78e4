"""Recurrent layers and transformers."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ..devices.formats import Array, Shape
from .base import Op
from .scores import Labels
from .values import Dropout


@dataclass(frozen=True)
class Recurrent(Op):
    """An LSTM, or a tanh RNN with its output layer. The bottoms are x, then any markers, static input and first states.

    Saves the gates before their activations, as (steps, streams, gates * width), and the states, the hidden one first,
    as (states, steps + 1, streams, width). With markers it carries the last states, unless they are `exposed`.
    """

    lstm: bool
    steps: int
    streams: int
    inputs: int
    width: int
    static_inputs: int | None
    marked: bool  # without markers, each stream is one sequence that starts from zeros
    exposed: bool
    bias_at: int  # among the parameters. The weights for x are first, the static ones third, and the output's last.
    recurrent_at: int
    clip: float  # a bound on the gates' gradients, which may be infinite


@dataclass(frozen=True)
class Attention(Op):
    """softmax(q k' / sqrt(depth)) v for each head. A query that sees no key gives zeros.

    The bottoms are q, k and v, as (batch, steps, heads * depth), and any mask. Saves log(sum(exp(scores))) for each
    query, which is BLIND if it sees no key, and then whatever a Dropout would.
    """

    BLIND: ClassVar[float] = 1e30  # so large that exp(score - BLIND) is 0

    batch: int
    heads: int
    queries: int
    keys: int
    depth: int
    causal: bool  # query i sees the keys up to i
    mask: Shape | None  # four axes that broadcast to the scores; 0 hides a key
    dropout: Dropout | None  # on the probabilities
    packed: bool = False  # q, k and v lie side by side in one bottom

    @property
    def scores(self) -> Shape:
        return self.batch, self.heads, self.queries, self.keys

    def by_head(self, values: Array) -> Array:
        """A view of q, k, v or the top as (batch, heads, steps, depth)."""
        return values.reshape(self.batch, -1, self.heads, self.depth).transpose(0, 2, 1, 3)

    def log_sums(self, xp: Any, scores: Array, shares: Array) -> Array:
        """From the scores, which are -inf where hidden, and their softmax."""
        largest = scores.max(axis=3)
        return xp.where(largest == -np.inf, self.BLIND, largest - xp.log(shares.max(axis=3)))

    def too_long(self, size: int) -> str:
        return (
            f"the sequence is too long for memory: scores of shape {self.scores}, which is (batch, heads, queries, "
            f"keys), need {size / 2**30:,.0f} GiB; use shorter sequences or a smaller batch"
        )


@dataclass(frozen=True)
class RowNorm(Op):
    """Each row over its root mean square, times any gain. One that `centres` the rows first saves 1 / deviation.

    A fusion's tops are y, the rows, and with `fork` the rows as a later layer has them, whose diff backward adds.
    """

    rows: int
    width: int
    epsilon: float
    centres: bool
    add: bool = False  # the rows are the sum of two bottoms
    fork: bool = False
    scale: bool = False  # a gain and any bias are in the operands' part of that name

    @property
    def backward_reads_top(self) -> bool:
        return self.centres and not self.scale


@dataclass(frozen=True)
class Embed(Op):
    """Each index picks a row of the weights, to which any bias is added."""

    indices: Labels
    width: int


@dataclass(frozen=True)
class Positions(Op):
    """PositionalEncoder's factor and waves, on (batch, steps, embed)."""

    shape: Shape
