"""The plain maths of every loss of the form -sum(t * log p), on arrays of shape (outer, channels, inner)."""

from typing import Any

from ..devices.formats import Array, Extent
from ..ops import Labels
from .labels import read_labels
from .softmax import channel_sum, log_softmax


class CrossEntropy:
    """Nothing here is divided or weighted. A target of 0 adds nothing to the loss, even where log p is -inf."""

    def __init__(self, xp: Any, x: Array, given: Array, targets: Labels | str, from_logits: bool) -> None:
        self.xp, self._from_logits, self._divergence = xp, from_logits, targets == "divergence"
        self.log_p = log_softmax(xp, x) if from_logits else x
        self.counted = xp.ones((len(x), 1, x.shape[2]), bool)
        if isinstance(targets, Labels):
            labels, self.counted = read_labels(xp, given, Extent(*x.shape), targets)
            one_hot = (labels == xp.arange(targets.classes)[:, None]).astype(x.dtype)
            weights = xp.asarray(targets.class_weights or [1], x.dtype)[:, None]
            self._t = (one_hot * (1 - targets.smoothing) + targets.smoothing / targets.classes) * weights * self.counted
        else:
            self._t = xp.maximum(given.reshape(x.shape), 0) if self._divergence else given.reshape(x.shape)

    def _log_ratio(self) -> Array:
        return (self.xp.log(self._t) if self._divergence else 0) - self.log_p

    def terms(self) -> Array:
        return self.xp.where(self._t == 0, 0, self._t * self._log_ratio())

    def loss(self) -> Array:
        return self.terms().sum(dtype=float)

    def input_gradient(self) -> Array:
        if not self._from_logits:
            return -self._t
        return self.xp.where(self.counted, self.xp.exp(self.log_p) * channel_sum(self._t) - self._t, 0)

    def target_gradient(self) -> Array:
        return self.xp.where(self._t == 0, 0, self._log_ratio() + 1) if self._divergence else self._log_ratio()
