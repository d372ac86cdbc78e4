import math
from collections.abc import Iterator, Sequence

from .. import ops
from ..devices.formats import Array
from ..errors import ModelError
from ..layer import Blobs, register_layer
from .base import ANY, BuiltinLayer, Traits, canonical_axis, positive, same_shapes
from .windows import per_axis, taps

_COLUMN_BUDGET = 1 << 22  # values unfolded at a time, unless one image needs more


@register_layer("Convolution")
class ConvolutionLayer(BuiltinLayer):
    """Cross-correlation over the axes after `axis`, with groups and dilation: unfold, then a matrix product."""

    _traits = Traits(bottoms=(1, ANY), tops=(1, ANY), backward_reads="bottom")
    _settings_field = "convolution_param"

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        settings, shape = self._settings, bottom[0].shape
        if len(bottom) != len(top):
            raise ModelError(f"needs as many tops as bottoms, not {len(top)} and {len(bottom)}")
        self._axis = canonical_axis(settings.axis, shape)
        axes = len(shape) - self._axis - 1
        self._kernel = per_axis(settings, "kernel_size", settings.kernel_size, axes, None)
        self._pad = per_axis(settings, "pad", settings.pad, axes, 0)
        self._stride = per_axis(settings, "stride", settings.stride, axes, 1)
        self._dilation = per_axis(settings, "dilation", settings.dilation, axes, 1)
        self._channels = positive("the number of channels", shape[self._axis])
        filters, groups = positive("num_output", settings.num_output), positive("group", settings.group)
        if self._channels % groups or filters % groups:
            raise ModelError(f"group {groups} must divide the {self._channels} channels and num_output {filters}")
        self._add_param((filters, self._channels // groups, *self._kernel), settings.weight_filler)
        if settings.bias_term:
            self._add_param((filters,), settings.bias_filler)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        shape, axis, filters = same_shapes(bottom), self._axis, self._settings.num_output
        if len(shape) != axis + 1 + len(self._kernel) or shape[axis] != self._channels:
            raise ModelError(f"its weights of shape {self.blobs[0].shape} do not fit a bottom of shape {shape}")
        sizes = shape[axis + 1 :]
        geometry = zip(sizes, self._kernel, self._pad, self._stride, self._dilation)
        output = tuple(
            (size + 2 * pad - gap * (kernel - 1) - 1) // step + 1 for size, kernel, pad, step, gap in geometry
        )
        if min(output, default=1) < 1:
            raise ModelError(
                f"kernel {self._kernel} with dilation {self._dilation} is larger than the input {sizes} "
                f"with pad {self._pad}"
            )
        window = ops.Window(sizes, output, self._kernel, self._pad, self._stride, self._dilation)
        self._conv = ops.Conv(math.prod(shape[:axis]), self._channels, filters, self._settings.group, window)
        self._pointwise = math.prod(self._kernel) == math.prod(self._stride) == 1 and not any(self._pad)
        for blob in top:
            blob.reshape(*shape[:axis], filters, *output)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        for source, target in zip(bottom, top):
            x, y = self._images(source.data), self._by_group(target.data)
            for chunk in self._chunks():
                self._xp.matmul(self._filters(self._params[0].data), self._unfold(x[chunk]), out=y[chunk])
            if self._settings.bias_term:
                y += self._params[1].data.reshape(self._conv.groups, -1, 1)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        for source, target, wanted in zip(bottom, top, propagate_down):
            x, dy = self._images(source.data), self._by_group(target.diff)
            if self._settings.bias_term and self._learns[1]:
                self._params[1].diff[...] += dy.sum(axis=(0, 3), dtype=float).reshape(-1)
            for chunk in self._chunks():
                if self._learns[0]:
                    products = dy[chunk] @ self._unfold(x[chunk]).swapaxes(2, 3)
                    self._filters(self._params[0].diff)[...] += products.sum(axis=0)
                if wanted:
                    columns = self._filters(self._params[0].data).swapaxes(1, 2) @ dy[chunk]
                    self._fold(columns, self._images(source.diff)[chunk])

    def _images(self, array: Array) -> Array:
        return array.reshape(self._conv.batch, self._channels, *self._conv.window.input)

    def _by_group(self, array: Array) -> Array:
        return array.reshape(self._conv.batch, self._conv.groups, -1, math.prod(self._conv.window.output))

    def _filters(self, array: Array) -> Array:
        return array.reshape(self._conv.groups, self._conv.filters // self._conv.groups, -1)

    def _chunks(self) -> Iterator[slice]:
        per_image = self._channels * math.prod(self._kernel) * math.prod(self._conv.window.output)
        step = max(1, _COLUMN_BUDGET // max(per_image, self.blobs[0].count))
        return (slice(start, start + step) for start in range(0, self._conv.batch, step))

    def _unfold(self, images: Array) -> Array:
        """(images, groups, channels of a group x kernel, outputs)"""
        window, columns = self._conv.window, images
        if not self._pointwise:
            columns = self._xp.zeros((*images.shape[:2], math.prod(window.kernel), *window.output), images.dtype)
            for tap, outputs, inputs in taps(window):
                columns[:, :, tap][outputs] = images[inputs]
        return columns.reshape(len(images), self._conv.groups, -1, math.prod(window.output))

    def _fold(self, columns: Array, images: Array) -> None:
        columns = columns.reshape(*images.shape[:2], -1, *self._conv.window.output)
        images[...] = 0
        for tap, outputs, inputs in taps(self._conv.window):
            images[inputs] += columns[:, :, tap][outputs]

    def _op(self) -> ops.Op:
        return self._conv
