from collections.abc import Sequence

from ..layer import Blobs, register_layer
from .base import BuiltinLayer, Traits


@register_layer("Parameter")
class ParameterLayer(BuiltinLayer):
    """The top is a learnt blob, which starts as zeros."""

    _traits = Traits(bottoms=(0, 0), tops=(1, 1), backward_reads="neither")
    _settings_field = "parameter_param"

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        self._add_param(tuple(self._settings.shape.dim))

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        top[0].reshape(self.blobs[0].shape)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        top[0].data[...] = self._params[0].data

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        self._params[0].diff[...] += top[0].diff
