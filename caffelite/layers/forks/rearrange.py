"""Layers that move values and change none."""

from collections.abc import Sequence

from ... import ops
from ...devices.formats import Shape
from ...errors import ModelError
from ...layer import Blobs, register_layer
from ..base import ArrayLayer, Traits, canonical_axis, image_shape, positive

_MOVES = Traits(bottoms=(1, 1), tops=(1, 1), backward_reads="neither", moves=True)


class _Transposition(ArrayLayer):
    """Sees the bottom in the shape `_view`, and puts those axes in the `_order`."""

    traits = _MOVES
    view: Shape
    order: Shape

    def _shape_top(self, bottom: Blobs, top: Blobs, *shape: int) -> None:
        self._shapes = bottom[0].shape, shape
        top[0].reshape(shape)

    def op(self) -> ops.Op:
        return ops.Rearrange(*self._shapes, self.view, tuple(map(ops.Cut, self.view)), self.order)

    def _transposed_shape(self) -> Shape:
        return tuple(self.view[axis] for axis in self.order)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        top[0].data.reshape(self._transposed_shape())[...] = bottom[0].data.reshape(self.view).transpose(self.order)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        bottom[0].diff.reshape(self.view).transpose(self.order)[...] = top[0].diff.reshape(self._transposed_shape())


@register_layer("Permute")
class PermuteLayer(_Transposition):
    """y = transpose(x, order). The axes that `order` leaves out come last, in their old order."""

    settings_field = "permute_param"

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        self.view, order = bottom[0].shape, list(self.settings.order)
        self.order = (*order, *(axis for axis in range(len(self.view)) if axis not in order))
        if len(self.order) != len(self.view):
            raise ModelError(f"order {order} must name axes of the bottom of shape {self.view}, none of them twice")
        self._shape_top(bottom, top, *self._transposed_shape())

    def op(self) -> ops.Op:
        return ops.ChannelsLast(self.view) if self.order == (0, *range(2, len(self.view)), 1) else super().op()


@register_layer("Transpose")
class TransposeLayer(_Transposition):
    """y = transpose(x, dim)."""

    settings_field = "transpose_param"

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        self.view, self.order = bottom[0].shape, tuple(self.settings.dim)
        if sorted(self.order) != list(range(len(self.view))):
            raise ModelError(f"dim {list(self.order)} must name each axis of the bottom of shape {self.view} once")
        self._shape_top(bottom, top, *self._transposed_shape())


@register_layer("ShuffleChannel")
class ShuffleChannelLayer(_Transposition):
    """y[:, k * group + g] = x[:, g * channels / group + k]."""

    settings_field = "shuffle_channel_param"

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        shape, groups = bottom[0].shape, positive("group", self.settings.group)
        if len(shape) < 2 or shape[1] % groups:
            raise ModelError(f"group {groups} must divide the channels of the bottom of shape {shape}")
        self.view = (shape[0], groups, shape[1] // groups, *shape[2:])
        self.order = (0, 2, 1, *range(3, len(self.view)))
        top[0].reshape(shape)

    def op(self) -> ops.Op:
        num, groups, depth, *rest = self.view
        return ops.Shuffle((num, groups * depth, *rest), 1, groups)


@register_layer("Reorg")
class ReorgLayer(_Transposition):
    """(N, C, H, W) becomes (N, C * stride^2, H / stride, W / stride), in Darknet's order; `reverse` is depth-to-space.

    Darknet's order is not space-to-depth: it reads the bottom's memory as (C / stride^2, H * stride, W * stride).
    """

    settings_field = "reorg_param"

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        num, channels, height, width = shape = image_shape(bottom[0])
        stride, reverse = positive("stride", self.settings.stride), self.settings.reverse
        depth, rest = divmod(channels, stride**2)
        if rest:
            raise ModelError(f"the square of stride {stride} must divide the channels of the bottom of shape {shape}")
        if reverse:
            self.view, self.order = (num, stride, stride, depth, height, width), (0, 3, 4, 1, 5, 2)
            self._shape_top(bottom, top, num, depth, height * stride, width * stride)
        elif height % stride or width % stride:
            raise ModelError(f"stride {stride} must divide the height and width of the bottom of shape {shape}")
        else:
            self.view, self.order = (num, depth, height, stride, width, stride), (0, 3, 5, 1, 2, 4)
            self._shape_top(bottom, top, num, channels * stride**2, height // stride, width // stride)


class PixelShuffleLayer(_Transposition):
    """y[:, c, h * r + i, w * r + j] = x[:, (c * r + i) * r + j, h, w], for Reshape with `pixelshuffler: r`."""

    settings_field = "reshape_param"

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        num, channels, height, width = shape = image_shape(bottom[0])
        side = positive("pixelshuffler", self.settings.pixelshuffler)
        depth, rest = divmod(channels, side**2)
        if rest:
            raise ModelError(f"the square of pixelshuffler {side} must divide the channels of a bottom of {shape}")
        self.view, self.order = (num, depth, side, side, height, width), (0, 1, 4, 2, 5, 3)
        self._shape_top(bottom, top, num, depth, height * side, width * side)


class _Selection(ArrayLayer):
    """The top is the `_slices` of the bottom."""

    traits = _MOVES

    def _select(self, bottom: Blobs, top: Blobs, slices: tuple[slice, ...]) -> None:
        self._slices, self._op = slices, ops.Rearrange.sliced(bottom[0].shape, slices)
        top[0].reshape(self._op.result)

    def op(self) -> ops.Op:
        return self._op

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        top[0].data[...] = bottom[0].data[self._slices]

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        bottom[0].diff[...] = 0
        bottom[0].diff[self._slices] = top[0].diff


@register_layer("Reverse")
class ReverseLayer(_Selection):
    """y = flip(x, axis)."""

    settings_field = "reverse_param"

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        axis = canonical_axis(self.settings.axis, bottom[0].shape)
        self._select(bottom, top, (slice(None),) * axis + (slice(None, None, -1),))


@register_layer("CropCenter")
class CropCenterLayer(_Selection):
    """y = x without crop_size[i] values at each end of axis i."""

    settings_field = "crop_center_param"

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        shape, cuts = bottom[0].shape, list(self.settings.crop_size)
        if len(cuts) != len(shape):
            raise ModelError(f"needs one crop_size for each axis of the bottom of shape {shape}, not {cuts}")
        if any(cut and 2 * cut >= size for size, cut in zip(shape, cuts)):
            raise ModelError(f"crop_size {cuts} leaves nothing of the bottom of shape {shape}")
        self._select(bottom, top, tuple(slice(cut, size - cut) for size, cut in zip(shape, cuts)))
