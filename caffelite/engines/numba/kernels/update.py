"""The solvers' rules, each in one pass over a parameter."""

from .arguments import ADADELTA, ADAGRAD, ADAM, ADAMW, LANES, NESTEROV, SGD, Step
from .compiler import inlined
from .memory import fetch, store
from .vectors import full, square_root, where


@inlined
def step(given: Step, unit: int) -> None:
    """The diff is left holding the step."""
    rule, rates, first = given.rule, given.rates, unit * given.unit_size
    rate, momentum, second_momentum, delta = rates[0] * given.rate_factor, rates[1], rates[2], rates[3]
    decay, share = rates[4] * given.decay_factor, rates[6]
    for at in range(first, min(first + given.unit_size, given.size), LANES):
        weights, g, old = fetch(given.weights, at), fetch(given.diff, at) * share, fetch(given.history, at)
        second, shrink = full(g, 0), full(g, 0)
        if decay:
            shrink = decay * (where(weights > 0, 1, where(weights < 0, -1, weights)) if given.l1 else weights)
            if rule != ADAMW:
                g = g + shrink
        if rule <= NESTEROV:
            new = momentum * old + rate * g
            change = new if rule == SGD else (1 + momentum) * new - momentum * old
        elif rule == ADADELTA:
            new, second = momentum * old + (1 - momentum) * (g * g), fetch(given.second_history, at)
            change = g * square_root((second + delta) / (new + delta))
            second, change = momentum * second + (1 - momentum) * (change * change), rate * change
        elif rule >= ADAM:
            new = momentum * old + (1 - momentum) * g
            second = second_momentum * fetch(given.second_history, at) + (1 - second_momentum) * (g * g)
            change = rate * new / (square_root(second) + delta)
            if rule == ADAMW:
                change = change + rate * shrink
        else:
            new = old + g * g if rule == ADAGRAD else second_momentum * old + (1 - second_momentum) * (g * g)
            change = rate * g / (square_root(new) + delta)
        if rule >= ADADELTA:
            store(given.second_history, at, given.size - at, second)
        store(given.history, at, given.size - at, new)
        store(given.diff, at, given.size - at, change)
        store(given.weights, at, given.size - at, weights - change)
