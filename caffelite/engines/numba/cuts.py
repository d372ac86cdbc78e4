"""How work is cut into units. A thread takes a run of neighbouring units, and so keeps its part of the picture."""

import functools
import itertools

from ...devices.cores import thread_count
from ...devices.launch import blocks_for
from .calls import per_unit
from .kernels.arguments import LANES
from .kernels.geometry import next_tiles, tiles

CACHED = 160 << 10  # values that stay in a core's L2 cache among others
# Times, counted in multiplications of a vector by the widest tile.
_UNIT_TIME = 1500
_TILE_TIME = 8  # in values of k
_FETCH_TIME = 1.0  # of a value from another core or from further, less what prefetching hides
WAIT = 0.15  # of a unit, for the slowest thread
_NARROW_TIMES = {1: 2.0, 2: 1.25}  # by vectors
_FINER = 16  # than the usual unit, at most
_LEAST_ROWS = 7
_UNITS_A_THREAD = 1, 2, 3, 4, 6, 8, 16


def even_part(count: int, most: int, multiple: int = 1) -> int:
    """The size of nearly equal parts of about `most`."""
    return blocks_for(blocks_for(count, blocks_for(count, max(most, 1))), multiple) * multiple


def rows_per_unit(rows: int, work: int) -> int:
    """Each thread gets a share of all but the least work: lines that other cores have written come slowly."""
    return min(per_unit(work), max(blocks_for(rows, thread_count()), per_unit(_FINER * work)))


def cut_rows(rows: int, channels: int, work: int) -> tuple[int, int, int]:
    """For windows: a unit's rows and channels, and how many units there are. `work` is for each channel of a row.

    A thread with few rows would read mostly its neighbours', so a small picture is cut by channels.
    """
    parts = max(thread_count() // blocks_for(rows, _LEAST_ROWS), 1)
    least = max(per_unit(_FINER * work * min(rows, _LEAST_ROWS)), 2 * LANES)
    unit_channels = even_part(channels, max(blocks_for(channels, parts), least), LANES)
    parts = blocks_for(channels, unit_channels)
    unit_rows = blocks_for(rows, max(thread_count() // parts, 1)) if parts > 1 else rows_per_unit(rows, work * channels)
    return unit_rows, unit_channels, blocks_for(rows, unit_rows) * parts


@functools.lru_cache(4096)
def _step_time(rows: int, columns: int) -> float:
    """Of one value of k, with what the tiles waste."""
    shapes, time = tiles(), 0.0
    widest = shapes[-1].columns
    while columns > 0:
        shape, count = next_tiles(rows, columns, len(shapes))
        (height, width), short = shapes[shape], shapes[shape - 1].rows
        done = blocks_for(count, height) * height + 1.1 * blocks_for(rows - count, short) * short
        repeats = max(columns // widest - 2, 1)
        time += repeats * done * width / LANES * (_NARROW_TIMES.get(width // LANES, 1) if widest > LANES else 1)
        columns -= repeats * width
    return time


def fitting_rows(rows: int, columns: int) -> int:
    """So many or a few more, whichever fill the tiles best."""
    return min(range(rows, rows + tiles()[0].rows), key=lambda count: _step_time(count, columns) / count)


def product_time(rows: int, depth: int, columns: int) -> float:
    return _step_time(rows, columns) * (depth + _TILE_TIME)


@functools.lru_cache(4096)
def shared_product_time(
    batches: int, rows: int, depth: int, columns: int, block: int, threads: int
) -> tuple[float, tuple[int, int]]:
    """The least in which the slowest thread should be done, and the rows and columns of a unit that give it."""
    vectors, most_rows = blocks_for(columns, LANES), max(CACHED // 2 // block, 1)

    def time(cut: tuple[int, int]) -> float:
        down, across = blocks_for(rows, cut[0]), blocks_for(columns, cut[1])
        turns = blocks_for(batches * down * across, threads)
        each = product_time(cut[0], depth, cut[1]) + _UNIT_TIME
        # A thread reads its own rows from its own cache, and weights once if they stay there.
        left = blocks_for(turns, across) * cut[0] * min(depth, 512) * (1 if turns < across else 0.5)
        right = min(turns, across * blocks_for(turns, down * across)) if depth * columns <= CACHED else turns
        return (turns + WAIT * (threads > 1)) * each + _FETCH_TIME * (left + right * cut[1] * depth)

    def cuts(parts: int, share: int) -> list[tuple[int, int]]:
        down = max(threads * share // (batches * parts), blocks_for(rows, most_rows))
        count, width = blocks_for(rows, down), blocks_for(vectors, parts) * LANES
        return [(count, width), (min(fitting_rows(count, width), rows), width)]

    splits = {min(parts, vectors) for parts in (1, 2, 3, 4, 8, 16, blocks_for(vectors, 4), blocks_for(vectors, 3))}
    tried = {cut for pair in itertools.product(splits, _UNITS_A_THREAD) for cut in cuts(*pair)}
    return min((time(cut), cut) for cut in tried)
