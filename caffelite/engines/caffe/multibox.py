"""MultiBoxLoss in float32, with no wait for the host."""

import functools

from ... import ops
from ...devices import cuda
from ...devices.formats import FLOAT32
from ...devices.launch import Function, Launch, by_value
from ..kernel import Operands, Setting, TunedKernel, Unsupported

_THREADS = 512
_MOST_INDICES = 2**24  # float32 holds each of them, and eight times as many fit an int


class MultiBoxKernel(TunedKernel):
    op: ops.MultiBox
    replayable = False  # the number of boxes is an argument, so a graph would seldom be used again

    def __init__(self, op: ops.MultiBox, setting: Setting) -> None:
        super().__init__(op, setting)
        self.channels_last = False
        if self.wide.element is not FLOAT32:
            raise Unsupported("its kernel for this layer is for float32")
        if max(op.priors, op.labels.images, op.labels.rows) > _MOST_INDICES:
            raise Unsupported(f"it takes at most {_MOST_INDICES} priors, images and boxes")

    def _faults(self, io: Operands) -> list[int]:
        """They outlast this binding, which the next batch may replace before the GPU has run it."""
        labels = self.op.labels
        complaints = labels.bad_image, labels.bad_class, labels.bad_side
        name = "box faults", io.top[0], labels.images
        return io.derived(name, lambda lasting: ([lasting.fault(each) for each in complaints], []))

    def forward(self, io: Operands) -> list[Launch]:
        op, labels = self.op, self.op.labels
        counts = labels.rows, op.priors, op.classes, labels.classes, labels.background, op.object_class
        flags = op.uses_difficult, op.bars_crossing, op.variance_in_target, op.inside_only, op.smooth, op.logistic
        amounts = op.match_overlap, op.negative_overlap, op.negatives_per_positive, op.location_weight
        rules = by_value([*counts, *flags, op.scores_count], "int32"), by_value(amounts, "float32")
        inputs = [io.read(value.data, self.wide) for value in io.bottom]
        *gradients, divisor = (io.write(value.data, self.wide) for value in io.saved)
        loss, priors = io.write(io.top[0].data, self.wide), labels.images * op.priors
        scratch = io.scratch(3 * labels.rows, "int32"), io.scratch(priors, "int32"), io.scratch(priors, "uint64")
        sums = io.scratch(2 * labels.images, "float64")
        each, total = (
            Function(__file__, "multibox_images", _THREADS, op.code),
            Function(__file__, "multibox_total", _THREADS),
        )
        return [
            *(functools.partial(cuda.clear, gradient) for gradient in gradients),
            each.bind(labels.images, _THREADS, *rules, *inputs, *scratch, *gradients, sums, *self._faults(io)),
            total.bind(1, _THREADS, labels.images, op.divisor or 0, sums, loss, divisor),
        ]

    def backward(self, io: Operands) -> list[Launch]:
        factors = io.read(io.top[0].diff, self.wide), io.read(io.saved[2].data, self.wide)
        scale = Function(__file__, "multibox_backward", self.element)
        return [
            scale.over(value.count, *factors, io.read(saved.data, self.wide), io.write(value.diff, self.plain))
            for value, saved, wanted in zip(io.bottom, io.saved, io.propagate_down)
            if wanted
        ]
