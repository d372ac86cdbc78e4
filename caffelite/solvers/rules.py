"""The plain maths of the update rules. Each advances the histories in place, and returns the step to subtract."""

from collections.abc import Callable, Sequence

import numpy as np

from ..devices.formats import Array
from ..ops import Rates, Update


def _blend(history: Array, keep: float, fresh: Array) -> None:
    history *= keep
    history += (1 - keep) * fresh


def _sgd(g: Array, rates: Rates, velocity: Array) -> Array:
    velocity *= rates.momentum
    velocity += rates.rate * g
    return velocity


def _nesterov(g: Array, rates: Rates, velocity: Array) -> Array:
    before = rates.momentum * velocity
    return (1 + rates.momentum) * _sgd(g, rates, velocity) - before


def _adagrad(g: Array, rates: Rates, squares: Array) -> Array:
    squares += g * g
    return rates.rate * g / (np.sqrt(squares) + rates.delta)


def _rmsprop(g: Array, rates: Rates, squares: Array) -> Array:
    _blend(squares, rates.second_momentum, g * g)
    return rates.rate * g / (np.sqrt(squares) + rates.delta)


def _adadelta(g: Array, rates: Rates, squares: Array, step_squares: Array) -> Array:
    _blend(squares, rates.momentum, g * g)
    step = g * np.sqrt((step_squares + rates.delta) / (squares + rates.delta))
    _blend(step_squares, rates.momentum, step * step)
    return rates.rate * step


def _adam(g: Array, rates: Rates, mean: Array, squares: Array) -> Array:
    """The rate already holds the correction for the histories' start at 0."""
    _blend(mean, rates.momentum, g)
    _blend(squares, rates.second_momentum, g * g)
    return rates.rate * mean / (np.sqrt(squares) + rates.delta)


_RULES: dict[str, Callable[..., Array]] = {
    "SGD": _sgd,
    "Nesterov": _nesterov,
    "AdaGrad": _adagrad,
    "RMSProp": _rmsprop,
    "AdaDelta": _adadelta,
    "Adam": _adam,
    "AdamW": _adam,
}


def _norm(*arrays: Array) -> float:
    return float(np.sqrt(sum(np.square(array, dtype=float).sum() for array in arrays)))


def clipping_factor(diffs: Sequence[Array], limit: float) -> float:
    norm = _norm(*diffs)
    return limit / norm if norm > limit else 1.0


def larc_rate(rates: Rates, lr_mult: float, weights: Array, diff: Array) -> float:
    """A parameter's own rate. `rates.share` holds any clipping; the decay is no part of the gradient here."""
    size, slope = _norm(weights), _norm(diff) * rates.share
    local = lr_mult if lr_mult <= 0 else rates.trust * size / slope if size > 0 and slope > 0 else 1.0
    return min(rates.rate, local) if rates.trust_caps else rates.rate * local


def apply_rule(op: Update, rates: Rates, weights: Array, diff: Array, *histories: Array) -> None:
    """`rates` are this parameter's own, with its multipliers and any clipping. The diff is left holding the step."""
    if rates.share != 1:
        diff *= rates.share
    decay = rates.decay * (np.sign(weights) if op.l1 else weights) if rates.decay else None
    if decay is not None and op.rule != "AdamW":
        diff += decay
    diff[...] = _RULES[op.rule](diff, rates, *histories)
    if decay is not None and op.rule == "AdamW":
        diff += rates.rate * decay
    weights -= diff
