"""Normalisation within one item: LRN and MVN."""

import math
from collections.abc import Sequence
from typing import Literal

from .. import ops
from ..devices.formats import Array
from ..errors import ModelError
from ..layer import Blobs, register_layer
from ..proto.schema import enum_name
from .base import ArrayLayer, Traits, image_shape

_LARGEST_REGION = 2**16


@register_layer("LRN")
class LRNLayer(ArrayLayer):
    """y = x * (k + alpha * mean(x ** 2)) ** -beta, over `local_size` channels or a square of that side.

    What lies outside the blob counts as 0. As in Caffe, WITHIN_CHANNEL takes 1 for k.
    """

    traits = Traits(bottoms=(1, 1), tops=(1, 1), backward_reads="bottom")
    settings_field = "lrn_param"

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        settings = self.settings
        if settings.local_size % 2 == 0 or settings.local_size > _LARGEST_REGION:
            raise ModelError(f"local_size is {settings.local_size}; it must be odd, and below {_LARGEST_REGION}")
        self._across = enum_name(settings, "norm_region") == "ACROSS_CHANNELS"
        self._axes = [1] if self._across else [2, 3]
        self._k = settings.k if self._across else 1
        self._weight = settings.alpha / settings.local_size ** len(self._axes)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        self._shape = image_shape(bottom[0])
        top[0].reshape(self._shape)

    def _neighbours(self, values: Array) -> Array:
        """The sum over each value's region."""
        for axis in self._axes:
            totals = values.copy()
            source, target = values.swapaxes(0, axis), totals.swapaxes(0, axis)
            for distance in range(1, min(self.settings.local_size // 2 + 1, len(source))):
                target[distance:] += source[:-distance]
                target[:-distance] += source[distance:]
            values = totals
        return values

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        x = bottom[0].data
        top[0].data[...] = x * (self._k + self._weight * self._neighbours(x * x)) ** -self.settings.beta

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        x, beta = bottom[0].data, self.settings.beta
        scale = self._k + self._weight * self._neighbours(x * x)
        direct = top[0].diff * scale**-beta
        bottom[0].diff[...] = direct - 2 * self._weight * beta * x * self._neighbours(direct * x / scale)

    def op(self) -> ops.Op:
        settings = self.settings
        if not self._across:
            return ops.PlaneLRN(self._shape, settings.local_size, self._weight, settings.beta)
        return ops.LRN(self._shape, 1, settings.local_size, settings.alpha, settings.beta, settings.k)


@register_layer("MVN")
class MVNLayer(ArrayLayer):
    """y = (x - mean) / (deviation + eps) for each plane, or for each item with `across_channels`. The top is 4-D."""

    traits = Traits(bottoms=(1, 1), tops=(1, 1), backward_reads="bottom")
    settings_field = "mvn_param"

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        blob = bottom[0]
        self._shape = shape = blob.num, blob.channels, blob.height, blob.width
        self._groups = math.prod(shape[: 1 if self.settings.across_channels else 2])
        top[0].reshape(shape)

    def _mean(self, values: Array) -> Array:
        return values.mean(axis=1, keepdims=True, dtype=float).astype(values.dtype)

    def _centred(self, array: Array) -> Array:
        rows = array.reshape(self._groups, -1)
        return rows - self._mean(rows)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        y = self._centred(bottom[0].data)
        if self.settings.normalize_variance:
            y /= self.xp.sqrt(self._mean(y * y)) + self.settings.eps
        top[0].data[...] = y.reshape(top[0].shape)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        dx = self._centred(top[0].diff)
        if self.settings.normalize_variance:
            centred = self._centred(bottom[0].data)
            deviation = self.xp.sqrt(self._mean(centred * centred))
            y = centred / (deviation + self.settings.eps)
            through_deviation = self.xp.where(deviation > 0, self._mean(dx * y) / deviation, 0)
            dx = dx / (deviation + self.settings.eps) - y * through_deviation
        bottom[0].diff[...] = dx.reshape(bottom[0].shape)

    def op(self) -> ops.Op:
        settings = self.settings
        over: Literal["item", "plane"] = "item" if settings.across_channels else "plane"
        return ops.Standardise(
            self._shape, over, centred=True, divides=settings.normalize_variance, margin=settings.eps
        )
