from collections.abc import Sequence

from .. import ops
from ..devices.formats import Extent
from ..errors import ModelError
from ..layer import Blobs, register_layer
from ..proto.schema import optional
from .base import BuiltinLayer, Traits, canonical_axis


@register_layer("Scale")
class ScaleLayer(BuiltinLayer):
    """y = x * s + b. The factor s is learnt or is a second bottom; its axes line up with x's from `axis` on."""

    _traits = Traits(bottoms=(1, 2), tops=(1, 1), backward_reads="bottom", overwrites=True)
    _settings_field = "scale_param"

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        settings, shape = self._settings, bottom[-1].shape
        self._learnt = len(bottom) == 1
        if self._learnt:
            axis = canonical_axis(settings.axis, shape) if settings.num_axes else 0
            if not -1 <= settings.num_axes <= len(shape) - axis:
                raise ModelError(
                    f"num_axes {settings.num_axes} from axis {axis} does not fit a bottom of shape {shape}"
                )
            shape = shape[axis:] if settings.num_axes == -1 else shape[axis : axis + settings.num_axes]
            self._add_param(shape, optional(settings, "filler"), default=1.0)
        if settings.bias_term:
            self._add_param(shape, settings.bias_filler)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        self._shape = shape = bottom[0].shape
        factors = (self.blobs[0] if self._learnt else bottom[1]).shape
        self._axis = axis = canonical_axis(self._settings.axis, shape) if factors else 0
        for name, sizes in [("factors", factors), *(("parameters", blob.shape) for blob in self.blobs)]:
            if sizes != shape[axis : axis + len(factors)]:
                raise ModelError(f"{name} of shape {sizes} do not match a bottom of shape {shape} from axis {axis} on")
        self._extent = Extent.around(shape, axis, len(factors))
        top[0].reshape(shape)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        factors, y = self._params[0] if self._learnt else bottom[1], top[0].data.reshape(self._extent)
        self._xp.multiply(bottom[0].data.reshape(self._extent), factors.data.reshape(-1, 1), out=y)
        if self._settings.bias_term:
            y += self._params[-1].data.reshape(-1, 1)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        factors, dy = self._params[0] if self._learnt else bottom[1], top[0].diff.reshape(self._extent)
        if self._settings.bias_term and self._learns[-1]:
            self._params[-1].diff[...] += dy.sum(axis=(0, 2), dtype=float).reshape(factors.shape)
        if self._learns[0] if self._learnt else propagate_down[1]:
            gradient = (dy * bottom[0].data.reshape(dy.shape)).sum(axis=(0, 2), dtype=float).reshape(factors.shape)
            factors.diff[...] = factors.diff + gradient if self._learnt else gradient
        if propagate_down[0]:
            self._xp.multiply(dy, factors.data.reshape(-1, 1), out=bottom[0].diff.reshape(dy.shape))

    def _op(self) -> ops.Op | None:
        return ops.Scale(self._shape, self._axis) if self._learnt and len(self.blobs[0].shape) == 1 else None
