from collections.abc import Sequence

from ..layer import Blobs, register_layer
from .base import ArrayLayer, Traits


@register_layer("Parameter")
class ParameterLayer(ArrayLayer):
    """The top is a learnt blob, which starts as zeros."""

    traits = Traits(bottoms=(0, 0), tops=(1, 1), backward_reads="neither")
    settings_field = "parameter_param"

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        self.add_param(tuple(self.settings.shape.dim))

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        top[0].reshape(self.blobs[0].shape)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        top[0].data[...] = self.blobs[0].data

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        self.blobs[0].diff[...] += top[0].diff
