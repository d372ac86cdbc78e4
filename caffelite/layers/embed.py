from collections.abc import Sequence
from typing import Any

from .. import ops
from ..devices.formats import Array, Extent, Shape
from ..layer import Blobs, register_layer
from .base import ArrayLayer, Traits, positive
from .labels import read_labels


@register_layer("Embed")
class EmbedLayer(ArrayLayer):
    """y = W[index] + b: each index becomes a vector, on a new last axis."""

    traits = Traits(bottoms=(1, 1), tops=(1, 1), backward_reads="bottom", labels=(0,))
    settings_field = "embed_param"

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        settings = self.settings
        self._width = positive("num_output", settings.num_output)
        self.add_param((positive("input_dim", settings.input_dim), self._width), settings.weight_filler)
        if settings.bias_term:
            self.add_param((self._width,), settings.bias_filler)
        self._op = ops.Embed(ops.Labels(settings.input_dim, noun="index"), self._width)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        top[0].reshape(*bottom[0].shape, self._width)

    def make_up_indices(self, position: int, array: Array, image: Shape, random: Any) -> None:
        array[...] = random.integers(self.blobs[0].shape[0], size=array.shape)

    def _indices(self, bottom: Blobs) -> Array:
        return read_labels(self.xp, bottom[0].data, Extent(bottom[0].count, 1, 1), self._op.indices)[0].reshape(-1)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        y = top[0].data.reshape(-1, self._width)
        y[...] = self.blobs[0].data[self._indices(bottom)]
        if self.settings.bias_term:
            y += self.blobs[1].data

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        dy = top[0].diff.reshape(-1, self._width)
        if self.learns[0]:
            self.xp.add.at(self.blobs[0].diff, self._indices(bottom), dy)
        if self.settings.bias_term and self.learns[1]:
            self.blobs[1].diff[...] += dy.sum(axis=0, dtype=float)

    def op(self) -> ops.Op:
        return self._op
