import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ... import ops
from ...devices.formats import Array
from ...errors import ModelError
from ...layer import Blobs, register_layer
from ...proto.schema import enum_name
from ..base import ArrayLayer, Traits, image_shape, same_shapes
from ..windows import per_side, taps
from .upsample import mask_places, put_last

_ONNX_INT64 = 7


@register_layer("Unpooling")
class UnpoolingLayer(ArrayLayer):
    """Each value goes back to its pooling window: to one place for MAX, to all for TILE, and in equal shares for AVE.

    MAX takes the place from Pooling's mask, its second bottom, or else uses the window's first.
    """

    traits = Traits(bottoms=(1, 2), tops=(1, 1), backward_reads="neither", labels=(1,))
    settings_field = "unpooling_param"
    exports_one_size = True

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        settings, self._masked = self.settings, len(bottom) == 2
        self._method = enum_name(settings, "unpool")
        self._kernel, self._stride = per_side(settings, "kernel_size", None), per_side(settings, "stride", 1)
        sized = any(map(settings.HasField, ("unpool_size", "unpool_h", "unpool_w")))
        self._size = per_side(settings, "unpool_size", None) if sized else None
        if any(pad := per_side(settings, "pad", 0)):
            raise ModelError(f"pad is {pad}; it must be 0")
        if self._masked:
            if self._method != "MAX":
                raise ModelError(f"a mask is for `unpool: MAX`, not {self._method}")
            self.traits = replace(self.traits, backward_reads="bottom")

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        num, channels, *sizes = image_shape(bottom[0])
        same_shapes(bottom)
        last_starts = [(size - 1) * step for size, step in zip(sizes, self._stride)]
        size = self._size or tuple(start + side for start, side in zip(last_starts, self._kernel))
        if not self._masked and any(start >= side for start, side in zip(last_starts, size)):
            raise ModelError(f"a top of {size} is too small for a bottom of {tuple(sizes)} at stride {self._stride}")
        reach = (1, 1) if self._method == "MAX" else self._kernel
        self._window = ops.Window(size, tuple(sizes), reach, (0, 0), self._stride, (1, 1))
        self._unpool = ops.Unpool(bottom[0].shape, size, "unpool_size")
        top[0].reshape(num, channels, *size)

    def _spans(self, xp: Any, axis: int) -> tuple[Array, Array]:
        """Where each window starts on an axis of the top, and its length there."""
        window = self._window
        starts = xp.arange(window.output[axis]) * window.stride[axis]
        return starts, xp.minimum(window.input[axis] - starts, window.kernel[axis])

    def _shares(self, values: Array) -> Array:
        if self._method != "AVE":
            return values
        return values / (self._spans(self.xp, 0)[1][:, None] * self._spans(self.xp, 1)[1]).astype(values.dtype)

    def _places(self, bottom: Blobs) -> Array:
        return mask_places(self.xp, bottom[1].data, self._unpool)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        x, y = self._shares(bottom[0].data), top[0].data
        if self._masked:
            put_last(self.xp, x, self._places(bottom), y)
            return
        y[...] = 0
        for _, windows, places in taps(self._window):
            y[places] += x[windows]

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        dx, dy = bottom[0].diff, top[0].diff
        if self._masked:
            dx[...] = dy.ravel()[self._places(bottom)]
            return
        dx[...] = 0
        for _, windows, places in taps(self._window):
            dx[windows] += dy[places]
        dx[...] = self._shares(dx)

    def _spreading(self, axis: int) -> Array:
        """The matrix from an axis of the bottom to that of the top."""
        outputs, inputs, weights = self._terms(axis)
        matrix = np.zeros((self._window.input[axis], self._window.output[axis]))
        matrix[outputs, inputs] = weights
        return matrix

    def _terms(self, axis: int) -> tuple[Array, Array, Array]:
        starts, lengths = self._spans(np, axis)
        inputs, taps = np.nonzero(np.arange(lengths.max()) < lengths[:, None])
        return starts[inputs] + taps, inputs, 1 / lengths[inputs] if self._method == "AVE" else np.ones(len(inputs))

    def op(self) -> ops.Op:
        return self._unpool if self._masked else ops.Resample(self._unpool.shape, self._unpool.size, self._terms)

    def onnx(self, *bottom: Any) -> Any:
        x, size = bottom[0], self._window.input
        if not self._masked:
            return x.builder.op("MatMul", self._spreading(0), x @ self._spreading(1).T)
        planes = x.builder.concat([x.op("Shape", end=2), [math.prod(size)]], 0).op("ConstantOfShape")
        values, places = (each.reshape(0, 0, -1) for each in bottom)
        return planes.op("ScatterElements", places.cast(_ONNX_INT64), values, axis=2).reshape(0, 0, *size)
