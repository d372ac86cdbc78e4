import functools
import operator
from collections.abc import Sequence
from dataclasses import replace

from .. import ops
from ..devices.formats import Array
from ..errors import ModelError
from ..layer import Blobs, register_layer
from ..proto.schema import enum_name
from .base import ANY, ArrayLayer, Traits, same_shapes


@register_layer("Eltwise")
class EltwiseLayer(ArrayLayer):
    """The weighted SUM, the PROD or the MAX of the bottoms, element by element."""

    traits = Traits(bottoms=(2, ANY), tops=(1, 1), backward_reads="bottom")
    settings_field = "eltwise_param"

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        self._operation = enum_name(self.settings, "operation")
        self._coefficients = tuple(self.settings.coeff) or (1.0,) * len(bottom)
        if len(self._coefficients) != len(bottom):
            raise ModelError(f"has {len(bottom)} bottoms but {len(self._coefficients)} coeff values")
        if self.settings.coeff and self._operation == "PROD":
            raise ModelError("PROD takes no coeff")
        if self._operation == "SUM":
            self.traits = replace(self.traits, backward_reads="neither")

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        top[0].reshape(same_shapes(bottom))

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        terms = [blob.data for blob in bottom]
        if self._operation == "SUM":
            terms = [term if weight == 1 else weight * term for weight, term in zip(self._coefficients, terms)]
        combine = {"SUM": operator.add, "PROD": operator.mul, "MAX": self.xp.maximum}[self._operation]
        top[0].data[...] = functools.reduce(combine, terms)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        dy = top[0].diff
        winners = self._winners(bottom) if self._operation == "MAX" else None
        for index, blob in enumerate(bottom):
            if not propagate_down[index]:
                continue
            if self._operation == "SUM":
                blob.diff[...] = self._coefficients[index] * dy
            elif self._operation == "PROD":
                others = (other.data for at, other in enumerate(bottom) if at != index)
                blob.diff[...] = functools.reduce(operator.mul, others, dy)
            else:
                blob.diff[...] = self.xp.where(winners == index, dy, 0)

    def _winners(self, bottom: Blobs) -> Array:
        """As in Caffe, a tie between the first two bottoms goes to the second, and any other to the earlier."""
        order = [1, 0, *range(2, len(bottom))]
        return self.xp.asarray(order)[self.xp.stack([bottom[index].data for index in order]).argmax(axis=0)]

    def op(self) -> ops.Op | None:
        if self._operation == "SUM":
            return ops.Sum(self._coefficients)
        return {"PROD": ops.Product(), "MAX": ops.Maximum()}[self._operation] if len(self._coefficients) == 2 else None
