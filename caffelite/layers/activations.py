"""Functions of one value, with no parameters."""

from collections.abc import Sequence
from dataclasses import replace

from .. import ops
from ..layer import Blobs, register_layer
from .base import ArrayLayer, Traits, sigmoid


class ActivationLayer(ArrayLayer):
    traits = Traits(bottoms=(1, 1), tops=(1, 1), backward_reads="top", overwrites=True)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        top[0].reshape(bottom[0].shape)


@register_layer("ReLU")
class ReLULayer(ActivationLayer):
    """y = x where x > 0, otherwise negative_slope * x."""

    settings_field = "relu_param"

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        self._slope = self.settings.negative_slope
        if self._slope < 0:  # then the output's sign does not tell the input's
            self.traits = replace(self.traits, backward_reads="bottom")

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        x = bottom[0].data
        if self._slope:
            top[0].data[...] = self.xp.where(x > 0, x, self._slope * x)
        else:
            self.xp.maximum(x, 0, out=top[0].data)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        signed, dy = (bottom if self._slope < 0 else top)[0].data, top[0].diff
        bottom[0].diff[...] = self.xp.where(signed > 0, dy, self._slope * dy)

    def op(self) -> ops.Op:
        return (ops.Pointwise if self._slope >= 0 else ops.Function)("ReLU", self._slope)


@register_layer("TanH")
class TanHLayer(ActivationLayer):
    """y = tanh(x)."""

    settings_field = "tanh_param"

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        self.xp.tanh(bottom[0].data, out=top[0].data)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        bottom[0].diff[...] = top[0].diff * (1 - top[0].data ** 2)

    def op(self) -> ops.Op:
        return ops.Pointwise("TanH")


@register_layer("Sigmoid")
class SigmoidLayer(ActivationLayer):
    """y = 1 / (1 + exp(-x))."""

    settings_field = "sigmoid_param"

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        top[0].data[...] = sigmoid(self.xp, bottom[0].data)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        bottom[0].diff[...] = top[0].diff * top[0].data * (1 - top[0].data)

    def op(self) -> ops.Op:
        return ops.Pointwise("Sigmoid")


@register_layer("Power")
class PowerLayer(ActivationLayer):
    """y = (shift + scale * x) ** power."""

    traits = replace(ActivationLayer.traits, backward_reads="bottom")
    settings_field = "power_param"

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        settings = self.settings
        top[0].data[...] = (settings.shift + settings.scale * bottom[0].data) ** settings.power

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        power, scale, shift = self.settings.power, self.settings.scale, self.settings.shift
        slope = power * scale * (shift + scale * bottom[0].data) ** (power - 1) if power * scale else 0
        bottom[0].diff[...] = slope * top[0].diff

    def op(self) -> ops.Op:
        power, scale, shift = self.settings.power, self.settings.scale, self.settings.shift
        if power == 1 and not shift:
            return ops.Sum((scale,))
        return ops.Function({1: "Affine", 2: "Square"}.get(power, "Power"), scale, shift, power)
