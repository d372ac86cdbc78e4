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
    prefetch: int = 0


def choose(job: Job, extent: Extent, multiprocessors: int) -> Regime:
    pack = job.element.per_pack
    if extent.inner > 1:
        return _choose_columns(job, extent, multiprocessors)
    if extent.channels < 16 or (extent.channels <= 32 and extent.channels % pack and job.element.size < 8):
        return tiny_rows(extent, 128, max(1, min(4, 16 // extent.channels)))
    packs = job.values_per_thread // pack
    largest_block = 1024 if job.writes and job.inputs == 1 and job.element.size == 4 else 512
    if _packs_in_row(job, extent, pack) <= largest_block * packs:
        return rows(job, extent, 128, packs)
    # Each block of a team reads every other's summary, so large teams take large blocks.
    threads = 256 if extent.channels <= 64 * 256 * packs * pack else 1024
    regime = long_rows(job, extent, multiprocessors, threads, 1024 // threads, packs, 0)
    if not job.writes or (threads == 256 and job.element.size >= 4 and extent.channels % pack == 0):
        return regime  # other blocks hide this one's waits
    # In eighths of a stretch: more would push lines that are still needed out of L2.
    share = 8 if job.element.size < 4 else 3 if regime.tiles > 1 else 4
    return long_rows(job, extent, multiprocessors, threads, 1024 // threads, packs, share)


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
    job: Job, extent: Extent, multiprocessors: int, threads: int, each: int, packs: int, prefetch: int
) -> Regime:
    """`each` blocks run on a multiprocessor at once; the kernel's launch bounds see to that."""
    pack, line, resident = job.element.per_pack, _CACHE_LINE // job.element.size, multiprocessors * each
    values = _packs_in_row(job, extent, line) * pack
    stretches = blocks_for(values, threads * packs * pack)
    if job.writes:
        tiles = blocks_for(stretches, resident)
    else:  # nothing is read twice, so split rows only as far as it takes to fill the GPU
        tiles = blocks_for(stretches, max(1, resident // extent.outer))
    parts = blocks_for(stretches, tiles)
    teams = min(resident // parts, extent.outer)
    if job.writes:  # spread a row over the blocks that are left over
        parts = min(resident // teams, 2 * parts)
    span = blocks_for(values, parts * tiles * line) * line
    sizes = each, packs, extent.channels % line == 0, prefetch > 0
    return Regime("long_rows", threads, sizes, teams * parts, line, parts, tiles, span, span * prefetch // 8)


def _choose_columns(job: Job, extent: Extent, multiprocessors: int) -> Regime:
    budget, width = job.values_per_thread, math.gcd(job.element.per_pack, extent.inner, 4)
    if extent.channels <= 32:  # a thread has whole distributions, and needs no other's help
        while width > 1 and width * extent.channels > 3 * budget // 2 * job.inputs:
            width //= 2
        realign = job.writes and extent.inner % 2 == 1 and job.element.size < 8
        threads, each = 256 if width == 1 else 128, 4 if realign and extent.channels * job.inputs <= 40 else 1
        return columns(extent, threads, each, threads, width, 32, realign)
    if not job.writes:  # nothing has to stay in registers
        return columns(extent, 256, 3, min(128 // width, 64), width, max(1, budget // width // (2 if extent.channels > 256 and job.inputs == 1 else 1)))
    # The longer the run of neighbours that a block takes, the fewer sectors it shares with other blocks.
    held = min(budget * job.inputs, 32) * 5 // 8 * (2 if job.element.size < 4 and job.inputs == 1 else 1)
    for threads, run in (256, 64), (512, 64), (1024, 64), (1024, 32), (1024, 16):
        if blocks_for(extent.channels, threads * width // run) * width <= held:
            break
    regime = columns(extent, threads, 1024 // threads, run // width, width, max(held, budget) // width)
    return regime._replace(prefetch=multiprocessors * run if threads == 1024 else 0)


def columns(extent: Extent, threads: int, each: int, lanes: int, width: int, most_depth: int, realign: bool = False) -> Regime:
    down = threads // lanes
    tiles = blocks_for(extent.channels, down * most_depth)
    sizes = each, lanes, width, blocks_for(extent.channels, down * tiles), tiles > 1, realign
    return Regime("columns", threads, sizes, blocks_for(extent.outer * extent.inner, lanes * width), tiles=tiles)
