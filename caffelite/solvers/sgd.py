"""Plain stochastic gradient descent with momentum and weight decay."""

import math

import numpy as np

from ..blob import Value
from ..devices.formats import FLOAT64
from ..devices.tensor import Arena
from ..engines.caffe.update import sgd_update
from ..engines.kernel import Operands
from ..errors import ModelError
from ..net import Net
from ..plan.parameters import Parameters
from ..plan.program import Step
from ..plan.tasks import Binding, ClearGradients, Task


class _Update(Task):
    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._learnt = [(at, p) for at, p in enumerate(parameters.distinct) if p.spec.lr_mult and p.value.count]
        self._velocities = [Value(parameters.data.element, p.value.shape).data for p in parameters.distinct]
        self._velocity = Arena(self._velocities, parameters.data.element)
        # In device memory, so that a captured step sees new values.
        self.rates = Value(FLOAT64, (3,)).data
        self._multipliers = Value(FLOAT64, (parameters.data.size // Arena.ALIGNMENT, 2))
        table = self._multipliers.data.expose(gpu=False)[: self._multipliers.count].reshape(-1, 2)
        for at, parameter in self._learnt:
            first = parameters.data.offsets[at] // Arena.ALIGNMENT
            pages = math.ceil(parameter.value.count / Arena.ALIGNMENT)
            table[first : first + pages] = parameter.spec.lr_mult, parameter.spec.decay_mult

    def bind(self, binding: Binding) -> Step:
        io, gpu = Operands(binding.workspace, "the SGD update"), binding.gpu
        rates, arrays = io.read(self.rates, self.rates.plain(gpu)), []
        for at, parameter in self._learnt:
            tensors = parameter.value.data, parameter.value.diff, self._velocities[at]
            if tensors[0].arena is not self._parameters.data:
                raise ModelError(f"a parameter of layer {parameter.owner!r} has grown since the net was built")
            arrays.append([io.update(tensor, tensor.plain(gpu))[: parameter.value.count] for tensor in tensors])
        if gpu:
            arenas = (arena.buffer(gpu) for arena in (self._parameters.data, self._parameters.diff, self._velocity))
            table = io.read(self._multipliers.data, self._multipliers.data.plain(gpu))
            return Step(io, [sgd_update(self._velocity.element, self._velocity.size, rates, table, *arenas)], True)

        def update() -> None:
            rate, momentum, decay = rates[:3].tolist()
            with np.errstate(all="ignore"):
                for (_, parameter), (weights, diff, velocity) in zip(self._learnt, arrays):
                    velocity *= momentum
                    velocity += rate * parameter.spec.lr_mult * (diff + decay * parameter.spec.decay_mult * weights)
                    diff[...] = velocity
                    weights -= velocity

        return Step(io, [update], False)


class SGD:
    """Trains a net on whatever its input blobs hold. The three rates are attributes, and may change between steps.

    Caffe's rule: v = momentum * v + learning_rate * lr_mult * (gradient + weight_decay * decay_mult * w); w -= v.
    """

    def __init__(self, net: Net, learning_rate: float, momentum: float = 0.0, weight_decay: float = 0.0) -> None:
        if not any(node.runs_backward and any(node.learns) for node in net._plan.graph.nodes):
            raise ModelError("this net has nothing to train: no parameter with a nonzero lr_mult leads to a loss")
        self.net = net
        self.learning_rate = learning_rate
        self.momentum = momentum
        self.weight_decay = weight_decay
        self._update = _Update(net._plan.graph.parameters)
        self._rates: tuple[float, ...] = ()

    def step(self) -> None:
        """Clear the gradients, run both passes and update. On a GPU this does not wait, and replays as a CUDA graph."""
        rates = self.learning_rate, self.momentum, self.weight_decay
        if rates != self._rates:
            if not all(0 <= rate < math.inf for rate in rates):
                raise ModelError(f"learning_rate, momentum and weight_decay must be finite and not negative: {rates}")
            self._update.rates.expose(gpu=False)[:3] = self._rates = rates
        plan = self.net._plan
        plan.run(
            self._update,
            lambda: [
                ClearGradients(plan.graph.parameters),
                *plan.forward_tasks(),
                *plan.backward_tasks(),
                self._update,
            ],
        )

    @property
    def loss(self) -> float:
        """The weighted sum of the losses in the last forward pass. Reading it waits for the GPU."""
        tops = (pair for node in self.net._plan.graph.nodes for pair in zip(node.top, node.loss_weights))
        return float(sum(weight * value.data.peek().sum(dtype=float) for value, weight in tops if weight))
