import math
from collections.abc import Sequence

from ... import ops
from ...devices.formats import Array, Extent
from ...errors import ModelError
from ...layer import Blobs, register_layer
from ..base import ArrayLayer, Traits
from ..labels import loss_divisor
from ..losses import common_shape
from .checks import all_positive


@register_layer("SmoothL1Loss")
class SmoothL1LossLayer(ArrayLayer):
    """loss = sum(outside * f(inside * (x - t))) / N; f(d) = (sigma * d)^2 / 2 near 0, else |d| - 1 / (2 * sigma^2).

    The two pieces meet at |d| = 1 / sigma^2. The weights are an optional third and fourth bottom, with no gradient.
    """

    traits = Traits(bottoms=(2, 4), tops=(1, 1), backward_reads="bottom", labels=(2, 3), is_loss=True)
    settings_field = "smooth_l1_loss_param"
    _normalization = "BATCH_SIZE"  # unless loss_param sets one

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        self._steepness = all_positive("sigma", [self.settings.sigma])[0] ** 2
        settings = self.layer_param.loss_param
        if settings.HasField("ignore_label") or settings.label_smoothing or settings.class_weighting:
            raise ModelError("ignore_label, label_smoothing and class_weighting need labels, not boxes")

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        shapes = [blob.shape for blob in bottom]
        axes = max(len(shape) for shape in shapes)
        if len({shape + (1,) * (axes - len(shape)) for shape in shapes}) > 1:  # (R, 84) goes with (R, 84, 1, 1)
            raise ModelError(f"all bottoms must have one shape, not {', '.join(map(str, shapes))}")
        self._divisor = loss_divisor(self.layer_param.loss_param, Extent.around(shapes[0], 1), self._normalization)
        self._shape = common_shape(bottom)
        top[0].reshape(())

    def _terms(self, bottom: Blobs) -> tuple[Array, list[Array]]:
        """The differences, after the inside weights; and all the weights."""
        x, target, *weights = (blob.data.ravel() for blob in bottom)
        return math.prod(weights[:1], start=x - target), weights

    def _errors(self, bottom: Blobs) -> Array:
        difference, weights = self._terms(bottom)
        size, knee = abs(difference), 1 / self._steepness
        errors = self.xp.where(size < knee, size * size * (self._steepness / 2), size - knee / 2)
        return math.prod(weights[1:], start=errors)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        top[0].data[...] = self._errors(bottom).sum(dtype=float) / self._divisor

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        difference, weights = self._terms(bottom)
        slopes = math.prod(weights, start=(difference * self._steepness).clip(-1, 1))
        for blob, wanted, sign in zip(bottom, propagate_down, (1, -1)):
            if wanted:
                blob.diff[...] = slopes.reshape(blob.shape) * (sign * top[0].diff / self._divisor)

    def op(self) -> ops.Op | None:
        one_top = len(self.layer_param.top) < 2
        return ops.PointwiseLoss("SMOOTH", self._shape, self._divisor, self._steepness) if one_top else None
