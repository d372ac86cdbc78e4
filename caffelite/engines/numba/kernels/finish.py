"""The layers that a kernel does on the way out."""

from typing import Any

from .arguments import Finish
from .compiler import inlined
from .memory import fetch, present
from .vectors import multiply_add, where


@inlined
def bounded(finish: Finish, x: Any) -> Any:
    """NaN stays NaN."""
    x = where(x < finish.lowest, finish.lowest, x)
    return where(x > finish.highest, finish.highest, x)


@inlined
def finished(finish: Finish, x: Any, channel: int, at: int) -> Any:
    if present(finish.factors):
        x = multiply_add(x, fetch(finish.factors, channel), fetch(finish.biases, channel))
    if present(finish.addend):
        x = x + fetch(finish.addend, at)
    if present(finish.slopes):
        x = where(x > 0, x, x * fetch(finish.slopes, channel))
    return bounded(finish, x)
