"""More functions of one value. Each gives its formula and its slope."""

import math
from collections.abc import Sequence
from dataclasses import replace

from .. import ops
from ..devices.formats import Array
from ..errors import ModelError
from ..layer import Blobs, register_layer
from .activations import ActivationLayer
from .base import sigmoid


class FunctionLayer(ActivationLayer):
    traits = replace(ActivationLayer.traits, backward_reads="bottom")

    def _value(self, x: Array) -> Array:
        raise NotImplementedError

    def _slope(self, x: Array) -> Array:
        raise NotImplementedError

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        top[0].data[...] = self._value(bottom[0].data)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        bottom[0].diff[...] = top[0].diff * self._slope(bottom[0].data)


@register_layer("AbsVal")
class AbsValLayer(FunctionLayer):
    """y = |x|."""

    def _value(self, x: Array) -> Array:
        return abs(x)

    def _slope(self, x: Array) -> Array:
        return self.xp.sign(x)

    def op(self) -> ops.Op:
        return ops.Function("AbsVal")


@register_layer("BNLL")
class BNLLLayer(FunctionLayer):
    """y = log(1 + exp(x))."""

    def _value(self, x: Array) -> Array:
        return self.xp.logaddexp(x, 0)

    def _slope(self, x: Array) -> Array:
        return sigmoid(self.xp, x)

    def op(self) -> ops.Op:
        return ops.Function("BNLL")


@register_layer("Clip")
class ClipLayer(FunctionLayer):
    """y = x, held between `min` and `max`."""

    settings_field = "clip_param"

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        self._low, self._high = self.settings.min, self.settings.max
        if not self.settings.IsInitialized():
            raise ModelError("clip_param needs both min and max")
        if not self._low <= self._high:
            raise ModelError(f"min {self._low:g} is above max {self._high:g}")

    def _value(self, x: Array) -> Array:
        return self.xp.clip(x, self._low, self._high)

    def _slope(self, x: Array) -> Array:
        return (x >= self._low) & (x <= self._high)

    def op(self) -> ops.Op:
        return ops.Function("Clip", self._low, self._high)


@register_layer("ELU")
class ELULayer(FunctionLayer):
    """y = x where x > 0, otherwise alpha * (exp(x) - 1)."""

    settings_field = "elu_param"

    def _value(self, x: Array) -> Array:
        return self.xp.where(x > 0, x, self.settings.alpha * self.xp.expm1(x))

    def _slope(self, x: Array) -> Array:
        return self.xp.where(x > 0, 1, self.settings.alpha * self.xp.exp(x))

    def op(self) -> ops.Op:
        return ops.Function("ELU", self.settings.alpha)


def _log_of_base(base: float) -> float:
    if base != -1 and not 0 < base < math.inf:
        raise ModelError(f"base is {base:g}; it must be above 0, or -1 for e")
    return 1 if base == -1 else math.log(base)


@register_layer("Exp")
class ExpLayer(FunctionLayer):
    """y = base ** (shift + scale * x)."""

    settings_field = "exp_param"

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        log_base = _log_of_base(self.settings.base)
        self._scale, self._shift = log_base * self.settings.scale, log_base * self.settings.shift

    def _value(self, x: Array) -> Array:
        return self.xp.exp(self._shift + self._scale * x)

    def _slope(self, x: Array) -> Array:
        return self._scale * self._value(x)

    def op(self) -> ops.Op:
        return ops.Function("Exp", self._scale, self._shift)


@register_layer("Log")
class LogLayer(FunctionLayer):
    """y = log(shift + scale * x) / log(base)."""

    settings_field = "log_param"

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        self._log_base = _log_of_base(self.settings.base)
        if not self._log_base:
            raise ModelError("base is 1, which has no logarithm")

    def _value(self, x: Array) -> Array:
        return self.xp.log(self.settings.shift + self.settings.scale * x) / self._log_base

    def _slope(self, x: Array) -> Array:
        return self.settings.scale / self._log_base / (self.settings.shift + self.settings.scale * x)

    def op(self) -> ops.Op:
        return ops.Function("Log", self.settings.scale, self.settings.shift, 1 / self._log_base)


@register_layer("Swish")
class SwishLayer(FunctionLayer):
    """y = x * sigmoid(beta * x)."""

    settings_field = "swish_param"

    def _value(self, x: Array) -> Array:
        return x * sigmoid(self.xp, self.settings.beta * x)

    def _slope(self, x: Array) -> Array:
        gate = sigmoid(self.xp, self.settings.beta * x)
        return gate * (1 + self.settings.beta * x * (1 - gate))

    def op(self) -> ops.Op:
        return ops.Function("Swish", self.settings.beta)


@register_layer("Threshold")
class ThresholdLayer(FunctionLayer):
    """y = 1 where x > threshold, otherwise 0. It passes no gradient back."""

    traits = replace(FunctionLayer.traits, backward_reads="neither", tops_with_gradient=0)
    settings_field = "threshold_param"

    def _value(self, x: Array) -> Array:
        return x > self.settings.threshold

    def op(self) -> ops.Op:
        return ops.Function("Threshold", self.settings.threshold)
