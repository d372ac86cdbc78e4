"""Running a job of the softmax family with one of the traversals."""

from typing import Any

from .arguments import REPORT, Columns, Distributions, Slabs
from .columns import across_columns
from .compiler import inlined
from .job import LOSS
from .memory import fence, present, skip
from .operands import Scratch, as_type_of
from .planes import across_planes
from .rows import along_rows
from .slabs import along_slabs
from .vectors import as_element


@inlined
def _share(given: Distributions, unit: int, memory: Any) -> Any:
    """A unit's scratch memory, its first distribution, its end, and the gradients' factor."""
    values = as_type_of(given.first, memory)
    if present(given.scratch):
        values = skip(as_type_of(given.first, given.scratch), unit * given.scratch_size)
    own = Scratch(values, skip(given.reports, unit * REPORT))
    first, end = given.size * unit // given.units, given.size * (unit + 1) // given.units
    return own, first, end, as_element(given.first, given.factor)


@inlined
def by_rows(given: Distributions, unit: int, memory: Any) -> None:
    along_rows(given.job, given.special, given, *_share(given, unit, memory))
    if given.streams:
        fence()


@inlined
def by_columns(columns: Columns, unit: int, memory: Any) -> None:
    given = columns.given
    own, first, end, factor = _share(given, unit, memory)
    if given.job.result < LOSS and not columns.turns:
        across_planes(columns.tall, given, own.values, first, end)
    else:
        across_columns(given.job, columns.turns, given, own, first, end, factor)
    if given.streams:
        fence()


@inlined
def by_slabs(slabs: Slabs, unit: int, memory: Any) -> None:
    own, first, end, _ = _share(slabs.given, unit, memory)
    along_slabs(slabs.given, own.values, first, end)
    if slabs.given.streams:
        fence()
