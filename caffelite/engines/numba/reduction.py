"""Compiling one job with one traversal."""

import functools
import zlib
from pathlib import Path
from typing import Any

import numba

from .columns import across_columns
from .job import Job
from .memory import fence
from .operands import Arguments, Scratch
from .rows import along_rows


@functools.cache
def compiled(job: Job, way: str) -> Any:
    """A function of (Arguments, Scratch, first distribution, end, the gradients' factor)."""
    is_long, turns = way == "long rows", way == "tiny rows"

    def rows(given: Arguments, own: Scratch, first: int, end: int, factor: Any) -> None:
        along_rows(job, is_long, given, own, first, end, factor)
        fence()

    def columns(given: Arguments, own: Scratch, first: int, end: int, factor: Any) -> None:
        across_columns(job, turns, given, own, first, end, factor)
        fence()

    # Numba's disk cache goes by name, and watches only this file.
    sources = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))
    function = columns if turns or way == "columns" else rows
    function.__qualname__ = "_".join([*way.split(), *(str(int(field)) for field in job), f"{sources:x}"])
    return numba.njit(nogil=True, cache=True, error_model="numpy", _nrt=False)(function)
