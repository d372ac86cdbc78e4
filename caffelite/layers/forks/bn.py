from collections.abc import Sequence
from dataclasses import replace

from ... import ops
from ...devices.formats import Array, Extent
from ...errors import ModelError
from ...layer import Blobs, register_layer
from ...proto import caffe_pb2
from ...proto.schema import enum_name
from ..base import ArrayLayer, Traits
from .checks import not_negative

_SEGNET_FIELDS = {"bn_mode", "scale_filler", "shift_filler"}
_SEGNET_EPSILON = 1e-9


@register_layer("BN")
class BNLayer(ArrayLayer):
    """y = scale * (x - mean) / sqrt(variance + eps) + shift, for each channel. Two forks gave this name to a layer.

    SegNet's has the parameters scale and shift. LEARN uses the batch's statistics in any phase, and two more tops take
    them; INFERENCE only scales and shifts. yjxiong's, which PSPNet took over, also stores the running mean and
    variance, and uses them in the TEST phase or when `frozen`. Frozen, it learns nothing.
    """

    traits = Traits(bottoms=(1, 1), tops=(1, 3), backward_reads="bottom", overwrites=True, tops_with_gradient=1)
    settings_field = "bn_param"

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        settings, shape = self.settings, (1, (*bottom[0].shape, 1, 1)[1], 1, 1)
        self._has_averages = not self._is_segnet(top)
        if self._has_averages:
            self._from_batch = self.phase == caffe_pb2.TRAIN and not settings.frozen
            self.epsilon = not_negative("eps", settings.eps)
            if not 0 <= settings.momentum <= 1:
                raise ModelError(f"momentum must be from 0 to 1, not {settings.momentum:g}")
            for filler in settings.slope_filler, settings.bias_filler, None:
                self.add_param(shape, filler)
            self.add_param(shape, default=float(settings.frozen))
            self.traits = replace(self.traits, statistics="updated" if self._from_batch else "read", learnt=(0, 1))
            if settings.frozen:
                self.traits = replace(self.traits, backward_reads="neither", learnt=())
        else:
            self._from_batch, self.epsilon = enum_name(settings, "bn_mode") == "LEARN", _SEGNET_EPSILON
            for filler in settings.scale_filler, settings.shift_filler:
                self.add_param(shape, filler)
        if len(top) > 1 and (self._has_averages or not self._from_batch):
            raise ModelError("only `bn_mode: LEARN` has tops for the mean and the variance")

    def _is_segnet(self, top: Blobs) -> bool:
        """With no settings, only yjxiong's layer is of use in a deploy net.

        A wrong guess cannot go unseen, because the weights of the two differ in number.
        """
        given = {field.name for field, _ in self.settings.ListFields()}
        segnet, other = sorted(given & _SEGNET_FIELDS), sorted(given - _SEGNET_FIELDS)
        if segnet and other:
            raise ModelError(f"bn_param mixes SegNet's {segnet[0]} with yjxiong's {other[0]}; these are two layers")
        return bool(segnet) if given else len(top) > 1 or len(self.layer_param.blobs) == 2

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        self._shape = shape = bottom[0].shape
        self._extent = Extent.around(shape, 1)
        if self._extent.channels != self.blobs[0].count:
            raise ModelError(f"has parameters for {self.blobs[0].count} channels, but its bottom's shape is {shape}")
        top[0].reshape(shape)
        for blob in top[1:]:
            blob.reshape(self.blobs[0].shape)

    def _columns(self) -> list[Array]:
        return [blob.data.reshape(-1, 1) for blob in self.blobs]

    @staticmethod
    def _mean(values: Array) -> Array:
        count = max(values.shape[0] * values.shape[2], 1)
        return (values.sum(axis=(0, 2), dtype=float) / count).astype(values.dtype)[:, None]

    def _statistics(self, x: Array) -> tuple[Array, Array, Array]:
        """The mean, the variance and the deviation; `x` is read only if they come from the batch."""
        if self._from_batch:
            mean = self._mean(x)
            variance = self._mean((x - mean) ** 2)
        elif self._has_averages:
            mean, variance = self._columns()[2:]
        else:
            return 0, 1, 1
        return mean, variance, self.xp.sqrt(variance + self.epsilon)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        x, y = bottom[0].data.reshape(self._extent), top[0].data.reshape(self._extent)
        (scale, shift, *averages), (*statistics, deviation) = self._columns(), self._statistics(x)
        self.xp.subtract(x, statistics[0], out=y)
        y *= scale / deviation
        y += shift
        for blob, values in zip(top[1:], statistics):
            blob.data[...] = values.reshape(blob.shape)
        for average, values in zip(averages if self._from_batch else (), statistics):
            average[...] = self.settings.momentum * average + (1 - self.settings.momentum) * values

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        dy = top[0].diff.reshape(self._extent)
        x: Array = None if self.settings.frozen else bottom[0].data.reshape(self._extent)
        mean, _, deviation = self._statistics(x)
        normalised = (x - mean) / deviation if self._from_batch or self.learns[0] else None
        for at, blob in enumerate(self.blobs[:2]):
            if self.learns[at]:
                blob.diff[...] += (dy if at else dy * normalised).sum(axis=(0, 2), dtype=float).reshape(blob.shape)
        if propagate_down[0]:
            if self._from_batch:
                dy = dy - self._mean(dy) - normalised * self._mean(dy * normalised)
            self.xp.multiply(dy, self._columns()[0] / deviation, out=bottom[0].diff.reshape(self._extent))

    def op(self) -> ops.Op | None:
        if self._from_batch or len(self._shape) < 2:
            return None
        return ops.StoredNorm(self._shape, 1, self.epsilon) if self._has_averages else ops.Scale(self._shape, 1)
