"""This process's place among those that train one net together. Data layers read it when they are set up."""

import operator

from ..errors import ModelError

_rank, _count = 0, 1


def solver_rank() -> int:
    return _rank


def solver_count() -> int:
    return _count


def set_solver_rank(rank: int) -> None:
    global _rank
    if operator.index(rank) < 0:
        raise ModelError(f"the solver rank is {rank}; it cannot be negative")
    _rank = operator.index(rank)


def set_solver_count(count: int) -> None:
    global _count
    if operator.index(count) < 1:
        raise ModelError(f"the solver count is {count}; it must be at least 1")
    _count = operator.index(count)
