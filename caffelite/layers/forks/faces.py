"""The layers that train features for telling faces apart. Their gradients are the forks', which are not all exact."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ... import ops
from ...blob import Value
from ...devices.formats import FLOAT64, Array, Extent, Shape
from ...errors import ModelError, logger
from ...layer import Blobs, register_layer
from ..base import ArrayLayer, Traits, canonical_axis, positive
from ..labels import read_labels


class _ClassVectors(ArrayLayer):
    """Takes features and their labels, and learns one vector for each class."""

    traits = Traits(bottoms=(2, 2), tops=(1, 1), backward_reads="bottom", labels=(1,), tops_with_gradient=1)
    _filler_field: str

    def _split(self, shape: Shape) -> tuple[Shape, int]:
        axis = canonical_axis(self.settings.axis, shape)
        return shape[:axis], math.prod(shape[axis:])

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        self._classes = positive("num_output", self.settings.num_output)
        self._width = positive("the number of features", self._split(bottom[0].shape)[1])
        self.add_param((self._classes, self._width), getattr(self.settings, self._filler_field))

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        self._items, width = self._split(bottom[0].shape)
        if width != self._width:
            raise ModelError(f"it takes {self._width} features, but a bottom of shape {bottom[0].shape} gives {width}")
        if bottom[1].count != math.prod(self._items):
            raise ModelError(f"{math.prod(self._items)} items need one label each, not shape {bottom[1].shape}")

    def _features_and_labels(self, bottom: Blobs) -> tuple[Array, Array]:
        extent = Extent(bottom[1].count, self._classes, 1)
        labels, _ = read_labels(self.xp, bottom[1].data, extent, ops.Labels(self._classes))
        return bottom[0].data.reshape(extent.outer, self._width), labels.ravel()


@register_layer("CenterLoss")
class CenterLossLayer(_ClassVectors):
    """loss = sum((x - centre of its class) ** 2) / (2 * num).

    A centre's diff gains sum(centre - x) / (1 + the items in its class), whatever the loss weight. As in the fork,
    that weight is 0 unless it is given.
    """

    settings_field, _filler_field = "center_loss_param", "center_filler"

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        super().setup(bottom, top)
        if not self.layer_param.loss_weight:
            logger.warning("layer %r: CenterLoss adds nothing to the loss without a loss_weight", self.layer_param.name)

    @property
    def scaled_with_losses(self) -> Sequence[Value]:
        """In float16 the solver divides every gradient by its loss scale, so the centres' must have that factor too."""
        return self.saved_values

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        super().reshape(bottom, top)
        top[0].reshape(())
        self.save_for_backward(())  # the loss scale

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        x, labels = self._features_and_labels(bottom)
        top[0].data[...] = ((x - self.blobs[0].data[labels]) ** 2).sum(dtype=float) / (2 * max(len(x), 1))
        for scale in self.saved:
            scale.data[...] = 1

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        x, labels = self._features_and_labels(bottom)
        gaps = x - self.blobs[0].data[labels]
        if self.learns[0]:  # by a product, because `add.at` has no fixed order on the GPU
            members = (self.xp.arange(self._classes)[:, None] == labels).astype(x.dtype)
            self.blobs[0].diff[...] -= members @ gaps * (self.saved[0].data / (members.sum(axis=1, keepdims=True) + 1))
        if propagate_down[0]:
            bottom[0].diff[...] = gaps.reshape(bottom[0].shape) * (top[0].diff / max(len(x), 1))


class _Margin(NamedTuple):
    """For each item and its own class, as columns."""

    length: Array
    cosine: Array
    psi: Array
    slope: Array  # of psi against the cosine


@register_layer("MarginInnerProduct")
class MarginInnerProductLayer(_ClassVectors):
    """SphereFace: y = x W', but an item's own class scores (lambda * x.w + |x| * psi) / (1 + lambda).

    psi = (-1)^k * cos(m * angle) - 2k, for k = floor(m * angle / pi). Each forward pass first scales the rows of W
    to length 1, in place. A second top takes lambda, which falls with the number of passes.
    """

    traits = replace(_ClassVectors.traits, tops=(1, 2), statistics="updated", learnt=(0,))
    settings_field, _filler_field = "margin_inner_product_param", "weight_filler"

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        for name in "base", "gamma", "power", "iteration", "lambda_min":
            if not 0 <= (value := getattr(self.settings, name)) < math.inf:
                raise ModelError(f"{name} is {value:g}; it must be finite and not negative")
        super().setup(bottom, top)
        self._multiple = self.settings.type + 1
        self.carried_values = [Value(FLOAT64, (1,))]  # the passes so far

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        super().reshape(bottom, top)
        for blob, shape in zip(top, [(*self._items, self._classes), (1,)]):
            blob.reshape(shape)
        self.save_for_backward((1,))  # lambda

    def _lengths(self, rows: Array) -> Array:
        return self.xp.sqrt((rows * rows).sum(axis=1, keepdims=True))

    def _divided(self, values: Array, lengths: Array) -> Array:
        """A vector of zeros has no direction. The fork gives NaN for it."""
        return values / self.xp.where(lengths == 0, 1, lengths)

    def _margin(self, x: Array, own: Array) -> _Margin:
        xp, m, length = self.xp, self._multiple, self._lengths(x)
        cosine = self._divided((x * own).sum(axis=1, keepdims=True), length).clip(-1, 1)
        k = xp.minimum(xp.floor(xp.arccos(cosine) * (m / math.pi)), m - 1)
        # Chebyshev's polynomials give cos(m * angle), and its slope without a division by the sine.
        first, second = cosine, xp.ones_like(cosine)
        for _ in range(m - 1):
            first, second = cosine * first - (1 - cosine * cosine) * second, cosine * second + first
        sign = 1 - 2 * (k % 2)
        return _Margin(length, cosine, sign * first - 2 * k, sign * m * second)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        xp, settings, weights, passes = self.xp, self.settings, self.blobs[0].data, self.carried[0].data
        x, labels = self._features_and_labels(bottom)
        passes += 1
        blend = settings.base * (1 + settings.gamma * (settings.iteration + passes)) ** -settings.power
        blend = xp.maximum(blend, settings.lambda_min).astype(x.dtype)
        for blob in (*top[1:], *self.saved):
            blob.data[...] = blend
        weights[...] = self._divided(weights, self._lengths(weights))
        y = x @ weights.T
        if self._multiple > 1:
            margin = self._margin(x, weights[labels])
            y[xp.arange(len(x)), labels] += (margin.length * (margin.psi - margin.cosine)).ravel() / (1 + blend)
        top[0].data[...] = y.reshape(top[0].shape)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        xp, (x, labels), weights = self.xp, self._features_and_labels(bottom), self.blobs[0].data
        dy = top[0].diff.reshape(len(x), self._classes)
        if self.learns[0]:  # InnerProduct's, as in the fork
            self.blobs[0].diff[...] += dy.T @ x
        if not propagate_down[0]:
            return
        dx = dy @ weights
        if self._multiple > 1:
            # The gradient of |x| * psi is a * w + b * x. The fork divides it by the length of (a, b).
            margin = self._margin(x, own := weights[labels])
            a, b = margin.slope, self._divided(margin.psi - margin.cosine * margin.slope, margin.length)
            share = dy[xp.arange(len(x)), labels][:, None] / (1 + self.saved[0].data)
            dx += share * ((a * own + b * x) / xp.hypot(a, b) - own)
        bottom[0].diff[...] = dx.reshape(bottom[0].shape)
