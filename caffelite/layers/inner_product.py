import math
from collections.abc import Sequence

from .. import ops
from ..devices.formats import Array, Shape
from ..errors import ModelError
from ..layer import Blobs, register_layer
from .base import ArrayLayer, Traits, canonical_axis, positive


@register_layer("InnerProduct")
class InnerProductLayer(ArrayLayer):
    """y = x W' + b, with x flattened from `axis` on."""

    traits = Traits(bottoms=(1, 1), tops=(1, 1), backward_reads="bottom")
    settings_field = "inner_product_param"

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        settings, shape = self.settings, bottom[0].shape
        self._outputs = positive("num_output", settings.num_output)
        self._inputs = positive("the number of inputs", math.prod(shape[canonical_axis(settings.axis, shape) :]))
        weights = (self._inputs, self._outputs) if settings.transpose else (self._outputs, self._inputs)
        self.add_param(weights, settings.weight_filler)
        if settings.bias_term:
            self.add_param((self._outputs,), settings.bias_filler)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        top[0].reshape(self._output_shape(bottom[0].shape))

    def _output_shape(self, shape: Shape) -> Shape:
        axis = canonical_axis(self.settings.axis, shape)
        if (inputs := math.prod(shape[axis:])) != self._inputs:
            raise ModelError(f"its weights take {self._inputs} inputs, but a bottom of shape {shape} gives {inputs}")
        self._gemm = ops.Gemm(
            math.prod(shape[:axis]), self._inputs, self._outputs, self.settings.transpose, self.settings.bias_term
        )
        return *shape[:axis], self._outputs

    def _matrix(self, weights: Array) -> Array:
        """As (inputs, outputs)."""
        return weights if self.settings.transpose else weights.T

    def _project(self, x: Array, out: Array = None) -> Array:
        y = self.xp.matmul(x, self._matrix(self.blobs[0].data), out=out)
        if self.settings.bias_term:
            y += self.blobs[1].data
        return y

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        self._project(bottom[0].data.reshape(-1, self._inputs), out=top[0].data.reshape(-1, self._outputs))

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        x, dy = bottom[0].data.reshape(-1, self._inputs), top[0].diff.reshape(-1, self._outputs)
        if self.learns[0]:
            self.blobs[0].diff[...] += x.T @ dy if self.settings.transpose else dy.T @ x
        if self.settings.bias_term and self.learns[1]:
            self.blobs[1].diff[...] += dy.sum(axis=0, dtype=float)
        if propagate_down[0]:
            self.xp.matmul(dy, self._matrix(self.blobs[0].data).T, out=bottom[0].diff.reshape(x.shape))

    def op(self) -> ops.Op:
        return self._gemm
