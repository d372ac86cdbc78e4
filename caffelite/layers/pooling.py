from collections.abc import Sequence

import numpy as np

from .. import ops
from ..devices.formats import Array, Shape
from ..errors import ModelError
from ..layer import Blobs, register_layer
from ..proto.schema import enum_name
from .base import BuiltinLayer, Traits
from .windows import per_axis, taps

_NO_WINNER = -1


@register_layer("Pooling")
class PoolingLayer(BuiltinLayer):
    """The MAX or the AVE of each window. A second top takes the position in its plane of each maximum.

    The output size rounds up. An average counts padding, but not what hangs over the padding's end.
    """

    _traits = Traits(bottoms=(1, 1), tops=(1, 2), backward_reads="neither", tops_with_gradient=1)
    _settings_field = "pooling_param"

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        method, whole = enum_name(self._settings, "pool"), self._settings.global_pooling
        if method == "STOCHASTIC":
            raise ModelError("STOCHASTIC pooling is not supported yet")
        self._is_max, self._has_mask = method == "MAX", len(top) == 2
        if self._has_mask and not self._is_max:
            raise ModelError("only MAX pooling has a second top")
        self._pad, self._stride = self._pair("pad", 0), self._pair("stride", 1)
        self._kernel = self._pair("kernel_size", 0 if whole else None)
        if whole and (any(self._kernel) or any(self._pad) or self._stride != (1, 1)):
            raise ModelError("global_pooling takes no kernel size, pad or stride")
        if not whole and any(pad >= size for pad, size in zip(self._pad, self._kernel)):
            raise ModelError(f"pad {self._pad} must be smaller than the kernel {self._kernel}")

    def _pair(self, field: str, default: int | None) -> Shape:
        given = [getattr(self._settings, field)] if self._settings.HasField(field) else []
        return per_axis(self._settings, field, given, 2, default)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        shape = bottom[0].shape
        if len(shape) != 4 or not all(shape[2:]):
            raise ModelError(f"needs a bottom of shape (num, channels, height, width), not {shape}")
        kernel = shape[2:] if self._settings.global_pooling else self._kernel
        output = tuple(self._output_size(*axis) for axis in zip(shape[2:], kernel, self._pad, self._stride))
        if min(output) < 1:
            raise ModelError(f"kernel {kernel} is larger than the input {shape[2:]} with pad {self._pad}")
        self._window = ops.Window(shape[2:], output, kernel, self._pad, self._stride, (1, 1))
        self._covers_plane = output == (1, 1) and kernel == shape[2:] and not any(self._pad)
        for blob in top:
            blob.reshape(*shape[:2], *output)
        if self._is_max:
            self._save_for_backward(top[0].shape)

    def _output_size(self, size: int, kernel: int, pad: int, stride: int) -> int:
        round_up = stride - 1 if enum_name(self._settings, "round_mode") == "CEIL" else 0
        output = (size + 2 * pad - kernel + round_up) // stride + 1
        # Caffe drops a last window that starts beyond the image, but only if either axis is padded.
        return output - 1 if any(self._pad) and (output - 1) * stride >= size + pad else output

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        x, y = bottom[0].data, top[0].data
        combine = self._xp.maximum if self._is_max else self._xp.add
        y[...] = np.finfo(y.dtype).min if self._is_max else 0
        if self._covers_plane:
            combine(y, (x.max if self._is_max else x.sum)(axis=(2, 3), keepdims=True), out=y)
        else:
            for _, outputs, inputs in taps(self._window):
                combine(y[outputs], x[inputs], out=y[outputs])
        if not self._is_max:
            y /= self._areas()
        elif self._state or self._has_mask:
            winners = self._winners(x, y)
            for saved in self._state:
                saved.data[...] = winners
            if self._has_mask:
                top[1].data[...] = self._plane_positions(winners)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        dx, dy = bottom[0].diff, top[0].diff
        if not self._is_max:
            dy = dy / self._areas()
        if self._covers_plane:
            tap = self._xp.arange(dx[0, 0].size).reshape(dx.shape[2:])
            dx[...] = self._xp.where(self._state[0].data == tap, dy, 0) if self._is_max else dy
            return
        dx[...] = 0
        for tap, outputs, inputs in taps(self._window):
            share = dy[outputs]
            dx[inputs] += self._xp.where(self._state[0].data[outputs] == tap, share, 0) if self._is_max else share

    def _winners(self, x: Array, y: Array) -> Array:
        """The first position in each window that holds its maximum."""
        if self._covers_plane:
            return x.reshape(*y.shape[:2], -1).argmax(axis=2).reshape(y.shape)
        winners = self._xp.full(y.shape, _NO_WINNER, np.int32)
        for tap, outputs, inputs in reversed(list(taps(self._window))):
            winners[outputs] = self._xp.where(x[inputs] == y[outputs], tap, winners[outputs])
        return winners

    def _starts(self) -> list[Array]:
        return [self._xp.arange(n) * step - pad for n, step, pad in zip(self._window.output, self._stride, self._pad)]

    def _plane_positions(self, winners: Array) -> Array:
        (rows, columns), kernel_width = self._starts(), self._window.kernel[1]
        positions = (rows[:, None] + winners // kernel_width) * self._window.input[1] + columns + winners % kernel_width
        return self._xp.where(winners == _NO_WINNER, _NO_WINNER, positions)

    def _areas(self) -> Array:
        axes = zip(self._starts(), self._window.input, self._window.kernel, self._pad)
        heights, widths = ((size + pad - starts).clip(1, kernel) for starts, size, kernel, pad in axes)
        return (heights[:, None] * widths).astype(np.float32)

    def _op(self) -> ops.Op | None:
        return None if self._has_mask else ops.Pool("MAX" if self._is_max else "AVE", self._window)
