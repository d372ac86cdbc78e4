from collections.abc import Sequence
from dataclasses import replace

from ... import ops
from ...devices.formats import Array
from ...layer import Blobs, register_layer
from ..activations import ActivationLayer
from .checks import not_negative

_SATURATED = 20  # from here on tanh(softplus(x)) is 1, even in float64


@register_layer("ReLU6")
class ReLU6Layer(ActivationLayer):
    """y = min(x, 6) where x > 0, otherwise negative_slope * x."""

    settings_field = "relu6_param"

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        self._slope = not_negative("negative_slope", self.settings.negative_slope)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        x = bottom[0].data
        if self._slope:
            top[0].data[...] = self.xp.where(x > 0, self.xp.minimum(x, 6), self._slope * x)
        else:
            self.xp.clip(x, 0, 6, out=top[0].data)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        y, dy = top[0].data, top[0].diff
        bottom[0].diff[...] = self.xp.where(y > 0, dy * (y < 6), self._slope * dy)

    def op(self) -> ops.Op:
        return ops.Pointwise("ReLU6", self._slope)


@register_layer("Mish")
class MishLayer(ActivationLayer):
    """y = x * tanh(log(1 + exp(x)))."""

    traits = replace(ActivationLayer.traits, backward_reads="bottom")
    settings_field = "mish_param"

    def _gate(self, x: Array) -> Array:
        """tanh(log(1 + exp(x))), with one exponential."""
        grown = self.xp.exp(self.xp.minimum(x, _SATURATED))
        grown *= grown + 2
        return grown / (grown + 2)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        self.xp.multiply(bottom[0].data, self._gate(bottom[0].data), out=top[0].data)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        x = bottom[0].data
        gate = self._gate(x)
        bottom[0].diff[...] = top[0].diff * (gate + x * (1 - gate * gate) / (1 + self.xp.exp(-x)))

    def op(self) -> ops.Op:
        return ops.Function("Mish")
