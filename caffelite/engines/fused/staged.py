"""Sizes for the two traversals that stage their values in shared memory: tiles.cuh and strips.cuh."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial

from ...devices.cuda import Chip
from ...devices.formats import Extent
from ...devices.launch import blocks_for, power_of_two
from .jobs import Job, Regime

LOSS_SHARED = 512  # static bytes, in LossTotal::publish
LARGEST_TILE = 54 << 10  # bytes
_DEPTHS = 1, 3, 5, 8, 12, 16, 24, 32  # a tiles kernel is compiled for each range of values in a thread
_CHUNK = 4  # packs in one of a thread's slots
_STRIP_THREADS = 512  # on a multiprocessor, at 128 registers each
_RESERVED = 1024  # bytes of shared memory that the system takes for each block

Layout = Callable[[int], Regime | None]  # how a team of so many blocks lies over a strip, if it can


def tiles(job: Job, extent: Extent, chip: Chip) -> Regime:
    (outer, channels, inner), pack = extent, job.element.per_pack
    if not (job.sums or job.writes):  # it stages only labels
        channels = 1
    sector, label_bytes = 2 * pack, job.labelled * job.element.wide.size
    distribution = channels * job.value_bytes + label_bytes
    size, threads = (24 << 10, 128) if channels <= 16 or inner * distribution <= 24 << 10 else (LARGEST_TILE, 256)
    room = max(1, min(size, chip.shared_memory * 3 // 4) // distribution)
    lanes = min(32, power_of_two(blocks_for(channels, 16 if job.writes or inner <= room else 32)))
    depths = next(pair for pair in itertools.pairwise(_DEPTHS) if pair[1] * lanes >= channels)
    if inner <= room + sector:
        span, strips, halo = max(1, room // inner), 1, 0
        width = pitch = inner
        values, distributions = span * channels * inner, span * inner
    else:
        halo = (sector - 1) * (job.writes and job.apart and inner % sector > 0 and room > 6 * sector)
        turn = max(32 // lanes, sector)
        span, width = 1, max(sector, (room - sector) // turn * turn) - halo
        strips = blocks_for(inner, width)
        width = min(width, blocks_for(inner, strips * sector) * sector)
        distributions = width + halo
        pitch = distributions + sector - 1 + (inner - distributions + 1) % sector
        values = channels * pitch
    slots, count = blocks_for(values + sector, pack), blocks_for(outer, span) * strips
    shared = 16 * slots * job.inputs + (distributions + 8) * label_bytes
    regime = Regime("tiles", threads, depths, count, tiles=count, span=span, strips=strips, width=width, halo=halo)
    return regime._replace(lanes=lanes, slots=slots, pitch=pitch, reciprocal=blocks_for(1 << 31, pitch), shared=shared)


def strips(job: Job, extent: Extent, chip: Chip) -> Regime:
    if not job.sums:
        return _unshared(job, extent, chip)
    plans = (_team(job, extent, chip, threads, layout) for threads, layout in _layouts(job, extent, chip))
    found = max(filter(None, plans), key=lambda plan: plan[0], default=None)
    if not found:  # this one takes the least shared memory, and the fewest blocks
        found = _team(job, extent, chip, 128, partial(_across, job, extent, 128, 8, 1))
    assert found
    return found[1]


def _period(job: Job, extent: Extent) -> int:
    """So many threads, end to end, end on a whole channel."""
    return extent.inner // math.gcd(extent.inner, job.element.per_pack)


def _layouts(job: Job, extent: Extent, chip: Chip) -> Iterator[tuple[int, Layout]]:
    """Those worth trying. Narrow runs are slow, so tall slabs go whole, even though they are then read twice."""
    outer, channels, inner = extent
    most = 1 << (min(_STRIP_THREADS, chip.shared_memory // 256).bit_length() - 1)
    whole = inner <= (256 if channels <= 1000 else 600 if job.narrow and channels > 2000 else 320)
    sizes = [threads for threads in (128, 256, 512) if threads <= most]
    if not job.writes:
        if whole:  # as few threads to a slab as keep the GPU busy
            wanted = max(3 * chip.multiprocessors * _STRIP_THREADS // outer, _period(job, extent), 32)
            threads = min(power_of_two(wanted), 256, most)
            yield threads, partial(_along, job, extent, threads)
        else:
            threads, packs = (128, 1) if job.narrow and channels <= 600 else (min(256, most), 2)
            yield threads, partial(_across, job, extent, threads, 32, packs)
    elif whole or (inner <= 4096 and channels > (2000 if job.narrow else 8000) and most == _STRIP_THREADS):
        for threads in sizes if channels * inner * job.value_bytes < 4 << 20 else sizes[-1:]:
            yield threads, partial(_along, job, extent, threads)
    elif channels > 20_000:
        yield most, partial(_across, job, extent, most, 64, 2)
    else:
        for threads, run, packs in itertools.product(sizes, (16, 32, 64), (2, 1) if job.narrow else (2,)):
            if threads >= 8 * run:
                yield threads, partial(_across, job, extent, threads, run, packs)


def _along(job: Job, extent: Extent, threads: int, parts: int) -> Regime | None:
    """End to end over a whole slab: if few threads are lost by it, in whole cache lines or sectors."""
    team = threads * parts
    for packs, enough in (8, 0.7), (4, 0.7), (2, 0.6), (1, 0.01):
        if (lanes := team - team % math.lcm(_period(job, extent), packs)) >= enough * team:
            return _whole_slab(job, extent, lanes, parts)
    return None


def _whole_slab(job: Job, extent: Extent, lanes: int, parts: int) -> Regime:
    pack, inner, threads = job.element.per_pack, extent.inner, blocks_for(lanes, 32 * parts) * 32
    regime = Regime("strips", threads, (), 0, pack * math.gcd(lanes, 8), blocks_for(lanes, threads), width=inner)
    return regime._replace(lanes=lanes, step=lanes * pack // inner, rows=blocks_for(threads * pack, inner))


def _across(job: Job, extent: Extent, threads: int, run: int, packs: int, parts: int) -> Regime | None:
    """At most `run` threads along each channel, which start and stop at multiples of `packs`."""
    inner, alignment = extent.inner, job.element.per_pack * packs
    lead = (alignment - 1) * (inner % alignment > 0)
    halo = lead * (job.writes and job.apart and inner > 4 * alignment)
    count = max(2, blocks_for(inner, run * job.element.per_pack - lead - halo))
    width = blocks_for(inner, count) if lead else blocks_for(inner, count * alignment) * alignment
    lanes, period = blocks_for(width + lead + halo, alignment) * packs, alignment // math.gcd(alignment, inner)
    step = threads // lanes * parts // period * period
    if not step or width >= inner:
        return None
    rows = blocks_for(step, parts)
    regime = Regime("strips", blocks_for(lanes * rows, 32) * 32, (), 0, alignment, blocks_for(step, rows))
    return regime._replace(strips=blocks_for(inner, width), width=width, halo=halo, lanes=lanes, step=step, rows=rows)


def _with_slots(job: Job, extent: Extent, room: int, layout: Regime | None) -> Regime | None:
    """As many as `room` bytes have beside the table. A loss keeps nothing, and needs only enough to stream."""
    if not layout:
        return None
    before = blocks_for(layout.alignment - 1, extent.inner) if layout.strips == 1 else 0
    span = blocks_for(extent.channels + before, layout.step)
    chunks, slot = blocks_for(span, _CHUNK // job.inputs), 16 * _CHUNK * layout.threads
    entries = max(layout.rows * (layout.width + layout.halo), layout.threads)
    table = (entries * 17 // 16 + 1) * job.sums * job.element.wide.size
    slots = min((room - table) // slot, chunks, chunks if job.writes else 4)
    return layout._replace(span=span, tiles=chunks, slots=slots, shared=slots * slot + table) if slots > 0 else None


def _unshared(job: Job, extent: Extent, chip: Chip) -> Regime:
    """With nothing to sum, blocks need not meet. Each thread takes about 20 packs."""
    for packs in 8, 4, 2, 1:
        unit = math.lcm(_period(job, extent), packs)
        units = extent.channels * extent.inner * job.inputs // (unit * job.element.per_pack)
        if units >= (12 if packs > 2 else 6):
            break
    lanes = unit * blocks_for(max(units, 1), 24)
    if (lanes + 8 * extent.inner) * job.element.per_pack < 1 << 31:  # the kernel counts a step's values in 32 bits
        layout: Regime | None = _whole_slab(job, extent, lanes, blocks_for(lanes, 128))
    else:
        layout = _across(job, extent, 128, 64, 2, 8 * blocks_for(extent.channels, 16 * 24))
    regime = _with_slots(job, extent, chip.shared_memory, layout)
    assert regime
    return regime._replace(blocks=extent.outer * regime.strips * regime.parts)


def _team(job: Job, extent: Extent, chip: Chip, threads: int, layout: Layout) -> tuple[float, Regime] | None:
    """The best team for a layout, with a score. All blocks of a launch with teams must fit the GPU at once."""
    each = max(1, min(_STRIP_THREADS, chip.shared_memory // 256) // threads)
    room = (chip.shared_memory + _RESERVED) // each // 256 * 256 - _RESERVED - LOSS_SHARED * (not job.writes)
    resident = chip.multiprocessors * each

    def plan(parts: int) -> Regime | None:
        return _with_slots(job, extent, room, layout(parts))

    if not (widest := plan(resident)):
        return None
    count, size = extent.outer * widest.strips, extent.channels * widest.width * job.value_bytes
    worth = max(1, size // (16 * _CHUNK * threads))  # more parts would each have less than a chunk
    if job.writes:
        # One team alone leaves the memory idle while it waits, which costs more than reading some values twice.
        plans = filter(None, map(plan, range(max(1, size // room), resident // min(2, count) + 1)))
        if not (best := next((fits for fits in plans if fits.slots == fits.tiles), None)):
            teams = min(range(min(2, count, resident), min(5, count, resident) + 1), key=lambda n: -count % n / n)
            best = plan(resident // teams) or widest
        teams = blocks_for(count, blocks_for(count, resident // best.parts))
        if (spread := plan(min(resident // teams, worth))) and spread.span < best.span:
            best = spread
    else:
        choices = {resident // blocks_for(count, rounds) for rounds in range(1, 9)} | set(range(1, 17))
        plans = filter(None, map(plan, sorted({min(parts, worth, resident) for parts in choices - {0}})))

        def packs_in_all(plan: Regime) -> int:
            return blocks_for(count, resident // plan.parts) * (plan.span + (8 if plan.parts == 1 else 16))

        best = min(plans, key=packs_in_all, default=widest)
    full, twice = min(1, size / best.parts / (400 * threads)), 1 - best.slots / best.tiles
    score = math.sqrt(full) * (1 if best.parts == 1 else 0.85) * best.parts**-0.05 * threads**-0.02 / (1 + twice / 2)
    return score, best._replace(blocks=min(resident // best.parts, count) * best.parts)
