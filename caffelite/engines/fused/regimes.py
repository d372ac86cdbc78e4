"""Which traversal suits a shape, and with what sizes.

The constants are the winners of sweeps on Hopper, over benchmarks/shapes.py and seed 1 of benchmarks/random_shapes.py.
"""

import math

from ...devices.cuda import Chip
from ...devices.formats import Extent
from ...devices.launch import blocks_for, power_of_two
from . import staged
from .jobs import Job, Regime

_CACHE_LINE = 128  # bytes
_LARGEST_CLUSTER = 8  # blocks; larger ones are not portable
_RESIDENT_THREADS = 1024  # on a multiprocessor, at 64 registers each


def choose(job: Job, extent: Extent, chip: Chip) -> Regime:
    if not (job.sums or job.writes):
        return staged.tiles(job, extent, chip)
    return _for_rows(job, extent, chip) if extent.inner == 1 else _for_columns(job, extent, chip)


def _for_rows(job: Job, extent: Extent, chip: Chip) -> Regime:
    pack, channels = job.element.per_pack, extent.channels
    if channels < 16 or (channels <= 32 and channels % pack and job.words == 1):
        if job.narrow and job.labelled:
            return staged.tiles(job, extent, chip)
        each = max(1, min(4, 16 // channels))
        return Regime("tiny_rows", 128, (channels, each), blocks_for(extent.outer, 128 * each))
    if channels < 128 and channels % pack and job.value_bytes <= 4:
        return staged.tiles(job, extent, chip)
    largest_block = 1024 if job.writes and job.inputs == 1 and job.element.size == 4 else 512
    if _padded_length(extent, pack, pack) <= largest_block * job.values_per_thread:
        return _rows(job, extent)
    length, size = _padded_length(extent, pack, _CACHE_LINE // job.element.size), channels * job.value_bytes
    if not job.sums:
        return _loose_rows(job, extent, length)
    if not job.writes:
        in_registers = not job.narrow or size > 200_000
    elif _may_cluster(job, chip) and length <= _LARGEST_CLUSTER * 1024 * job.values_per_thread and not channels % pack:
        return _cluster_rows(job, extent, length)
    else:
        in_registers = size < 300_000 if job.inputs == 1 else 12 << 20 < size < 40 << 20
    return _team_rows(job, extent, length, chip) if in_registers else staged.strips(job, extent, chip)


def _for_columns(job: Job, extent: Extent, chip: Chip) -> Regime:
    _, channels, inner = extent
    # Registers beat shared memory where neighbours move in wide loads, or two inputs keep enough bytes in flight.
    direct = inner % 4 == 0 or (job.value_bytes >= 8 and 4 < channels <= 160)
    if direct and inner >= 32 and channels * inner * job.value_bytes > 24 << 10:
        if channels <= 32:
            return _shallow_columns(job, extent)
        deepest = 320 if job.writes else 0 if job.narrow else 200  # for labels, whose gradient can recall its sums
        if (channels <= deepest or not job.labelled) and (regime := _deep_columns(job, extent, chip)):
            return regime
    tile_bytes = 220 if job.narrow else 800 if job.writes else 440  # of one distribution
    few = channels <= 64 or (inner > 256 and channels * job.value_bytes <= tile_bytes)
    small = channels <= 1024 // job.words and channels * inner * job.value_bytes <= staged.LARGEST_TILE * 2 // 3
    if (few or small) and inner * job.element.size < 1 << 35:  # a tile counts a channel's packs in an int
        return staged.tiles(job, extent, chip)
    return staged.strips(job, extent, chip)


def _may_cluster(job: Job, chip: Chip) -> bool:
    """Clusters came with Hopper. Narrow types have too few bytes in flight to hide a cluster's barriers."""
    return chip.capability >= (9, 0) and job.clusters and not job.narrow


def _padded_length(extent: Extent, pack: int, alignment: int) -> int:
    """A row in whole packs, with the most that can lie between its start and the aligned address before it."""
    return blocks_for(extent.channels + alignment - math.gcd(alignment, extent.channels), pack) * pack


def _rows(job: Job, extent: Extent) -> Regime:
    pack = job.element.per_pack
    packs = _padded_length(extent, pack, pack) // pack
    # At least 8 threads side by side, so that each load of theirs covers a cache line.
    group = power_of_two(max(blocks_for(packs, job.values_per_thread // pack), min(8, packs // 2)))
    threads, sizes = max(128, group), (group, blocks_for(packs, group), extent.channels % pack == 0)
    return Regime("rows", threads, sizes, blocks_for(extent.outer, threads // group), alignment=pack)


def _cluster_rows(job: Job, extent: Extent, length: int) -> Regime:
    """Many small blocks, so that several share a multiprocessor and hide each other's waits."""
    all_threads, line = power_of_two(blocks_for(length, job.values_per_thread)), _CACHE_LINE // job.element.size
    threads = max(256, all_threads // _LARGEST_CLUSTER)
    cluster = all_threads // threads
    span = blocks_for(length, cluster * line) * line
    sizes = cluster, blocks_for(span, threads * job.element.per_pack), extent.channels % line == 0
    return Regime("cluster_rows", threads, sizes, cluster * extent.outer, line, span=span)


def _loose_rows(job: Job, extent: Extent, length: int) -> Regime:
    """With nothing to sum, a row's blocks need not meet."""
    line, threads, packs = _CACHE_LINE // job.element.size, 256, 4 // job.inputs
    parts = blocks_for(length, threads * packs * job.element.per_pack)
    sizes = _RESIDENT_THREADS // threads, packs, extent.channels % line == 0, False
    return Regime(
        "long_rows", threads, sizes, extent.outer * parts, line, parts, 1, blocks_for(length, parts * line) * line
    )


def _team_rows(job: Job, extent: Extent, length: int, chip: Chip) -> Regime:
    line = _CACHE_LINE // job.element.size
    # Each block of a team reads every other's summary, so large teams take large blocks.
    threads = 256 if length <= 64 * 256 * job.values_per_thread else 1024
    each = _RESIDENT_THREADS // threads  # the kernel's launch bounds see to it that this many fit
    resident, stretches = chip.multiprocessors * each, blocks_for(length, threads * job.values_per_thread)
    # A loss reads nothing twice, so its rows are split only as far as it takes to fill the GPU.
    tiles = blocks_for(stretches, resident if job.writes else max(1, resident // extent.outer))
    parts = blocks_for(stretches, tiles)
    teams = min(resident // parts, extent.outer)
    if job.writes:  # spread a row over the blocks that are left over
        parts = min(resident // teams, 2 * parts)
    span = blocks_for(length, parts * tiles * line) * line
    # In eighths of a stretch: more would push lines that are still needed out of L2.
    ahead = 0 if not job.writes else 8 if job.narrow else 3 if tiles > 1 else 5
    sizes = each, job.values_per_thread // job.element.per_pack, extent.channels % line == 0, ahead > 0
    return Regime("long_rows", threads, sizes, teams * parts, line, parts, tiles, span, span * ahead // 8)


def _width(job: Job, extent: Extent) -> int:
    """The neighbouring distributions that one thread can load at once."""
    return math.gcd(job.element.per_pack, extent.inner, 4)


def _shallow_columns(job: Job, extent: Extent) -> Regime:
    """Each thread has whole distributions, and needs no other's help."""
    width = _width(job, extent)
    while width > 1 and width * extent.channels * job.words > 48:
        width //= 2
    realign = job.writes and extent.inner % 2 == 1 and job.words == 1
    threads, each = 256 if width == 1 else 128, 4 if realign and extent.channels * job.inputs <= 40 else 1
    return _columns(extent, threads, each, threads, width, extent.channels, realign)


def _deep_columns(job: Job, extent: Extent, chip: Chip) -> Regime | None:
    """The longer the run of neighbours that a block takes, the fewer sectors it shares with other blocks."""
    width, budget, longest_run = _width(job, extent), job.values_per_thread, 64 // job.words
    if not job.writes:  # nothing has to stay in registers
        depth = (min(budget, 16) if extent.channels > 256 else budget) // width
        lanes = min(2 * longest_run // width, 64)
        return _columns(extent, 256, 3, lanes, width, depth) if extent.channels <= 2048 else None

    def held(threads: int, run: int) -> int:
        """The values of each input in one thread."""
        return blocks_for(extent.channels, threads * width // run) * width

    comfortable = 40 if job.narrow and job.inputs == 1 else 20 // job.words
    for threads in 256, 512, 1024:
        if held(threads, longest_run) <= comfortable:
            return _columns(extent, threads, _RESIDENT_THREADS // threads, longest_run // width, width, comfortable)
    run = longest_run // job.inputs
    for threads in (256, 512) if _may_cluster(job, chip) else ():
        if (values := held(_LARGEST_CLUSTER * threads, run)) <= budget:
            sizes = _RESIDENT_THREADS // threads, _LARGEST_CLUSTER, run // width, width, values // width
            blocks = _LARGEST_CLUSTER * blocks_for(extent.outer * extent.inner, run)
            return Regime("cluster_columns", threads, sizes, blocks)
    if job.value_bytes < 4 and held(1024, run // 2) <= comfortable:
        return _columns(extent, 1024, 1, run // 2 // width, width, comfortable // width)
    return None


def _columns(
    extent: Extent, threads: int, each: int, lanes: int, width: int, most_depth: int, realign: bool = False
) -> Regime:
    down = threads // lanes
    tiles = blocks_for(extent.channels, down * most_depth)
    sizes = each, lanes, width, blocks_for(extent.channels, down * tiles), tiles > 1, realign
    return Regime("columns", threads, sizes, blocks_for(extent.outer * extent.inner, lanes * width), tiles=tiles)
