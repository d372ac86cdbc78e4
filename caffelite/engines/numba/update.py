"""A solver's update of one parameter."""

from ... import ops
from ...devices.formats import Array
from ...devices.launch import Launch, blocks_for
from .calls import per_unit
from .kernels.arguments import ADADELTA, ADAGRAD, ADAM, ADAMW, LANES, NESTEROV, RMSPROP, SGD, Step
from .threads import launch

_RULES = {
    "SGD": SGD,
    "Nesterov": NESTEROV,
    "AdaGrad": ADAGRAD,
    "RMSProp": RMSPROP,
    "AdaDelta": ADADELTA,
    "Adam": ADAM,
    "AdamW": ADAMW,
}


def update(op: ops.Update, rates: Array, rate_factor: float, decay_factor: float, *arrays: Array) -> Launch:
    """`rates` holds ops.Rates in float64, with any clipping in its share. `arrays` are weights, diff and histories."""
    weights, diff, *histories = arrays
    count, each, factors = len(weights), LANES * per_unit(2 * LANES), (float(rate_factor), float(decay_factor))
    given = Step(_RULES[op.rule], op.l1, weights, diff, histories[0], histories[-1], rates, *factors, count, each)
    return launch(given, blocks_for(count, each))
