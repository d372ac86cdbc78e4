"""The plain maths of pooling, on arrays of shape (num, channels, height, width)."""

from typing import Any

import numpy as np

from ..devices.formats import Array, Shape
from ..errors import ModelError
from ..ops import Window
from ..process.randomness import generator
from .windows import taps

_NO_WINNER = -1
_MOST_OVERHANG = 256  # a window's work grows with its area, however little of it lies on the image


def pooling_window(sizes: Shape, kernel: Shape, pad: Shape, stride: Shape, round_up: bool = True) -> Window:
    if any(margin >= size for margin, size in zip(pad, kernel)):
        raise ModelError(f"pad {pad} must be smaller than the kernel {kernel}")

    def output_size(size: int, span: int, margin: int, step: int) -> int:
        output = (size + 2 * margin - span + (step - 1) * round_up) // step + 1
        # Caffe drops a last window that starts beyond the image, but only if either axis is padded.
        return output - 1 if any(pad) and (output - 1) * step >= size + margin else output

    output = tuple(map(output_size, sizes, kernel, pad, stride))
    if min(output) < 1:
        raise ModelError(f"kernel {kernel} is larger than the input {sizes} with pad {pad}")
    if any(span > size + _MOST_OVERHANG for span, size in zip(kernel, sizes)):
        raise ModelError(f"kernel {kernel} exceeds the input {sizes} by more than the limit of {_MOST_OVERHANG}")
    return Window(sizes, output, kernel, pad, stride, (1, 1))


class Pooler:
    """`method` is MAX, AVE, STOCHASTIC (one value, drawn in proportion to its size) or WEIGHTED (that draw's mean).

    MAX and STOCHASTIC have winners: each output's position within its window.
    """

    def __init__(self, xp: Any, method: str, window: Window) -> None:
        self.xp, self.method, self.window = xp, method, window
        self._covers_plane = window.output == (1, 1) and window.kernel == window.input and not any(window.pad)

    def forward(self, x: Array, y: Array, wants_winners: bool) -> Array | None:
        if self.method == "STOCHASTIC":
            return self._draw(x, y)
        if self.method == "MAX":
            y[...] = self._reduce(x, self.xp.maximum, np.finfo(y.dtype).min)
            return self._winners(x, y) if wants_winners else None
        totals = self._reduce(x, self.xp.add, 0)
        y[...] = totals / self.areas() if self.method == "AVE" else self._over(self._sum_of_squares(x), totals)
        return None

    def backward(self, dy: Array, dx: Array, winners: Array | None, x: Array | None) -> None:
        """Add to dx. Only WEIGHTED needs x."""
        xp = self.xp
        if self.method == "AVE":
            dy = dy / self.areas()
        elif self.method == "WEIGHTED":
            totals = self._reduce(x, xp.add, 0)
            y, dy = self._over(self._sum_of_squares(x), totals), self._over(dy, totals)
            for _, outputs, inputs in taps(self.window):
                dx[inputs] += dy[outputs] * (2 * x[inputs] - y[outputs])  # type: ignore[index]
            return
        if self._covers_plane:
            dx += dy if winners is None else xp.where(winners == xp.arange(dx[0, 0].size).reshape(dx.shape[2:]), dy, 0)
            return
        for tap, outputs, inputs in taps(self.window):
            dx[inputs] += dy[outputs] if winners is None else xp.where(winners[outputs] == tap, dy[outputs], 0)

    def plane_positions(self, winners: Array) -> Array:
        (rows, columns), kernel_width = self._starts(), self.window.kernel[1]
        positions = (rows[:, None] + winners // kernel_width) * self.window.input[1] + columns + winners % kernel_width
        return self.xp.where(winners == _NO_WINNER, _NO_WINNER, positions)

    def _reduce(self, x: Array, combine: Any, start: float) -> Array:
        y = self.xp.full((*x.shape[:2], *self.window.output), start, x.dtype)
        if self._covers_plane:
            return combine(y, (x.max if combine is self.xp.maximum else x.sum)(axis=(2, 3), keepdims=True))
        for _, outputs, inputs in taps(self.window):
            combine(y[outputs], x[inputs], out=y[outputs])
        return y

    def _sum_of_squares(self, x: Array) -> Array:
        return self._reduce(x * x, self.xp.add, 0)

    def _over(self, values: Array, totals: Array) -> Array:
        return self.xp.where(totals > 0, values / totals, 0)

    def _draw(self, x: Array, y: Array) -> Array:
        xp = self.xp
        thresholds = self._reduce(x, xp.add, 0) * xp.asarray(generator().random(y.shape), y.dtype)
        winners, so_far = xp.full(y.shape, _NO_WINNER, np.int32), xp.zeros_like(y)
        y[...] = 0
        for tap, outputs, inputs in taps(self.window):
            so_far[outputs] += x[inputs]
            wins = (winners[outputs] == _NO_WINNER) & (so_far[outputs] >= thresholds[outputs])
            winners[outputs], y[outputs] = xp.where(wins, tap, winners[outputs]), xp.where(wins, x[inputs], y[outputs])
        return winners

    def _winners(self, x: Array, y: Array) -> Array:
        """The first position in each window that holds its maximum."""
        if self._covers_plane:
            return x.reshape(*y.shape[:2], -1).argmax(axis=2).reshape(y.shape)
        winners = self.xp.full(y.shape, _NO_WINNER, np.int32)
        for tap, outputs, inputs in reversed(list(taps(self.window))):
            winners[outputs] = self.xp.where(x[inputs] == y[outputs], tap, winners[outputs])
        return winners

    def _starts(self) -> list[Array]:
        window = self.window
        return [self.xp.arange(n) * step - pad for n, step, pad in zip(window.output, window.stride, window.pad)]

    def areas(self) -> Array:
        axes = zip(self._starts(), self.window.input, self.window.kernel, self.window.pad)
        heights, widths = ((size + pad - starts).clip(1, kernel) for starts, size, kernel, pad in axes)
        return (heights[:, None] * widths).astype(np.float32)
