import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import ops
from ...devices.formats import Array, Shape
from ...errors import ModelError
from ...layer import Blobs, register_layer
from ..base import ArrayLayer, Traits, image_shape, positive


@register_layer("Interp")
class InterpLayer(ArrayLayer):
    """y = bilinear(x), with the corners of x and y aligned. Negative pad_beg and pad_end crop x first.

    The size comes from shrink_factor and zoom_factor, from height and width, or else from a second bottom.
    """

    traits = Traits(bottoms=(1, 2), tops=(1, 1), backward_reads="neither", shape_only=(1,))
    settings_field = "interp_param"

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        shape, begin, end = image_shape(bottom[0]), self.settings.pad_beg, self.settings.pad_end
        if begin > 0 or end > 0:
            raise ModelError(f"pad_beg {begin} and pad_end {end} must be 0 or negative: they can only crop")
        self._cropped = tuple(size + begin + end for size in shape[2:])
        if min(self._cropped) < 1:
            raise ModelError(f"pad_beg {begin} and pad_end {end} leave nothing of the bottom of shape {shape}")
        self.window = (..., *(slice(-begin, size + end) for size in shape[2:]))
        self._shape, self._size = shape, self._output_size(bottom)
        top[0].reshape(*shape[:2], *self._size)

    def _output_size(self, bottom: Blobs) -> Shape:
        settings = self.settings
        factors = settings.HasField("shrink_factor") + settings.HasField("zoom_factor")
        sized = settings.HasField("height") and settings.HasField("width")
        if factors == 1 or (factors and not sized):  # the fork's order of precedence
            shrink, zoom = (positive(name, getattr(settings, name)) for name in ("shrink_factor", "zoom_factor"))
            return tuple((size - 1) // shrink * zoom + 1 for size in self._cropped)
        if sized:
            return positive("height", settings.height), positive("width", settings.width)
        if len(bottom) == 1:
            raise ModelError("needs zoom_factor, shrink_factor, both height and width, or a second bottom for its size")
        return image_shape(bottom[1])[2:]

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        values = bottom[0].data[self.window]
        for axis in (3, 2):
            outputs, inputs, weights = _bilinear(values.shape[axis], top[0].shape[axis])
            values = _sparse_product(self.xp, values, axis, top[0].shape[axis], outputs, inputs, weights)
        top[0].data[...] = values

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        values = top[0].diff
        for axis, size in zip((2, 3), self._cropped):
            outputs, inputs, weights = _bilinear(size, values.shape[axis])
            values = _sparse_product(self.xp, values, axis, size, inputs, outputs, weights)
        bottom[0].diff[...] = 0
        bottom[0].diff[self.window] = values

    def op(self) -> ops.Op:
        terms = functools.partial(_cropped_bilinear, -self.settings.pad_beg, self._cropped, self._size)
        return ops.Resample(self._shape, self._size, terms)


def _cropped_bilinear(start: int, cropped: Shape, size: Shape, axis: int) -> tuple[Array, Array, Array]:
    outputs, inputs, weights = _bilinear(cropped[axis], size[axis])
    return outputs, start + inputs, weights


def _bilinear(inputs: int, outputs: int) -> tuple[Array, Array, Array]:
    """The (output, input, weight) of each term, on one axis."""
    places = np.linspace(0, inputs - 1, outputs)
    below = places.astype(int)
    terms = np.tile(np.arange(outputs), 2), np.concatenate([below, below + 1])
    weights = np.concatenate([1 - (places - below), places - below])
    return terms[0][weights > 0], terms[1][weights > 0], weights[weights > 0]


def _sparse_product(xp: Any, values: Array, axis: int, size: int, rows: Array, columns: Array, weights: Array) -> Array:
    """Multiply one of the last two axes by a sparse matrix of `size` rows: one gather takes a term of every row."""
    order = np.argsort(rows, kind="stable")
    rows = rows[order]
    turns = np.arange(len(rows)) - np.searchsorted(rows, rows)
    sources, factors = np.zeros((turns.max() + 1, size), int), np.zeros((turns.max() + 1, size), values.dtype)
    sources[:, rows] = columns[order]  # a row that has run out of terms repeats one, with no weight
    sources[turns, rows], factors[turns, rows] = columns[order], weights[order]
    total = None
    for source, factor in zip(xp.asarray(sources), xp.asarray(factors)):
        term = values.take(source, axis)
        term *= factor[:, None] if axis == 2 else factor
        total = term if total is None else xp.add(total, term, out=total)
    return total
