"""Layers that sum up or search along axes."""

import math
from collections.abc import Sequence
from typing import Literal

from .. import ops
from ..devices.formats import Extent
from ..errors import ModelError
from ..layer import Blobs, register_layer
from ..proto.schema import enum_name
from .base import ArrayLayer, Traits, canonical_axis

_TERMS: dict[str, Literal["ABSOLUTE", "SQUARE"]] = {"ASUM": "ABSOLUTE", "SUMSQ": "SQUARE"}


@register_layer("Reduction")
class ReductionLayer(ArrayLayer):
    """coeff times the SUM, ASUM (of absolute values), SUMSQ or MEAN over every axis from `axis` on."""

    traits = Traits(bottoms=(1, 1), tops=(1, 1), backward_reads="bottom")
    settings_field = "reduction_param"

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        shape, self._operation = bottom[0].shape, enum_name(self.settings, "operation")
        axis = canonical_axis(self.settings.axis, shape)
        self._rows = math.prod(shape[:axis]), math.prod(shape[axis:])
        self._factor = self.settings.coeff / (max(self._rows[1], 1) if self._operation == "MEAN" else 1)
        self._op = ops.Total(shape, axis, _TERMS.get(self._operation, "VALUE"), self._factor)
        top[0].reshape(shape[:axis])

    def op(self) -> ops.Op:
        return self._op

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        x = bottom[0].data.reshape(self._rows)
        terms = abs(x) if self._operation == "ASUM" else x * x if self._operation == "SUMSQ" else x
        top[0].data.reshape(-1)[...] = self._factor * terms.sum(axis=1, dtype=float)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        x = bottom[0].data.reshape(self._rows)
        slope = self.xp.sign(x) if self._operation == "ASUM" else 2 * x if self._operation == "SUMSQ" else 1
        bottom[0].diff.reshape(self._rows)[...] = self._factor * top[0].diff.reshape(-1, 1) * slope


@register_layer("ArgMax")
class ArgMaxLayer(ArrayLayer):
    """The positions of the `top_k` largest values, along `axis` or in each whole item. A tie goes to the last.

    `out_max_val` gives the values: in place of the positions if `axis` is set, and otherwise after them.
    """

    traits = Traits(bottoms=(1, 1), tops=(1, 1), backward_reads="neither", tops_with_gradient=0)
    settings_field = "argmax_param"

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        shape, settings = bottom[0].shape, self.settings
        axis = canonical_axis(settings.axis, shape)
        if settings.HasField("axis"):
            self._extent = Extent.around(shape, axis)
            output = (*shape[:axis], settings.top_k, *shape[axis + 1 :])
        else:
            self._extent = Extent.around(shape, 1, len(shape))
            output = (shape[0], 1 + settings.out_max_val, settings.top_k, *[1] * (len(shape) - 3))
        if not 1 <= settings.top_k <= self._extent.channels:
            raise ModelError(f"top_k is {settings.top_k}; it must be from 1 to the {self._extent.channels} candidates")
        top[0].reshape(output)
        along = settings.HasField("axis")
        span = (shape, axis) if along else (self._extent, 1)
        self._op = ops.Largest(*span, settings.top_k, not (along and settings.out_max_val), settings.out_max_val)

    def op(self) -> ops.Op:
        return self._op

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        xp, settings, x = self.xp, self.settings, bottom[0].data.reshape(self._extent)
        if settings.top_k == 1:
            result = self._extent.channels - 1 - x[:, ::-1].argmax(axis=1)[:, None]
        else:
            result = xp.argsort(x, axis=1, kind="stable")[:, ::-1][:, : settings.top_k]
        if settings.out_max_val:
            values = xp.take_along_axis(x, result, axis=1)
            result = values if settings.HasField("axis") else xp.concatenate([result, values], axis=1)
        top[0].data[...] = result.reshape(top[0].shape)
