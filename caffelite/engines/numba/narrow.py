"""precision="bf16": forward products on AMX or AVX512-BF16. Gradients, and all other layers, stay in float32.

A top is stored in bfloat16 if no backward pass follows and these kernels are all that read it.
"""

import ctypes
import functools
import math
import sys
from dataclasses import replace
from typing import Any

import numpy as np

from ... import ops
from ...blob import Value
from ...devices.formats import BFLOAT16, Array, Format
from ...devices.launch import Launch, blocks_for
from ...devices.memory import allocate
from ...errors import logger
from ..kernel import Operands, Setting, Unsupported
from . import winograd
from .base import offsets
from .calls import per_unit
from .conv import ConvKernel
from .cuts import even_part
from .epilogue import finish_for
from .kernels.arguments import LANES, Finish
from .kernels.narrow_arguments import (
    AMX,
    DOT_PRODUCTS,
    PIECE,
    SIDE,
    STAND_IN,
    NarrowPack,
    NarrowPlanes,
    NarrowPool,
    NarrowProduct,
    Slide,
)
from .linear import GemmKernel
from .native import machine
from .threads import launch
from .windows import PoolKernel

_NOTES = {AMX: "AMX", DOT_PRODUCTS: "AVX512-BF16", STAND_IN: "emulated bfloat16 products"}
_ARCH_PRCTL, _REQUEST_STATE, _TILE_DATA = 158, 0x1023, 18
_CHUNK = 576  # SIDE rows of so many values stay in the L1 cache
_CACHED_WEIGHTS = 600_000  # and so many in L2
_MOST_COLUMNS = 2048  # whose sums fit a thread's own memory
_UNIT_WORK = 1 << 22  # multiplications: some microseconds
_ENOUGH_UNITS = 64
_MOST_PADDED = 1 << 18  # values that a unit copies, if it slides
_MOST_WASTE = 1.2  # and how much more it may multiply for the padding
_MOST_PLANES = 4
_THINNEST = 64  # weights in a filter, and filters in a group
_NOWHERE = -1 << 31  # a piece from this row is zeros


def _may_use_tiles() -> bool:
    """Linux kills a process that has not asked. Elsewhere LLVM reports AMX only if the system saves its state."""
    return sys.platform != "linux" or not ctypes.CDLL(None).syscall(
        *map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_STATE, _TILE_DATA))
    )


@functools.cache
def way() -> int | None:
    """None if the processor multiplies no bfloat16."""
    features = machine().features.split(",")
    if "+avx512bf16" not in features:
        logger.warning("precision bf16 needs the GPU, AMX or AVX512-BF16; this CPU computes in fp32")
        return None
    return AMX if "+amx-bf16" in features and _may_use_tiles() else DOT_PRODUCTS


def _suits(op: ops.Op | None) -> bool:
    """Whether these kernels take its bottoms channels-last."""
    if isinstance(op, ops.Pool):
        return op.method == "MAX" and len(op.window.kernel) == 2 and op.window.dilation == (1, 1)
    if not isinstance(op, ops.Conv) or op.transposed or len(op.window.kernel) not in (1, 2):
        return False
    return op.groups == 1 or min(op.channels, op.filters) >= LANES * op.groups


def _pays(op: ops.Op | None, backward: bool) -> bool:
    """Without AMX a product is at best 1.6 times as fast. Winograd saves more, and thin layers lose it to unfolding."""
    if way() == AMX or not isinstance(op, ops.Conv):
        return True
    thin = min(math.prod(op.window.kernel) * op.channels, op.filters) < _THINNEST * op.groups
    return not (thin or (winograd.pays(op) and not backward))


def _chosen_way(setting: Setting, suits: bool = True) -> int:
    """Asked after the float32 kernel's own refusals, which are the ones that users should see."""
    if setting.element is not BFLOAT16 or not suits or (chosen := way()) is None:
        raise Unsupported("the float32 kernel runs it")
    return chosen


def _as_stored(setting: Setting, format: Format) -> Format:
    narrow = setting.readers and all(_suits(op) and _pays(op, False) for op in setting.readers)
    return format._replace(element=BFLOAT16) if narrow and not setting.backward else format


def _read(io: Operands, value: Value, format: Format) -> Array:
    narrow = format._replace(element=BFLOAT16)
    return io.read(value.data, narrow if value.data.has_buffer(narrow) else format)


def _slides(window: ops.Window) -> list[Slide]:
    axes = zip(window.input, window.output, window.kernel, window.pad, window.stride)
    return [Slide(1, 1, 1, 0, 1, 1), *(Slide(*axis, max(axis[0] + axis[3], axis[1])) for axis in axes)][-2:]


@functools.lru_cache(256)
def _pieces(kernel: tuple[int, ...], gaps: tuple[int, ...], channels: int, groups: int, chunk: int) -> list[Array]:
    """The runs of an image that make a row of (kernel, channels of a group), and where each chunk's runs start."""
    (height, width), (down, across) = (1, *kernel)[-2:], (1, *gaps)[-2:]
    runs = [(i * down, j * across * channels, channels // groups) for i in range(height) for j in range(width)]
    if across == groups == 1:
        runs = [(i * down, 0, width * channels) for i in range(height)]
    runs.append((_NOWHERE, 0, -sum(length for *_, length in runs) % SIDE))
    pieces: list[tuple[int, ...]] = []
    starts, done = [], 0
    for row, first, length in runs:
        while length:
            if not done % chunk:
                starts.append(len(pieces))
            part = min(length, chunk - done % chunk)
            pieces.append((row, first, part, done % chunk))
            first, length, done = first + part, length - part, done + part
    return [np.array(pieces, np.int64), PIECE * np.array([*starts, len(pieces)], np.int64)]


def _even(count: int, most: int) -> int:
    """The size, in whole blocks, of nearly equal parts of at most about `most`."""
    return even_part(blocks_for(count, SIDE), most // SIDE) * SIDE


def _weights(io: Operands, way: int, op: ops.Conv, depths: Array, column_step: int) -> Array:
    depth, columns = len(depths), op.filters // op.groups
    panels = op.groups * blocks_for(columns, SIDE)

    def make(own: Operands) -> tuple[Array, list[Launch]]:
        source = own.read(own.params[0].data, own.params[0].data.plain(False))
        target = allocate(panels * blocks_for(depth, SIDE) * SIDE * SIDE, Format(False, BFLOAT16))
        return target, [launch(NarrowPack(way, source, depths, column_step, target, depth, columns), panels)]

    return io.derived(("bfloat16", op.groups, depth, columns, int(depths[-1])), make)


def _units(op: ops.Conv, rows: int, depth: int, least_rows: int, most_weights: int) -> tuple[int, int]:
    """A unit's rows and columns."""
    columns, shares = op.filters // op.groups, blocks_for(_ENOUGH_UNITS, op.groups * blocks_for(rows, SIDE))
    most = min(max(most_weights // depth, 2 * SIDE), _MOST_COLUMNS)
    width = _even(columns, min(most, max(columns // shares, _UNIT_WORK // (4 * SIDE * depth))))
    shared_out = op.groups * rows * blocks_for(columns, width) // _ENOUGH_UNITS
    return _even(rows, min(max(_UNIT_WORK // (depth * width), least_rows), shared_out)), width


def _sliding(op: ops.Conv, given: NarrowProduct) -> NarrowProduct | None:
    """Copying each pixel once, not once for each tap, pays unless the image is very small or very wide."""
    down, across, depth = given.down, given.across, op.channels // op.groups
    rows, pitch = op.batch * down.padded * across.padded, depth | SIDE
    if down.stride * across.stride > 1 or depth % SIDE or depth == given.depth or rows > _MOST_WASTE * given.rows:
        return None
    gaps = (1, *op.window.dilation)[-2:]
    places = offsets(
        (down.kernel, gaps[0] * across.padded * pitch), (across.kernel, gaps[1] * pitch), (depth // SIDE, SIDE)
    )
    reach = int(places[-1]) // pitch
    if (room := _MOST_PADDED // pitch - reach) < max(reach // 2, SIDE):
        return None
    unit_rows, unit_columns = _units(op, rows, given.depth, 4 * reach, _CACHED_WEIGHTS // 2)  # beside the copy
    given = given._replace(slides=True, pieces=places, chunk=given.depth, pitch=pitch, reach=reach, rows=rows)
    return given._replace(unit_rows=min(unit_rows, _even(rows, room)), unit_columns=unit_columns)


def _convolve(way: int, op: ops.Conv, x: Array, weights: Array, y: Array, y_pixel: int, finish: Finish) -> Launch:
    window, columns, rows = op.window, op.filters // op.groups, op.batch * math.prod(op.window.output)
    if math.prod(window.kernel + window.stride) == 1 and not any(window.pad):
        op = replace(op, batch=1, window=(window := _one_line(rows)))
    depth = blocks_for(math.prod(window.kernel) * op.channels // op.groups, SIDE) * SIDE
    tables = _pieces(window.kernel, window.dilation, op.channels, op.groups, chunk := _even(depth, _CHUNK))
    left = x, op.batch, *_slides(window), op.channels, *tables, chunk, chunk + SIDE | SIDE, 0
    cut = rows, columns, op.groups, *_units(op, rows, depth, SIDE, _CACHED_WEIGHTS)
    given = NarrowProduct(way, False, *left, depth, weights, y, y_pixel, *cut, finish)  # type: ignore[call-arg, arg-type]
    given = _sliding(op, given) or given
    return launch(given, op.groups * blocks_for(given.rows, given.unit_rows) * blocks_for(columns, given.unit_columns))


def _one_line(length: int) -> ops.Window:
    return ops.Window((length,), (length,), (1,), (0,), (1,), (1,))


class NarrowConvKernel(ConvKernel):
    def __init__(self, op: ops.Conv, setting: Setting) -> None:
        super().__init__(op, setting)
        self._way = _chosen_way(setting, _suits(op))
        if not _pays(op, setting.backward):
            raise Unsupported("the float32 kernel is faster")
        self.element, self.note = BFLOAT16, _NOTES[self._way]

    def forward(self, io: Operands) -> list[Launch]:
        op, stored = self.op, self._written
        stored = stored if stored.within or len(io.top) > 1 else _as_stored(self.setting, stored)
        finish = finish_for(io, op.epilogue, op.filters, io.params[1:])
        if op.epilogue.add:
            finish = finish._replace(addend=_read(io, io.bottom[1], self._top))
        weights = _weights(io, self._way, op, self._by_tap(), self._taps * self._depth)
        launches: list[Launch] = []
        for bottom, top in zip(io.bottom, io.top):
            x, y = self._pixels_of(io, bottom, launches), io.write(top.data, stored)
            launches.append(_convolve(self._way, op, x, weights, y, op.filters + stored.gap, finish))
        return launches

    def _pixels_of(self, io: Operands, bottom: Value, launches: list[Launch]) -> Array:
        """A picture that arrives in planes is narrowed as it is transposed."""
        op, area = self.op, math.prod(self.op.window.input)
        if self.setting.channels_last or not 1 < op.channels <= _MOST_PLANES:
            return _read(io, bottom, self._images)
        x, y, each = io.read(bottom.data, self.plain), io.scratch(bottom.count, "uint16"), SIDE * per_unit(4 * SIDE)
        launches.append(
            launch(NarrowPlanes(self._way, op.channels, x, y, area, each), op.batch * blocks_for(area, each))
        )
        return y


class NarrowGemmKernel(GemmKernel):
    def __init__(self, op: ops.Gemm, setting: Setting) -> None:
        super().__init__(op, setting)
        self._way = _chosen_way(setting)
        self.element, self.note = BFLOAT16, _NOTES[self._way]

    def forward(self, io: Operands) -> list[Launch]:
        op = self.op
        conv = ops.Conv(op.rows, op.inputs, op.outputs, 1, _one_line(1))
        down, across = (op.outputs, 1) if op.transposed else (1, op.inputs)
        weights = _weights(io, self._way, conv, offsets((op.inputs, down)), across)
        x, y = io.read(io.bottom[0].data, self.plain), io.write(io.top[0].data, self.plain)
        return [_convolve(self._way, conv, x, weights, y, op.outputs, self._finish(io, op.outputs, self.plain))]


class NarrowPoolKernel(PoolKernel):
    def __init__(self, op: ops.Pool, setting: Setting) -> None:
        super().__init__(op, setting)
        self._way = _chosen_way(setting, _suits(op) and not setting.backward)

    def forward(self, io: Operands) -> list[Launch]:
        (bottom,), (top,), (batch, channels), slides = io.bottom, io.top, self.op.planes, _slides(self.op.window)
        if not bottom.data.has_buffer(self.activation(bottom)._replace(element=BFLOAT16)):
            return super().forward(io)
        x = _read(io, bottom, self.activation(bottom))
        y = io.write(top.data, _as_stored(self.setting, self.activation(top)))
        given: Any = NarrowPool(self._way, x, slides[0], slides[1], channels, y, channels)
        return [launch(given, batch * slides[0].output)]
