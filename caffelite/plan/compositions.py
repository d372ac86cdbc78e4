"""Runs of pointwise layers that one kernel can replace."""

from collections.abc import Container, Sequence

from .. import ops
from ..blob import Value
from .fusion import Fusion, Wiring
from .node import Node

_MOST_FUNCTIONS = 8


def _function(node: Node) -> ops.Function | None:
    match op := node.op():
        case ops.Function():
            return op
        case ops.Pointwise(function, slope):
            return ops.Function(function, slope)
        case ops.Sum(coefficients=(factor,)):
            return ops.Function("Affine", factor)
    return None


class Composition(Fusion):
    """Functions of one value. With a Split before them and a product after, they gate their own input."""

    often_unfused = True

    @property
    def owner(self) -> Node:
        return self.parts["0"]

    @property
    def refilled(self) -> list[Node]:
        return [node for role, node in self.parts.items() if role != "fork" and node is not self.last]

    def op(self) -> ops.Op:
        return ops.Composition(tuple(filter(None, map(_function, self.parts.values()))), gated="fork" in self.parts)


def _passes_on(last: Node, value: Value, node: Node, wiring: Wiring) -> bool:
    """A loss weight would need the value too."""
    return wiring.run_alike(last, value, node) and not any(last.loss_weights)


def _functions_from(first: Node, wiring: Wiring, taken: Container[Node]) -> list[Node]:
    run = [first] if first not in taken and _function(first) else []
    while 0 < len(run) < _MOST_FUNCTIONS and (node := wiring.consumer.get(value := run[-1].top[0])):
        if node in taken or not _function(node) or not _passes_on(run[-1], value, node, wiring):
            break
        if not wiring.is_hidden(value, first):
            break
        run.append(node)
    return run


def _parts(run: Sequence[Node]) -> dict[str, Node]:
    return {str(at): node for at, node in enumerate(run)}


def gated(fork: Node, wiring: Wiring, taken: Container[Node]) -> Fusion | None:
    """x * f(x), which is how converters write Swish, hard Swish and Mish."""
    if fork.op() != ops.Fork() or len(fork.top) != 2:
        return None
    for through, around in fork.top, fork.top[::-1]:
        first, product = wiring.consumer.get(through), wiring.consumer.get(around)
        run = _functions_from(first, wiring, taken) if first else []
        if not (run and product and product.op() == ops.Product() and product not in taken):
            continue
        links = [(fork, through, run[0]), (fork, around, product), (run[-1], run[-1].top[0], product)]
        fusion = Composition({"fork": fork, **_parts(run), "product": product})
        unseen = run[-1].top[0] in product.bottom and all(value in wiring.dropped for value in fusion.inner)
        if unseen and all(_passes_on(*link, wiring) for link in links):
            return fusion
    return None


def ungated(first: Node, wiring: Wiring, taken: Container[Node]) -> Fusion | None:
    run = _functions_from(first, wiring, taken)
    return Composition(_parts(run)) if len(run) > 1 else None
