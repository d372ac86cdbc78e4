from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .. import ops
from ..devices.formats import Array
from ..errors import ModelError, logger
from ..layer import Blobs, register_layer
from ..proto import caffe_pb2
from ..proto.blobs import StoredBlob
from ..proto.schema import optional
from .base import ArrayLayer, Traits

_ONE = StoredBlob((1,), False, lambda: np.ones(1))


@register_layer("BatchNorm")
class BatchNormLayer(ArrayLayer):
    """y = (x - mean) / sqrt(variance + eps) for each channel, from the batch or from the stored statistics.

    The parameters are decayed sums of the means and of the unbiased variances, and the weight of those sums.
    NVCaffe's `scale_bias` adds a learnt factor and bias after them.
    """

    traits = Traits(bottoms=(1, 1), tops=(1, 1), backward_reads="top", overwrites=True, statistics="updated")
    settings_field = "batch_norm_param"

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        if not self.settings.eps >= 0:
            raise ModelError(f"eps is {self.settings.eps:g}; it cannot be negative")
        self._from_batch = not optional(self.settings, "use_global_stats", self.phase == caffe_pb2.TEST)
        if not self._from_batch:
            self.traits = replace(self.traits, backward_reads="neither", statistics="read")
        channels, settings = (*bottom[0].shape, 1, 1)[1], self.settings
        for size in (channels, channels, 1):
            self.add_param((size,))
        self._affine = settings.scale_bias or settings.HasField("scale_filler") or settings.HasField("bias_filler")
        if self._affine:
            self.add_param((channels,), optional(settings, "scale_filler"), default=1.0)
            self.add_param((channels,), settings.bias_filler)
            self.traits = replace(self.traits, backward_reads="neither", learnt=(3, 4))

    def adopt(self, stored: Sequence[StoredBlob | None]) -> Sequence[StoredBlob | None]:
        """NVCaffe stores the mean and variance themselves, in an order that depends on its version."""
        shape = self.blobs[0].shape
        spellings = {(1, *shape, 1, 1): shape, (1, 1, 1, 1): (1,)}
        respelt = [
            replace(blob, shape=spellings[blob.shape], legacy=False) if blob and blob.shape in spellings else blob
            for blob in stored
        ]
        blobs = list(filter(None, respelt))
        if len(blobs) != len(stored):  # some are shared, and were saved with another layer
            return respelt
        shapes, ours = [blob.shape for blob in blobs], [blob.shape for blob in self.blobs]
        before_016 = len(blobs) == 5 and all(blob and len(blob.shape) == 4 and not blob.raw for blob in stored)
        # With one channel the shapes of 0.14 and 0.15 are alike, but the unused value is 0.
        if before_016 and shapes == ours and (shape != (1,) or not blobs[2].read().any()):
            return [*blobs[3:], _ONE, *blobs[:2]]  # 0.14: factor, bias, unused, mean, variance
        if shapes == [shape] * 4 + [(1,)] and (shape != (1,) or before_016):
            return [*blobs[2:4], _ONE, *blobs[:2]]  # 0.15: factor, bias, mean, variance, unused
        if shapes == ours and not blobs[2].read().any() and any(blob.read().any() for blob in blobs[:2]):
            if blobs[2].raw or self._affine:  # 0.16 leaves the weight at 0, and Caffe wrote no such file
                return [*blobs[:2], _ONE, *blobs[3:]]
            logger.warning(
                "Layer %r (BatchNorm): the weight file has a mean and a variance, but its third blob is 0, so they are "
                "ignored, as in Caffe. If NVCaffe wrote the file, set net.params[%r][2].data[...] = 1",
                *[self.layer_param.name] * 2,
            )
        return blobs

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        shape, settings = bottom[0].shape, self.settings
        self._norm = ops.Norm(shape, 1, self._from_batch, settings.moving_average_fraction, settings.eps)
        if self._norm.extent.channels != self.blobs[0].count:
            raise ModelError(f"has statistics for {self.blobs[0].count} channels, but its bottom's shape is {shape}")
        top[0].reshape(shape)
        self.save_for_backward(self.blobs[0].shape, self.blobs[0].shape, *[shape] * self._affine)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        x, y = bottom[0].data.reshape(self._norm.extent), top[0].data.reshape(self._norm.extent)
        means, variances, weight = (blob.data for blob in self.blobs[:3])
        if self._from_batch:
            mean = self._mean(x)
            self.xp.subtract(x, mean[:, None], out=y)
            variance, count = self._mean(y * y), x.size // len(mean)
            for total, term in (means, mean), (variances, variance * (count / max(count - 1, 1))), (weight, 1):
                total[...] = self._norm.decay * total + term
        else:
            factor = self.xp.where(weight == 0, 0, 1 / weight)
            mean, variance = means * factor, variances * factor
            self.xp.subtract(x, mean[:, None], out=y)
        inverse_deviation = 1 / self.xp.sqrt(variance + self._norm.epsilon)
        y *= inverse_deviation[:, None]
        for saved, values in zip(self.saved, (inverse_deviation, mean, top[0].data)):
            saved.data[...] = values
        if self._affine:
            y *= self.blobs[3].data[:, None]
            y += self.blobs[4].data[:, None]

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        dy, normalised = top[0].diff.reshape(self._norm.extent), self.saved[2] if self._affine else top[0]
        if self._affine:
            for blob, learns, terms in zip(
                self.blobs[3:], self.learns[3:], (dy * normalised.data.reshape(dy.shape), dy)
            ):
                if learns:
                    blob.diff[...] += terms.sum(axis=(0, 2), dtype=float)
            dy = dy * self.blobs[3].data[:, None]
        if not propagate_down[0]:
            return
        if self._from_batch:
            y = normalised.data.reshape(dy.shape)
            dy = dy - self._mean(dy)[:, None] - y * self._mean(dy * y)[:, None]
        bottom[0].diff.reshape(dy.shape)[...] = dy * self.saved[0].data[:, None]

    @staticmethod
    def _mean(values: Array) -> Array:
        return values.mean(axis=(0, 2), dtype=float).astype(values.dtype)

    def op(self) -> ops.Op | None:
        return None if self._affine else self._norm
