from collections.abc import Sequence

from .. import ops
from ..devices.formats import Array, Extent
from ..layer import Blobs, register_layer
from .base import BuiltinLayer, Traits, positive
from .labels import read_labels


@register_layer("Embed")
class EmbedLayer(BuiltinLayer):
    """y = W[index] + b: each index becomes a vector, on a new last axis."""

    _traits = Traits(bottoms=(1, 1), tops=(1, 1), backward_reads="bottom", labels=(0,))
    _settings_field = "embed_param"

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        settings = self._settings
        self._width = positive("num_output", settings.num_output)
        self._add_param((positive("input_dim", settings.input_dim), self._width), settings.weight_filler)
        if settings.bias_term:
            self._add_param((self._width,), settings.bias_filler)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        top[0].reshape(*bottom[0].shape, self._width)

    def _indices(self, bottom: Blobs) -> Array:
        rows = ops.Labels(self._settings.input_dim, noun="index")
        return read_labels(self._xp, bottom[0].data, Extent(bottom[0].count, 1, 1), rows)[0].reshape(-1)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        y = top[0].data.reshape(-1, self._width)
        y[...] = self._params[0].data[self._indices(bottom)]
        if self._settings.bias_term:
            y += self._params[1].data

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        dy = top[0].diff.reshape(-1, self._width)
        if self._learns[0]:
            self._xp.add.at(self._params[0].diff, self._indices(bottom), dy)
        if self._settings.bias_term and self._learns[1]:
            self._params[1].diff[...] += dy.sum(axis=0, dtype=float)
