import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from .. import ops
from ..devices.formats import Array
from ..errors import ModelError
from ..layer import Blobs, register_layer
from ..proto import caffe_pb2
from ..proto.schema import enum_name
from .base import ArrayLayer, Traits, image_shape, positive
from .pool_maths import Pooler, pooling_window
from .windows import per_side

_TALLEST_PYRAMID = 16


class _PoolingBase(ArrayLayer):
    def setup(self, bottom: Blobs, top: Blobs) -> None:
        self.method = enum_name(self.settings, "pool")
        if self.method == "STOCHASTIC" and self.phase == caffe_pb2.TEST:
            self.method, self.traits = "WEIGHTED", replace(self.traits, backward_reads="bottom")
        self._has_winners = self.method in ("MAX", "STOCHASTIC")

    def _input(self, bottom: Blobs) -> Array:
        """For the backward pass, if it needs that."""
        return bottom[0].data if self.method == "WEIGHTED" else None


@register_layer("Pooling")
class PoolingLayer(_PoolingBase):
    """The MAX, the AVE or a STOCHASTIC pick of each window. A second top takes each maximum's position in its plane.

    The output size rounds up. An average counts padding, but not what hangs over the padding's end.
    """

    traits = Traits(bottoms=(1, 1), tops=(1, 2), backward_reads="neither", tops_with_gradient=1)
    settings_field = "pooling_param"

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        super().setup(bottom, top)
        settings, whole = self.settings, self.settings.global_pooling
        self._has_mask = len(top) == 2
        if self._has_mask and self.method != "MAX":
            raise ModelError("only MAX pooling has a second top")
        self._pad, self._stride = per_side(settings, "pad", 0), per_side(settings, "stride", 1)
        self._kernel = per_side(settings, "kernel_size", 0 if whole else None)
        if whole and (any(self._kernel) or any(self._pad) or self._stride != (1, 1)):
            raise ModelError("global_pooling takes no kernel size, pad or stride")
        rounds_up = enum_name(settings, "round_mode") == "CEIL"
        if settings.HasField("round_mode") and settings.HasField("ceil_mode") and rounds_up != settings.ceil_mode:
            raise ModelError("round_mode and ceil_mode disagree; give one of them")
        self._rounds_up = rounds_up and settings.ceil_mode

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        shape = image_shape(bottom[0])
        kernel = shape[2:] if self.settings.global_pooling else self._kernel
        self.window = pooling_window(shape[2:], kernel, self._pad, self._stride, self._rounds_up)
        self._planes = shape[:2]
        for blob in top:
            blob.reshape(*self._planes, *self.window.output)
        if self._has_winners:
            self.save_for_backward(top[0].shape)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        pooler = Pooler(self.xp, self.method, self.window)
        winners = pooler.forward(bottom[0].data, top[0].data, bool(self.saved) or self._has_mask)
        for saved in self.saved:
            saved.data[...] = winners
        if self._has_mask:
            top[1].data[...] = pooler.plane_positions(winners)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        winners = self.saved[0].data if self._has_winners else None
        bottom[0].diff[...] = 0
        Pooler(self.xp, self.method, self.window).backward(top[0].diff, bottom[0].diff, winners, self._input(bottom))

    def op(self) -> ops.Op | None:
        if self.method not in ("MAX", "AVE"):
            return None
        kind = ops.MaskedPool if self._has_mask else ops.Pool
        return kind("MAX" if self.method == "MAX" else "AVE", self._planes, self.window)


@register_layer("SPP")
class SPPLayer(_PoolingBase):
    """Spatial pyramid pooling: each plane pooled to 1, 2 x 2, 4 x 4, ... bins, flattened and joined."""

    traits = Traits(bottoms=(1, 1), tops=(1, 1), backward_reads="neither")
    settings_field = "spp_param"

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        num, self._channels, *sizes = image_shape(bottom[0])
        height = positive("pyramid_height", self.settings.pyramid_height)
        if height > _TALLEST_PYRAMID:
            raise ModelError(f"pyramid_height is {height}; the limit is {_TALLEST_PYRAMID}")
        self.windows = []
        for level in range(height):
            kernel = tuple(math.ceil(size / 2**level) for size in sizes)
            pad = tuple((span * 2**level - size + 1) // 2 for span, size in zip(kernel, sizes))
            if any(margin >= span for margin, span in zip(pad, kernel)):
                raise ModelError(f"planes of size {tuple(sizes)} are too small for pyramid_height {height}")
            self.windows.append(pooling_window(tuple(sizes), kernel, pad, kernel))
        widths = (self._channels * math.prod(window.output) for window in self.windows)
        self._ends = [0, *itertools.accumulate(widths)]
        top[0].reshape((num, self._channels, 1, 1) if height == 1 else (num, self._ends[-1]))
        if self._has_winners:
            self.save_for_backward(top[0].shape)

    def _levels(self, joined: Array) -> Iterator[Array]:
        """Views: splitting the last axis needs no copy."""
        for window, (start, end) in zip(self.windows, itertools.pairwise(self._ends)):
            yield joined.reshape(len(joined), -1)[:, start:end].reshape(len(joined), self._channels, *window.output)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        saved = self._levels(self.saved[0].data) if self.saved else itertools.repeat(None)
        for window, y, kept in zip(self.windows, self._levels(top[0].data), saved):
            winners = Pooler(self.xp, self.method, window).forward(bottom[0].data, y, kept is not None)
            if kept is not None:
                kept[...] = winners

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        saved = self._levels(self.saved[0].data) if self._has_winners else itertools.repeat(None)
        bottom[0].diff[...] = 0
        for window, dy, winners in zip(self.windows, self._levels(top[0].diff), saved):
            Pooler(self.xp, self.method, window).backward(dy, bottom[0].diff, winners, self._input(bottom))
