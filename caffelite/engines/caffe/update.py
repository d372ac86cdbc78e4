"""The parameter update, in one launch over the flat arenas."""

from ...devices.formats import Array, Element
from ...devices.launch import Function, Launch
from ...devices.tensor import Arena


def sgd_update(element: Element, count: int, rates: Array, multipliers: Array, *arenas: Array) -> Launch:
    """`arenas` are the weights, their diffs and the velocities."""
    function = Function(__file__, "sgd_update", element, Arena.ALIGNMENT)
    return function.over(count // element.per_pack, rates, multipliers, *arenas)
