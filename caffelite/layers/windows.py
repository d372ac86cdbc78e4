"""Sliding windows over the trailing axes, for convolution and pooling."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from ..devices.formats import Array, Shape
from ..errors import ModelError
from ..ops import Window

Slices = tuple[Any, ...]
_LARGEST_SETTING = 2**24  # so that no kernel's index arithmetic overflows


def per_axis(settings: Any, field: str, values: Sequence[int], axes: int, default: int | None) -> Shape:
    """Read a setting given once, once for each spatial axis, or as `_h` and `_w`."""
    stem = field.removesuffix("_size")
    pair = [name for name in (f"{stem}_h", f"{stem}_w") if name in settings.DESCRIPTOR.fields_by_name]
    if any(settings.HasField(name) for name in pair):
        if values or axes != 2:
            raise ModelError(
                f"{' and '.join(pair)} need two spatial axes (there are {axes}) and no {field} beside them"
            )
        values = [getattr(settings, name) for name in pair]
    if not values:
        if default is None:
            raise ModelError(f"{field} must be set")
        values = [default]
    if len(values) not in (1, axes):
        raise ModelError(f"give {field} once, or once for each of the {axes} spatial axes, not {list(values)}")
    if default != 0 and 0 in values:
        raise ModelError(f"{field} must be above 0 on every axis, not {list(values)}")
    if max(values) > _LARGEST_SETTING:
        raise ModelError(f"{field} is {max(values)}; the limit is {_LARGEST_SETTING}")
    return tuple(values) * axes if len(values) == 1 else tuple(values)


def per_side(settings: Any, field: str, default: int | None) -> Shape:
    """The same for a plane, where the field is not repeated."""
    return per_axis(settings, field, [getattr(settings, field)] if settings.HasField(field) else [], 2, default)


class Sliding:
    """A ConvolutionParameter's kernel, pad, stride and dilation."""

    def __init__(self, settings: Any, axes: int) -> None:
        self.kernel = per_axis(settings, "kernel_size", settings.kernel_size, axes, None)
        self._pad = per_axis(settings, "pad", settings.pad, axes, 0)
        self._stride = per_axis(settings, "stride", settings.stride, axes, 1)
        self._dilation = per_axis(settings, "dilation", settings.dilation, axes, 1)
        self._spans = [gap * (size - 1) + 1 - 2 * pad for size, gap, pad in zip(self.kernel, self._dilation, self._pad)]

    def over(self, sizes: Shape) -> Window:
        output = tuple((size - span) // step + 1 for size, span, step in zip(sizes, self._spans, self._stride))
        if min(output, default=1) < 1:
            raise ModelError(
                f"kernel {self.kernel} with dilation {self._dilation} is larger than the input {sizes} "
                f"with pad {self._pad}"
            )
        return Window(sizes, output, self.kernel, self._pad, self._stride, self._dilation)

    def giving(self, output: Shape) -> Window:
        """The window over the smallest input that gives this output."""
        sizes = tuple((size - 1) * step + span for size, span, step in zip(output, self._spans, self._stride))
        if min(sizes + output, default=1) < 1:
            raise ModelError(f"kernel {self.kernel} with pad {self._pad} turns the input {output} into {sizes}")
        return self.over(sizes)


def unfold(xp: Any, images: Array, window: Window) -> Array:
    """From (images, channels, *input) to (images, channels, kernel positions, *output)."""
    if math.prod(window.kernel) == math.prod(window.stride) == 1 and not any(window.pad):
        return images[:, :, None]
    columns = xp.zeros((*images.shape[:2], math.prod(window.kernel), *window.output), images.dtype)
    for tap, outputs, inputs in taps(window):
        columns[:, :, tap][outputs] = images[inputs]
    return columns


def fold(columns: Array, images: Array, window: Window) -> None:
    """The transpose of `unfold`: overwrite each input with the sum of its copies."""
    columns = columns.reshape(*images.shape[:2], math.prod(window.kernel), *window.output)
    images[...] = 0
    for tap, outputs, inputs in taps(window):
        images[inputs] += columns[:, :, tap][outputs]


def taps(window: Window) -> Iterator[tuple[int, Slices, Slices]]:
    """For each position in the kernel: its number, the outputs for which it lies inside the input, and those inputs.

    Leaving out what falls in the padding means that no padded copy is needed.
    """
    axes = zip(window.input, window.output, window.kernel, window.pad, window.stride, window.dilation)
    for spans in itertools.product(*(list(_spans(*axis)) for axis in axes)):
        number = 0
        for span, size in zip(spans, window.kernel):
            number = number * size + span[0]
        yield number, (..., *(span[1] for span in spans)), (..., *(span[2] for span in spans))


def _spans(size: int, outputs: int, kernel: int, pad: int, stride: int, dilation: int) -> Iterator[Slices]:
    """On one axis, each position that meets the input at all."""
    earliest = max(0, -(((outputs - 1) * stride - pad) // dilation))
    for position in range(earliest, min(kernel, (size - 1 + pad) // dilation + 1)):
        shift = position * dilation - pad
        first, end = max(0, -(shift // stride)), min(outputs, (size - 1 - shift) // stride + 1)
        inputs = slice(first * stride + shift, (end - 1) * stride + shift + 1, stride)
        if first < end:
            yield position, slice(first, end), inputs
