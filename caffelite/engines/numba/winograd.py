"""3 x 3 convolutions by Winograd's F(4 x 4, 3 x 3): 36 multiplications for each tile, in place of 144."""

import math

import numpy as np

from ... import ops
from ...devices.cores import thread_count
from ...devices.formats import Array
from ...devices.launch import Launch, blocks_for
from ..kernel import Operands
from .base import floats, odd_lines, offsets, scratch, whole_vectors
from .calls import per_unit
from .kernels.arguments import FAR, LANES, NEAR, TILE_INPUTS, TILE_OUTPUTS, Finish, Tiles
from .native import machine
from .products import Left, Result, Right, multiply, pack, packed, packed_size
from .threads import launch

_POINTS = TILE_INPUTS**2
_LEAST_CHANNELS = 16
_LEAST_TILES = 9  # fewer do not make up for reading four times the weights
_BUDGET = 1 << 17  # values of the transformed images and maps at a time, for each thread
_LEAST_CHUNK = 48  # tiles
_MOST_CHUNKS = 64  # each takes time to bind


def _grid(op: ops.Conv) -> list[int]:
    return [blocks_for(size, TILE_OUTPUTS) for size in op.window.output]


def pays(op: ops.Conv) -> bool:
    window, depth, width = op.window, op.channels // op.groups, op.filters // op.groups
    if (window.kernel, window.stride, window.dilation) != ((3, 3), (1, 1), (1, 1)):
        return False
    if min(depth, width) < _LEAST_CHANNELS or (op.groups > 1 and (depth % LANES or width % LANES)):
        return False
    tiles = math.prod(_grid(op))
    return op.batch * tiles >= _LEAST_TILES and _POINTS * tiles < 5 * math.prod(window.output)


def _weight_transform() -> Array:
    """(36, 9)"""
    points = 0, NEAR, -NEAR, FAR, -FAR
    rows = [np.array([1, p, p * p]) / math.prod(p - q for q in points if q != p) for p in points]
    one_axis = np.array([*rows, [0, 0, 1]])
    return np.kron(one_axis, one_axis).astype(np.float32)


def _weights(io: Operands, op: ops.Conv) -> Right:
    """Packed, as (points, groups, panels, channels, a panel's filters)."""
    depth, width = op.channels // op.groups, op.filters // op.groups
    size = packed_size(depth, width, op.groups)

    def make(own: Operands) -> tuple[Array, list[Launch]]:
        weights, target = own.read(own.params[0].data, own.params[0].data.plain(False)), floats(_POINTS * size)

        def transform() -> None:
            by_tap, across = floats(9 * size), offsets((width, 9 * depth))
            for tap in range(9):
                pack(weights[tap:], offsets((depth, 9)), across, by_tap[tap * size :], op.groups, 9 * depth * width)()
            a = Left(_weight_transform(), offsets((_POINTS, 9)), offsets((9, 1)))
            multiply(a, Right(by_tap, size, size), Result(target, offsets((_POINTS, size))))()

        return target, [transform]

    return packed(io.derived(("Winograd", op.groups), make), depth, width)


def convolve(io: Operands, op: ops.Conv, images: Array, maps: Array, finish: Finish) -> list[Launch]:
    window, (down, across), b = op.window, _grid(op), _weights(io, op)
    depth, width, tiles = op.channels // op.groups, op.filters // op.groups, op.batch * down * across
    x_step, y_step, height = whole_vectors(op.channels), whole_vectors(op.filters), machine().tile[0]
    fit = max(_BUDGET * thread_count() // (_POINTS * (x_step + y_step)), _LEAST_CHUNK)
    chunks = min(blocks_for(tiles, fit), _MOST_CHUNKS)
    chunk = blocks_for(tiles, chunks * height) * height
    x_point, y_point = odd_lines(chunk * x_step), odd_lines(chunk * y_step)
    x, y, launches = scratch(io, _POINTS * x_point), scratch(io, _POINTS * y_point), []
    for first in range(0, tiles, chunk):
        count = min(chunk, tiles - first)
        sides = (
            (False, images, *window.input, op.channels, *window.pad, x, x_step, x_point),
            (True, maps, *window.output, op.filters, 0, 0, y, y_step, y_point),
        )
        there, back = (
            launch(Tiles(*side, down, across, first, count, each, finish), blocks_for(count, each))  # type: ignore[call-arg, arg-type]
            for side, each in zip(sides, (per_unit(_POINTS * x_step), per_unit(_POINTS * y_step)))
        )
        products = [
            multiply(
                Left(x[group * depth :], offsets((count, x_step)), offsets((depth, 1)), x_point),
                b._replace(array=b.array[group * b.group :], group=op.groups * b.group),
                Result(y[group * width :], offsets((count, y_step)), y_point),
                groups=_POINTS,
            )
            for group in range(op.groups)
        ]
        launches += [there, *products, back]
    return launches
