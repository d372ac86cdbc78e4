"""Sliding windows over the trailing axes, for convolution and pooling."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from ..devices.formats import Shape
from ..errors import ModelError
from ..ops import Window

Slices = tuple[Any, ...]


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
    return tuple(values) * axes if len(values) == 1 else tuple(values)


def taps(window: Window) -> Iterator[tuple[int, Slices, Slices]]:
    """For each position in the kernel: its number, the outputs for which it lies inside the input, and those inputs.

    Leaving out what falls in the padding means that no padded copy is needed.
    """
    axes = zip(window.input, window.output, window.kernel, window.pad, window.stride, window.dilation)
    for number, spans in enumerate(itertools.product(*(list(_spans(*axis)) for axis in axes))):
        if all(spans):
            yield number, (..., *(span[0] for span in spans)), (..., *(span[1] for span in spans))


def _spans(size: int, outputs: int, kernel: int, pad: int, stride: int, dilation: int) -> Iterator[tuple[slice, ...]]:
    for position in range(kernel):
        shift = position * dilation - pad
        first, end = max(0, -(shift // stride)), min(outputs, (size - 1 - shift) // stride + 1)
        inputs = slice(first * stride + shift, (end - 1) * stride + shift + 1, stride)
        yield (slice(first, end), inputs) if first < end else ()
