"""Which traversal in reduction.cu suits a shape, and with what sizes. The constants come from sweeps on an H100."""

import math
from typing import NamedTuple

from ...devices.formats import Element, Extent
from ...devices.launch import blocks_for, power_of_two

_CACHE_LINE = 128  # bytes


class Job(NamedTuple):
    """A job of jobs.cuh, with what the choice of a traversal depends on."""

    name: str
    element: Element
    inputs: int
    writes: bool = True  # otherwise it adds up a loss

    @property
    def values_per_thread(self) -> int:
        """How many of each input fit 32 registers. That leaves room for 1024 threads on a multiprocessor."""
        return 32 // self.inputs // max(1, self.element.size // 4)


class Regime(NamedTuple):
    kernel: str
    threads: int
    sizes: tuple[int, ...]  # the template's arguments after the job and the block size
    blocks: int
    alignment: int = 1
    parts: int = 1
    tiles: int = 1
    span: int = 0
    prefetch: bool = False


def choose(job: Job, extent: Extent, multiprocessors: int) -> Regime:
    pack = job.element.per_pack
    if extent.inner > 1:
        return _choose_columns(job, extent)
    if extent.channels < 16 or (extent.channels <= 32 and extent.channels % pack and job.element.size < 8):
        return tiny_rows(extent, 128, max(1, min(4, 16 // extent.channels)))
    packs = job.values_per_thread // pack
    if _packs_in_row(job, extent, pack) <= 512 * packs:
        return rows(job, extent, 128, packs)
    threads = 256 if extent.channels <= 64 * 256 * packs * pack else 1024
    return long_rows(job, extent, multiprocessors, threads, 1024 // threads, packs, job.writes, job.writes)


def _packs_in_row(job: Job, extent: Extent, alignment: int) -> int:
    """Including the most that can lie between a row's start and the aligned address before it."""
    return blocks_for(extent.channels + alignment - math.gcd(alignment, extent.channels), job.element.per_pack)


def tiny_rows(extent: Extent, threads: int, each: int) -> Regime:
    return Regime("tiny_rows", threads, (extent.channels, each), blocks_for(extent.outer, threads * each))


def rows(job: Job, extent: Extent, threads: int, most_packs: int) -> Regime:
    pack = job.element.per_pack
    packs = _packs_in_row(job, extent, pack)
    # At least 8 threads side by side, so that each load of theirs covers a cache line.
    group = power_of_two(max(blocks_for(packs, most_packs), min(8, packs // 2)))
    threads = max(threads, group)
    sizes = group, blocks_for(packs, group), extent.channels % pack == 0
    return Regime("rows", threads, sizes, blocks_for(extent.outer, threads // group), alignment=pack)


def long_rows(
    job: Job, extent: Extent, multiprocessors: int, threads: int, each: int, packs: int, prefetch: bool = False, hint: bool = False, tiles: int = 1
) -> Regime:
    """`each` blocks run on a multiprocessor at once; the kernel's launch bounds see to that."""
    pack, line, resident = job.element.per_pack, _CACHE_LINE // job.element.size, multiprocessors * each
    values = _packs_in_row(job, extent, line) * pack
    stretches = blocks_for(values, threads * packs * pack)
    if job.writes:
        tiles = max(tiles, blocks_for(stretches, resident))
    else:  # nothing is read twice, so split rows only as far as it takes to fill the GPU
        tiles = blocks_for(stretches, max(1, resident // extent.outer))
    parts = blocks_for(stretches, tiles)
    teams = min(resident // parts, extent.outer)
    if job.writes:  # spread a row over the blocks that are left over
        parts = min(resident // teams, 2 * parts)
    span = blocks_for(values, parts * tiles * line) * line
    sizes = each, packs, extent.channels % line == 0, hint
    return Regime("long_rows", threads, sizes, teams * parts, line, parts, tiles, span, prefetch)


def _choose_columns(job: Job, extent: Extent) -> Regime:
    budget, width = job.values_per_thread, math.gcd(job.element.per_pack, extent.inner, 4)
    if extent.channels <= 32:
        while width > 1 and width * extent.channels > budget:
            width //= 2
        return columns(extent, 128, 128, width, extent.channels)
    depth = budget // width
    down = power_of_two(blocks_for(extent.channels, depth))
    threads = min(max(256, down * 32 // width), 1024)
    return columns(extent, threads, max(threads // down, 16 // width), width, depth)


def columns(extent: Extent, threads: int, lanes: int, width: int, most_depth: int, each: int = 1) -> Regime:
    down = threads // lanes
    tiles = blocks_for(extent.channels, down * most_depth)
    sizes = each, lanes, width, blocks_for(extent.channels, down * tiles), tiles > 1
    return Regime("columns", threads, sizes, blocks_for(extent.outer * extent.inner, lanes * width), tiles=tiles)
