"""Which traversal suits a shape, and with what sizes.

The constants are the winners of sweeps on Hopper, over benchmarks/shapes.py and seed 1 of benchmarks/random_shapes.py.
"""

import math
from typing import NamedTuple

from ...devices.cuda import Chip
from ...devices.formats import Element, Extent
from ...devices.launch import blocks_for, power_of_two

_CACHE_LINE = 128  # bytes
_LARGEST_CLUSTER = 8  # blocks; larger ones are not portable
_RESIDENT_THREADS = 1024  # on a multiprocessor, at 64 registers each
_BLOCK = 256  # threads, for slabs and strips
_CHILDREN = 32  # Tree::CHILDREN


class Job(NamedTuple):
    """A job of jobs.cuh, with what the choice of a traversal depends on."""

    name: str
    element: Element
    inputs: int
    writes: bool = True  # otherwise it adds up a loss
    clusters: bool = True  # false once the GPU has said that it cannot place them

    @property
    def words(self) -> int:
        """The registers that one value takes."""
        return max(1, self.element.size // 4)

    @property
    def values_per_thread(self) -> int:
        """How many values of each input fit half of a thread's registers."""
        return 32 // self.inputs // self.words

    def may_cluster(self, chip: Chip) -> bool:
        """Clusters came with Hopper. Narrow types have too few bytes in flight to hide a cluster's barriers."""
        return chip.capability >= (9, 0) and self.clusters and self.writes and self.element.size >= 4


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
    strips: int = 1  # this and the rest are as in strips.cuh
    width: int = 0
    lanes: int = 0
    step: int = 0
    lag: int = 0


def choose(job: Job, extent: Extent, chip: Chip) -> Regime:
    pack, channels = job.element.per_pack, extent.channels
    if slabs := _slabs(job, extent):
        return slabs
    if extent.inner > 1:
        if channels > (2048 if extent.inner >= 8 else 512):
            return _strips(job, extent, chip)
        return _shallow_columns(job, extent) if channels <= 32 else _deep_columns(job, extent, chip)
    if channels < 16 or (channels <= 32 and channels % pack and job.words == 1):
        each = max(1, min(4, 16 // channels))
        return Regime("tiny_rows", 128, (channels, each), blocks_for(extent.outer, 128 * each))
    largest_block = 1024 if job.writes and job.inputs == 1 and job.element.size == 4 else 512
    if _padded_length(extent, pack, pack) <= largest_block * job.values_per_thread:
        return _rows(job, extent)
    length = _padded_length(extent, pack, _CACHE_LINE // job.element.size)
    fits_cluster = length <= _LARGEST_CLUSTER * 1024 * job.values_per_thread
    if job.may_cluster(chip) and fits_cluster and channels % pack == 0:
        return _cluster_rows(job, extent, length)
    return _team_rows(job, extent, length, chip)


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
    ahead = 0 if not job.writes else 8 if job.element.size < 4 else 3 if tiles > 1 else 5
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


def _deep_columns(job: Job, extent: Extent, chip: Chip) -> Regime:
    """The longer the run of neighbours that a block takes, the fewer sectors it shares with other blocks."""
    width, budget, longest_run = _width(job, extent), job.values_per_thread, 64 // job.words
    if not job.writes:  # nothing has to stay in registers
        depth = (min(budget, 16) if extent.channels > 256 else budget) // width
        return _columns(extent, 256, 3, min(2 * longest_run // width, 64), width, depth)

    def held(threads: int, run: int) -> int:
        """The values of each input in one thread."""
        return blocks_for(extent.channels, threads * width // run) * width

    comfortable = 40 if job.element.size < 4 and job.inputs == 1 else 20 // job.words
    for threads in 256, 512, 1024:
        if held(threads, longest_run) <= comfortable:
            return _columns(extent, threads, _RESIDENT_THREADS // threads, longest_run // width, width, comfortable)
    run = longest_run // job.inputs
    for threads in (256, 512) if job.may_cluster(chip) else ():
        if (values := held(_LARGEST_CLUSTER * threads, run)) <= budget:
            sizes = _RESIDENT_THREADS // threads, _LARGEST_CLUSTER, run // width, width, values // width
            blocks = _LARGEST_CLUSTER * blocks_for(extent.outer * extent.inner, run)
            return Regime("cluster_columns", threads, sizes, blocks)
    run = longest_run // 2 if held(1024, longest_run // 2) <= comfortable else longest_run // 4
    return _columns(extent, 1024, 1, run // width, width, max(comfortable, budget) // width)


def _columns(
    extent: Extent, threads: int, each: int, lanes: int, width: int, most_depth: int, realign: bool = False
) -> Regime:
    down = threads // lanes
    tiles = blocks_for(extent.channels, down * most_depth)
    sizes = each, lanes, width, blocks_for(extent.channels, down * tiles), tiles > 1, realign
    return Regime("columns", threads, sizes, blocks_for(extent.outer * extent.inner, lanes * width), tiles=tiles)


def _slabs(job: Job, extent: Extent) -> Regime | None:
    """For small slabs that the other traversals would move in part packs or part cache lines."""
    pack, (outer, channels, inner) = job.element.per_pack, extent
    few_bytes = job.inputs * job.element.size <= 4
    if inner == 1:
        suits = few_bytes and 32 < channels < 128 and channels % pack > 0
    else:
        suits = inner < 32 or (few_bytes and inner % 4 > 0)
    fitting = [packs for packs in (4, 8 // job.inputs) if channels * inner <= (_BLOCK * packs - 1) * pack]
    if not (job.writes and suits and fitting):
        return None
    group, span = power_of_two(blocks_for(channels, 16)), (_BLOCK * fitting[0] - 1) * pack // (channels * inner)
    if group > _BLOCK:
        return None
    return Regime("slabs", _BLOCK, (fitting[0], group, blocks_for(channels, group)), blocks_for(outer, span), span=span)


def _strip_layout(job: Job, extent: Extent) -> Regime:
    """Only the fields that say how a block's threads lie over a strip."""
    pack, inner = 4 // job.words, extent.inner
    layout = Regime("strips", _BLOCK, (), 0)
    if inner <= (_BLOCK if job.writes else _BLOCK // 2):
        # A multiple of `period` threads ends on a whole channel. A multiple of 8 also ends on a cache line.
        period = inner // math.gcd(inner, pack)
        counts = [_BLOCK // (period * multiple) * period * multiple for multiple in (8, 4, 2, 1)]
        lanes = next(count for count in counts if count >= 0.8 * counts[-1])
        return layout._replace(
            alignment=pack * math.gcd(lanes, 8), width=inner, lanes=lanes, step=lanes * pack // inner
        )
    overhang = pack - 1 if inner % pack else 0
    strips = blocks_for(inner, (64 if job.writes and extent.channels > 12_000 else 32) * pack - overhang)
    width = blocks_for(inner, strips) if overhang else blocks_for(inner, strips * pack) * pack
    lanes = blocks_for(width + overhang, pack)
    step = _BLOCK // lanes // pack * pack
    return layout._replace(alignment=0, strips=blocks_for(inner, width), width=width, lanes=lanes, step=step)


def _strips(job: Job, extent: Extent, chip: Chip) -> Regime:
    layout, narrow = _strip_layout(job, extent), job.element.size < 4
    channels = extent.channels + blocks_for(max(layout.alignment - 1, 0), extent.inner)
    count, strips = blocks_for(channels, layout.step * (8 // job.inputs)), extent.outer * layout.strips
    each = 4 if narrow and job.writes else 3
    if job.writes:  # small parts keep what is read twice within L2; once that cannot be, large ones cost less
        strip_bytes = extent.channels * layout.width * job.element.size * job.inputs
        tiles = 8 if strip_bytes > 6 << 20 else 4 if narrow or strip_bytes > 2 << 20 else 2
    else:
        tiles = blocks_for(count, max(1, chip.multiprocessors * each // strips))
    parts = blocks_for(count, tiles)
    lag = min(parts + max(200, 64 * tiles), strips * parts) * job.writes
    nodes, level = parts, parts
    while level > 1:
        nodes += (level := blocks_for(level, _CHILDREN))
    return layout._replace(
        sizes=(each, blocks_for(channels, layout.step * count)),
        blocks=strips * parts + lag,
        parts=parts,
        tiles=blocks_for(count, parts),
        span=nodes if job.writes or parts > 1 else 0,
        lag=lag,
    )
