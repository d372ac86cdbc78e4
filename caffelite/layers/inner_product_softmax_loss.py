from collections.abc import Sequence

from .. import ops
from ..devices.formats import Extent
from ..layer import Blobs, register_layer
from .base import Traits
from .cross_entropy import CrossEntropy
from .inner_product import InnerProductLayer
from .labels import check_label_count, labels_for_loss, loss_divisor

MOST_LOGITS = 1 << 22


@register_layer("InnerProductSoftmaxLoss")
class InnerProductSoftmaxLossLayer(InnerProductLayer):
    """InnerProduct and SoftmaxWithLoss, a chunk of rows at a time. Its parameters are InnerProduct's.

    If a backward pass may follow, the forward pass also finds the gradients, while it has each chunk's logits.
    """

    traits = Traits(bottoms=(2, 2), tops=(1, 1), backward_reads="neither", labels=(1,), is_loss=True)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        logits, settings = self._output_shape(bottom[0].shape), self.layer_param.loss_param
        extent = Extent(self._gemm.rows, self._outputs, 1)
        check_label_count(logits, extent, bottom[1])
        self._loss = ops.ProjectedLoss(
            self._gemm, labels_for_loss(settings, self._outputs), loss_divisor(settings, extent)
        )
        self.save_for_backward((), bottom[0].shape, self.blobs[0].shape, (self._outputs,))
        top[0].reshape(())

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        all_x, labels = bottom[0].data.reshape(self._gemm.rows, self._inputs), bottom[1].data.reshape(-1)
        loss, counted = 0.0, 0
        for saved in self.saved:
            saved.data[...] = 0
        for chunk in self._loss.chunks(MOST_LOGITS):
            rows = slice(chunk.start, chunk.stop)
            logits = self._project(all_x[rows])[:, :, None]
            maths = CrossEntropy(self.xp, logits, labels[rows], self._loss.labels, from_logits=True)
            loss, counted = loss + maths.loss(), counted + maths.counted.sum()
            if self.saved:
                dy, (_, dx, dw, db) = maths.input_gradient()[:, :, 0], (saved.data for saved in self.saved)
                dx.reshape(all_x.shape)[rows] = dy @ self._matrix(self.blobs[0].data).T
                self._matrix(dw)[...] += all_x[rows].T @ dy
                db += dy.sum(axis=0)
        divisor = self._loss.divisor or self.xp.maximum(counted, 1)
        top[0].data[...] = loss / divisor
        for saved in self.saved[:1]:
            saved.data[...] = divisor

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        factor = top[0].diff / self.xp.maximum(self.saved[0].data, 1)
        if propagate_down[0]:
            bottom[0].diff[...] = factor * self.saved[1].data
        for blob, learns, saved in zip(self.blobs, self.learns, self.saved[2:]):
            if learns:
                blob.diff[...] += factor * saved.data

    def op(self) -> ops.Op:
        return self._loss
