"""3 x 3 convolutions by Winograd's F(4 x 4, 3 x 3): 36 multiplications for each tile, in place of 144.

With few tiles, reading the weights takes longer than multiplying by them. F(2 x 4, 3 x 3) then has a third fewer.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ... import ops
from ...devices.cores import thread_count
from ...devices.formats import Array
from ...devices.launch import Launch, blocks_for
from ..kernel import Operands
from .base import floats, odd_lines, offsets, scratch, whole_vectors
from .cuts import CACHED, fitting_rows, rows_per_unit
from .epilogue import from_channel
from .kernels.arguments import LANES, Finish
from .kernels.conv_arguments import FAR, NEAR, TILE_INPUTS, TILE_OUTPUTS, Tiles
from .products import Left, Result, Right, in_pairs, multiply, pack, packed, packed_size, pairing_pays
from .sweep import MOST_STAGES, ROOM, own_buffers, sweep
from .threads import launch, launch_of

_SAMPLES = {TILE_OUTPUTS: (0, NEAR, -NEAR, FAR, -FAR), 2: (0, 1, -1)}  # and infinity, by the results along an axis
_TILES_A_READ = 26  # a weight comes from memory in the time that it takes to multiply so many tiles by it
_LEAST_CHANNELS = 16
_MOST_GROUPS = 4  # each has a launch of its own
_LEAST_TILES = 9  # fewer do not make up for reading four times the weights
_BUDGET = 1 << 17  # values of the transformed images and maps at a time, for each thread
_LEAST_CHUNK = 48  # tiles
_LEAST_APART, _LEAST_CACHED, _LEAST_STREAMED = 6, 12, 30  # tiles, where the weights stay in the cache or do not
_MANY_TURNS = 5  # so that an uneven last one costs little
_COLUMNS = 4 * LANES  # filters that are transformed back at a time
_TRIPS = 2  # of a transformed value between cores
_MOST_CHUNKS = 64  # each takes time to bind


def _grid(op: ops.Conv, height: int = TILE_OUTPUTS) -> tuple[int, int]:
    return blocks_for(op.window.output[0], height), blocks_for(op.window.output[1], TILE_OUTPUTS)


def _points(height: int) -> int:
    return (height + 2) * TILE_INPUTS


def _tile_height(op: ops.Conv) -> int:
    return min(
        _SAMPLES, key=lambda height: _points(height) * max(op.batch * math.prod(_grid(op, height)), _TILES_A_READ)
    )


def pays(op: ops.Conv) -> bool:
    window, depth, width = op.window, op.channels // op.groups, op.filters // op.groups
    if (window.kernel, window.stride, window.dilation) != ((3, 3), (1, 1), (1, 1)):
        return False
    if min(depth, width) < _LEAST_CHANNELS:
        return False
    if op.groups > 1 and (op.groups > _MOST_GROUPS or depth % LANES or width % LANES):
        return False
    tiles = math.prod(_grid(op))
    return op.batch * tiles >= _LEAST_TILES and _points(TILE_OUTPUTS) * tiles < 5 * math.prod(window.output)


def _weight_transform(results: int) -> Array:
    """Along one axis."""
    points = _SAMPLES[results]
    return np.array(
        [*(np.array([1, p, p * p]) / math.prod(p - q for q in points if q != p) for p in points), [0, 0, 1]]
    )


def _weights(io: Operands, op: ops.Conv, height: int) -> Right:
    """Packed, as (points, groups, panels, channels, a panel's filters)."""
    points = _points(height)
    depth, width = op.channels // op.groups, op.filters // op.groups
    tables, paired = (offsets((depth, 9)), offsets((width, 9 * depth))), pairing_pays(depth, width)
    depths, across = in_pairs(*tables) if paired else tables
    size = packed_size(len(depths), len(across), op.groups)

    def make(own: Operands) -> tuple[Array, list[Launch]]:
        weights, target = own.read(own.params[0].data, own.params[0].data.plain(False)), floats(points * size)

        def transform() -> None:
            by_tap, taps = floats(9 * size), np.add.outer(depths, np.arange(9)).ravel()
            pack(weights, taps, across, by_tap, op.groups, 9 * depth * width)()
            matrix = np.kron(_weight_transform(height), _weight_transform(TILE_OUTPUTS)).astype(np.float32)
            a = Left(matrix, offsets((points, 9)), offsets((9, 1)))
            multiply(a, packed(by_tap, 9, size), Result(target, offsets((points, size))))()

        return target, [transform]

    return packed(io.derived(("Winograd", op.groups, height), make), len(depths), len(across))._replace(paired=paired)


def _tiles_apart(op: ops.Conv, points: int, tiles: int, threads: int) -> int:
    """How many tiles a thread takes through all three steps at once, or 0 if the threads should share each step.

    Alone it keeps the transformed values in its own cache, but reads all of the weights.
    """
    depth, columns = whole_vectors(op.channels), whole_vectors(op.filters)
    weights, held = depth * columns // op.groups, depth + min(columns, _COLUMNS)
    stay = points * weights <= CACHED
    fit = max(_BUDGET // (points * held), _LEAST_CACHED if stay else _LEAST_STREAMED)
    turns = blocks_for(tiles, threads * fit)
    chunk = blocks_for(tiles, threads * turns)
    shared = (weights + _TRIPS * tiles * (depth + columns)) / threads
    if op.groups > 1 or chunk < _LEAST_APART or weights * (1 if stay else turns) > shared:
        return 0
    chunk = chunk if turns < _MANY_TURNS else fitting_rows(chunk, columns)
    return chunk if points * chunk * (held + _COLUMNS) <= ROOM and 2 * columns < MOST_STAGES * _COLUMNS else 0


def convolve(io: Operands, op: ops.Conv, images: Array, maps: Array, y_pixel: int, finish: Finish) -> list[Launch]:
    height = _tile_height(op)
    window, grid, points, b = op.window, _grid(op, height), _points(height), _weights(io, op, height)
    depth, width, tiles = op.channels // op.groups, op.filters // op.groups, op.batch * math.prod(grid)
    apart = _tiles_apart(op, points, tiles, thread_count())
    x_step, y_step = whole_vectors(op.channels), whole_vectors(op.filters)
    if apart:
        chunk, y_step = apart, y_step if y_step <= 3 * _COLUMNS // 2 else _COLUMNS
    else:
        fit = max(_BUDGET * thread_count() // (points * (x_step + y_step)), _LEAST_CHUNK)
        chunk = blocks_for(tiles, min(blocks_for(tiles, fit), _MOST_CHUNKS))
    x_point, y_point = odd_lines(chunk * x_step), odd_lines(chunk * y_step)
    sizes = points * x_point, points * y_point
    x, y = own_buffers(*sizes) if apart else (scratch(io, size) for size in sizes)

    def transform(first: int, count: int, last: Finish, *side: Any) -> Launch:
        each = count if apart else rows_per_unit(count, points * side[-2])
        return launch(Tiles._make((*side, *grid, first, count, each, last)), blocks_for(count, each))

    def steps(first: int, count: int) -> Iterator[tuple[Any, bool]]:
        """And whether each is a transform."""
        side = images, *window.input, op.channels, op.channels, *window.pad, x, x_step, x_point
        yield transform(first, count, finish, False, height, *side), True
        for column in range(0, op.filters, y_step):
            for group in range(op.groups):
                a = Left(x[group * depth :], offsets((count, x_step)), offsets((depth, 1)), x_point)
                array, columns = b.array[group * b.group + column * depth :], min(width - column, y_step)
                columns *= 1 + b.paired
                right = b._replace(array=array, columns=columns, group=op.groups * b.group)
                result = Result(y[group * width :], offsets((count, y_step)), y_point)
                yield multiply(a, right, result, groups=points, whole=bool(apart)), False
            side = maps[column:], *window.output, y_pixel, min(op.filters - column, y_step), 0, 0, y, y_step, y_point
            yield transform(first, count, from_channel(finish, column), True, height, *side), True

    if not apart:
        return [step for first in range(0, tiles, chunk) for step, _ in steps(first, min(chunk, tiles - first))]
    firsts = np.arange(0, tiles, chunk)
    counts = np.minimum(chunk, tiles - firsts)
    varying = {"rows": counts}, {"first": firsts, "size": counts}
    return [launch_of(sweep([(step.call, varying[transforms]) for step, transforms in steps(0, chunk)]))]
