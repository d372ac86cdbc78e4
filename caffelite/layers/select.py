"""Layers that repeat, reorder or drop items."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .. import ops
from ..devices.formats import Array, Extent
from ..errors import ModelError
from ..layer import Blobs, register_layer
from .base import ANY, ArrayLayer, Traits, canonical_axis, peek, positive
from .labels import read_labels


@register_layer("Tile")
class TileLayer(ArrayLayer):
    """The bottom, `tiles` times along `axis`."""

    traits = Traits(bottoms=(1, 1), tops=(1, 1), backward_reads="neither", moves=True)
    settings_field = "tile_param"

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        shape, tiles = bottom[0].shape, positive("tiles", self.settings.tiles)
        axis = canonical_axis(self.settings.axis, shape)
        self._tiled = math.prod(shape[:axis]), tiles, math.prod(shape[axis:])
        top[0].reshape(*shape[:axis], shape[axis] * tiles, *shape[axis + 1 :])
        view = *shape[:axis], 1, *shape[axis:]
        cuts = tuple(ops.Cut(tiles, step=0) if at == axis else ops.Cut(size) for at, size in enumerate(view))
        self._op = ops.Rearrange(shape, top[0].shape, view, cuts, tuple(range(len(view))))

    def op(self) -> ops.Op:
        return self._op

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        top[0].data.reshape(self._tiled)[...] = bottom[0].data.reshape(self._tiled[0], 1, -1)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        bottom[0].diff[...] = top[0].diff.reshape(self._tiled).sum(axis=1).reshape(bottom[0].shape)


@register_layer("BatchReindex")
class BatchReindexLayer(ArrayLayer):
    """y[i] = x[index[i]], with the indices in the second bottom."""

    traits = Traits(bottoms=(2, 2), tops=(1, 1), backward_reads="bottom", labels=(1,), moves=True)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        if not bottom[0].shape or len(bottom[1].shape) != 1:
            raise ModelError(f"needs a batch and a vector of indices, not {bottom[0].shape} and {bottom[1].shape}")
        top[0].reshape(bottom[1].shape + bottom[0].shape[1:])

    def _indices(self, bottom: Blobs) -> Array:
        items = ops.Labels(bottom[0].shape[0], noun="index")
        return read_labels(self.xp, bottom[1].data, Extent(bottom[1].count, 1, 1), items)[0].reshape(-1)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        top[0].data[...] = bottom[0].data[self._indices(bottom)]

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        bottom[0].diff[...] = 0
        self.xp.add.at(bottom[0].diff, self._indices(bottom), top[0].diff)


@register_layer("Filter")
class FilterLayer(ArrayLayer):
    """Each top is the items of its bottom for which the last bottom is not 0."""

    traits = Traits(bottoms=(2, ANY), tops=(1, ANY), backward_reads="neither", placement="host", moves=True)

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        if len(top) != len(bottom) - 1:
            raise ModelError(f"has {len(top)} tops; it needs one for each of the {len(bottom) - 1} filtered bottoms")
        self.traits = replace(self.traits, labels=(len(top),))
        self._chosen: Array = None

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        if any(blob.shape[:1] != (bottom[-1].count,) for blob in bottom):
            shapes = ", ".join(str(blob.shape) for blob in bottom)
            raise ModelError(f"needs batches of one size, and last a selector with one value an item, not {shapes}")
        for source, target in zip(bottom, top):  # until a pass has chosen, the layers above see every item
            target.reshape(source.shape if self._chosen is None else (len(self._chosen), *source.shape[1:]))

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        self._chosen = np.flatnonzero(peek(bottom[-1]))
        self.reshape(bottom, top)
        for source, target in zip(bottom, top):
            target.data[...] = peek(source)[self._chosen]

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        for source, target, wanted in zip(bottom, top, propagate_down):
            if wanted:
                source.diff[...] = 0
                source.diff[... if self._chosen is None else self._chosen] = target.diff


@register_layer("Silence")
class SilenceLayer(ArrayLayer):
    """Takes blobs so that they are not outputs of the net. Their gradient is 0."""

    traits = Traits(bottoms=(1, ANY), tops=(0, 0), backward_reads="neither", moves=True)
