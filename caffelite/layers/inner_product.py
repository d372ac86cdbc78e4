import math
from collections.abc import Sequence

from .. import ops
from ..errors import ModelError
from ..layer import Blobs, register_layer
from .base import BuiltinLayer, Traits, canonical_axis, positive


@register_layer("InnerProduct")
class InnerProductLayer(BuiltinLayer):
    """y = x W' + b, with x flattened from `axis` on."""

    _traits = Traits(bottoms=(1, 1), tops=(1, 1), backward_reads="bottom")
    _settings_field = "inner_product_param"

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        settings, shape = self._settings, bottom[0].shape
        self._outputs = positive("num_output", settings.num_output)
        self._inputs = positive("the number of inputs", math.prod(shape[canonical_axis(settings.axis, shape) :]))
        weights = (self._inputs, self._outputs) if settings.transpose else (self._outputs, self._inputs)
        self._add_param(weights, settings.weight_filler)
        if settings.bias_term:
            self._add_param((self._outputs,), settings.bias_filler)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        shape = bottom[0].shape
        axis = canonical_axis(self._settings.axis, shape)
        if (inputs := math.prod(shape[axis:])) != self._inputs:
            raise ModelError(f"its weights take {self._inputs} inputs, but a bottom of shape {shape} gives {inputs}")
        self._rows = math.prod(shape[:axis])
        top[0].reshape(*shape[:axis], self._outputs)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        x, y, weights = bottom[0].data.reshape(self._rows, -1), top[0].data.reshape(self._rows, -1), self._params[0].data
        self._xp.matmul(x, weights if self._settings.transpose else weights.T, out=y)
        if self._settings.bias_term:
            y += self._params[1].data

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        x, dy, weights = bottom[0].data.reshape(self._rows, -1), top[0].diff.reshape(self._rows, -1), self._params[0]
        if self._learns[0]:
            weights.diff[...] += x.T @ dy if self._settings.transpose else dy.T @ x
        if self._settings.bias_term and self._learns[1]:
            self._params[1].diff[...] += dy.sum(axis=0, dtype=float)
        if propagate_down[0]:
            matrix = weights.data.T if self._settings.transpose else weights.data
            self._xp.matmul(dy, matrix, out=bottom[0].diff.reshape(x.shape))

    def _op(self) -> ops.Op:
        return ops.Gemm(self._rows, self._inputs, self._outputs, self._settings.transpose)
