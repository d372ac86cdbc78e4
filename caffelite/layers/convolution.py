import math
from collections.abc import Iterator, Sequence

from .. import ops
from ..devices.formats import Array
from ..errors import ModelError
from ..layer import Blobs, register_layer
from .base import ANY, ArrayLayer, Traits, canonical_axis, positive, same_shapes
from .windows import Sliding, fold, unfold

_COLUMN_BUDGET = 1 << 22  # values unfolded at a time, unless one image needs more


@register_layer("Convolution")
class ConvolutionLayer(ArrayLayer):
    """Cross-correlation over the axes after `axis`, with groups and dilation: unfold, then a matrix product."""

    traits = Traits(bottoms=(1, ANY), tops=(1, ANY), backward_reads="bottom")
    settings_field = "convolution_param"
    _transposed = False

    def _groups(self, channels: int) -> int:
        return positive("group", self.settings.group)

    def _filter_count(self, channels: int) -> int:
        return positive("num_output", self.settings.num_output)

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        settings, shape = self.settings, bottom[0].shape
        if len(bottom) != len(top):
            raise ModelError(f"needs as many tops as bottoms, not {len(top)} and {len(bottom)}")
        self._axis = canonical_axis(settings.axis, shape)
        self._sliding = Sliding(settings, len(shape) - self._axis - 1)
        self._channels = channels = positive("the number of channels", shape[self._axis])
        self._outputs, groups = self._filter_count(channels), self._groups(channels)
        if channels % groups or self._outputs % groups:
            raise ModelError(f"group {groups} must divide the {channels} channels and num_output {self._outputs}")
        filters, depth = (channels, self._outputs) if self._transposed else (self._outputs, channels)
        self._sizes = depth, filters, groups
        self.add_param((filters, depth // groups, *self._sliding.kernel), settings.weight_filler)
        if settings.bias_term:
            self.add_param((self._outputs,), settings.bias_filler)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        shape, axis = same_shapes(bottom), self._axis
        if len(shape) != axis + 1 + len(self._sliding.kernel) or shape[axis] != self._channels:
            raise ModelError(f"its weights of shape {self.blobs[0].shape} do not fit a bottom of shape {shape}")
        window = (self._sliding.giving if self._transposed else self._sliding.over)(shape[axis + 1 :])
        self._conv = ops.Conv(math.prod(shape[:axis]), *self._sizes, window, self._transposed, self.settings.bias_term)
        for blob in top:
            blob.reshape(*shape[:axis], self._outputs, *(window.input if self._transposed else window.output))

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        for source, target in zip(bottom, top):
            (self._spread if self._transposed else self._gather)(source.data, target.data)
            if self.settings.bias_term:
                target.data.reshape(self._conv.batch, self._outputs, -1)[...] += self.blobs[1].data[:, None]

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        for source, target, wanted in zip(bottom, top, propagate_down):
            x, dy = source.data, target.diff
            if self.settings.bias_term and self.learns[1]:
                self.blobs[1].diff[...] += dy.reshape(self._conv.batch, self._outputs, -1).sum((0, 2), dtype=float)
            if self.learns[0]:
                self._add_weight_gradient(*((dy, x) if self._transposed else (x, dy)))
            if wanted:
                (self._gather if self._transposed else self._spread)(dy, source.diff)

    def _gather(self, images: Array, maps: Array) -> None:
        for chunk in self._chunks():
            columns = self._columns(self._images(images)[chunk])
            self.xp.matmul(self._filters(self.blobs[0].data), columns, out=self._by_group(maps)[chunk])

    def _spread(self, maps: Array, images: Array) -> None:
        for chunk in self._chunks():
            columns = self._filters(self.blobs[0].data).swapaxes(1, 2) @ self._by_group(maps)[chunk]
            fold(columns, self._images(images)[chunk], self._conv.window)

    def _add_weight_gradient(self, images: Array, maps: Array) -> None:
        for chunk in self._chunks():
            products = self._by_group(maps)[chunk] @ self._columns(self._images(images)[chunk]).swapaxes(2, 3)
            self._filters(self.blobs[0].diff)[...] += products.sum(axis=0)

    def _images(self, array: Array) -> Array:
        return array.reshape(self._conv.batch, self._conv.channels, *self._conv.window.input)

    def _by_group(self, array: Array) -> Array:
        return array.reshape(self._conv.batch, self._conv.groups, -1, math.prod(self._conv.window.output))

    def _filters(self, array: Array) -> Array:
        return array.reshape(self._conv.groups, self._conv.filters // self._conv.groups, -1)

    def _chunks(self) -> Iterator[slice]:
        window = self._conv.window
        per_image = self._conv.channels * math.prod(window.kernel) * math.prod(window.output)
        step = max(1, _COLUMN_BUDGET // max(per_image, self.blobs[0].count))
        return (slice(start, start + step) for start in range(0, self._conv.batch, step))

    def _columns(self, images: Array) -> Array:
        """(images, groups, channels of a group x kernel, outputs)"""
        window = self._conv.window
        return unfold(self.xp, images, window).reshape(len(images), self._conv.groups, -1, math.prod(window.output))

    def op(self) -> ops.Op:
        return self._conv


@register_layer("Deconvolution")
class DeconvolutionLayer(ConvolutionLayer):
    """Convolution with its forward and backward passes swapped: each input spreads over a window of the output."""

    _transposed = True


@register_layer("Im2col")
class Im2colLayer(ArrayLayer):
    """Each convolution window's values, laid out along the channel axis."""

    traits = Traits(bottoms=(1, 1), tops=(1, 1), backward_reads="neither", moves=True)
    settings_field = "convolution_param"

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        shape = bottom[0].shape
        axis = canonical_axis(self.settings.axis, shape)
        self._window = Sliding(self.settings, len(shape) - axis - 1).over(shape[axis + 1 :])
        self._images = math.prod(shape[:axis]), *shape[axis:]
        top[0].reshape(*shape[:axis], shape[axis] * math.prod(self._window.kernel), *self._window.output)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        top[0].data[...] = unfold(self.xp, bottom[0].data.reshape(self._images), self._window).reshape(top[0].shape)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        fold(top[0].diff, bottom[0].diff.reshape(self._images), self._window)
