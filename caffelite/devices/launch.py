"""Compiling our `.cu` files and launching their kernels."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import EngineError
from . import cuda, libraries
from .formats import Element

Launch = Callable[[], object]

THREADS = 256
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
MOST_BLOCKS = 2**31 - 1


def blocks_for(count: int, per_block: int = THREADS) -> int:
    return -(-count // per_block)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


@functools.cache
def source_of(path: Path) -> str:
    """The file with its headers pasted in, so that CuPy's cache sees a change in any of them."""
    return _INCLUDE.sub(lambda found: source_of(path.parent / found[1]), path.read_text(encoding="utf-8"))


@functools.cache
def _compiled(module_file: str, name: str, *arguments: Element | str | int) -> Any:
    return cuda.compile_function(source_of(Path(module_file).with_suffix(".cu")), template(name, *arguments))


def template(name: str, *arguments: Element | str | int) -> str:
    """The C++ spelling of a template's instance."""
    spelt = [a.cuda if isinstance(a, Element) else a if isinstance(a, str) else str(a).lower() for a in arguments]
    return f"{name}<{', '.join(spelt)}>"


def by_value(fields: Sequence[float], dtype: Any) -> Any:
    """A kernel argument that is a struct of these fields."""
    return np.array(fields, dtype).view([("fields", dtype, (len(fields),))])


class Function:
    """One instance of a `__global__` template in the `.cu` file beside a Python module."""

    def __init__(self, module_file: str, name: str, *arguments: Element | str | int) -> None:
        self._function = _compiled(module_file, name, *arguments)

    def bind(self, blocks: int, threads: int, *arguments: Any, cooperative: bool = False, shared: int = 0) -> Launch:
        """Nothing checks `arguments`: an int arrives as Index, a float as double, and None as a null pointer.

        A cooperative launch guarantees that all blocks run at once, so that they may wait for each other.
        `shared` is each block's dynamic shared memory, in bytes.
        """
        assert 0 < blocks <= MOST_BLOCKS
        if cooperative and blocks > cuda.resident_blocks(self._function, threads, shared):
            # CuPy would launch fewer, and those would wait for the others for ever.
            raise EngineError(f"the GPU cannot run {blocks} blocks of {threads} threads at once")
        values = tuple(int(value) if isinstance(value, bool) else value for value in arguments)
        return functools.partial(self._function, (blocks,), (threads,), values, shared, None, cooperative)

    def allow_shared_memory(self, size: int) -> None:
        cuda.allow_shared_memory(self._function, size)

    def fits_cluster(self, threads: int) -> bool:
        return libraries.fits_cluster(self._function, threads)

    def over(self, count: int, *arguments: Any) -> Launch:
        """A thread for each of `count` items. The kernel takes `count` first, and loops with FOR_EACH."""
        return self.bind(min(blocks_for(count), MOST_BLOCKS), THREADS, count, *arguments)
