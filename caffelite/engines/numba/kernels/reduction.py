"""Running a job of the softmax family with one of the two traversals."""

from typing import Any

from .arguments import REPORT, Columns, Distributions
from .columns import across_columns
from .compiler import inlined
from .memory import fence, skip
from .operands import Scratch
from .rows import along_rows
from .vectors import as_element


@inlined
def _share(given: Distributions, unit: int) -> Any:
    """A unit's scratch memory, its first distribution, its end, and the gradients' factor."""
    own = Scratch(skip(given.scratch, unit * given.scratch_size), skip(given.reports, unit * REPORT))
    first, end = given.size * unit // given.units, given.size * (unit + 1) // given.units
    return own, first, end, as_element(given.first, given.factor)


@inlined
def by_rows(given: Distributions, unit: int) -> None:
    along_rows(given.job, given.special, given, *_share(given, unit))
    fence()


@inlined
def by_columns(columns: Columns, unit: int) -> None:
    given = columns.given
    across_columns(given.job, given.special, given, *_share(given, unit))
    fence()
