"""Plain stochastic gradient descent with momentum and weight decay, with no solver file."""

import math

from .. import ops
from ..devices.interrupts import Gate
from ..errors import ModelError
from ..net import Net
from .trainer import Trainer


class SGD:
    """Trains a net on whatever its input blobs hold. The three rates are attributes, and may change between steps.

    Caffe's rule: v = momentum * v + learning_rate * lr_mult * (gradient + weight_decay * decay_mult * w); w -= v.
    """

    def __init__(self, net: Net, learning_rate: float, momentum: float = 0.0, weight_decay: float = 0.0) -> None:
        if not any(node.runs_backward and any(node.learns) for node in net.graph.nodes):
            raise ModelError("this net has nothing to train: no parameter with a nonzero lr_mult leads to a loss")
        self.net = net
        self.learning_rate = learning_rate
        self.momentum = momentum
        self.weight_decay = weight_decay
        self._trainer = Trainer(net, ops.Update("SGD"))

    def step(self) -> None:
        """Clear the gradients, run both passes and update. On a GPU this does not wait, and replays as a CUDA graph."""
        rates = self.learning_rate, self.momentum, self.weight_decay
        if not all(0 <= rate < math.inf for rate in rates):
            raise ModelError(f"learning_rate, momentum and weight_decay must be finite and not negative: {rates}")
        with self.net.plan.turns.lock, Gate() as gate, gate.closed():
            self._trainer.step(ops.Rates(self.learning_rate, self.momentum, decay=self.weight_decay))

    @property
    def loss(self) -> float:
        """The weighted sum of the losses in the last forward pass. Reading it waits for the GPU."""
        return self.net.graph.loss()
