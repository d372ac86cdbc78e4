"""precision="bf16": forward products on AMX or AVX512-BF16. Gradients, and all other layers, stay in float32.

A top is stored in bfloat16 if no backward pass follows and these kernels are all that read it.
"""

import ctypes
import functools
import math
import sys
from typing import Any

import numpy as np

from ... import ops
from ...blob import Value
from ...devices.formats import BFLOAT16, Array, Format
from ...devices.launch import Launch, blocks_for
from ...devices.memory import allocate
from ...errors import logger
from ..kernel import Operands, Setting, Unsupported
from .base import offsets
from .conv import ConvKernel
from .epilogue import finish_for
from .kernels.arguments import LANES, Finish
from .kernels.narrow_arguments import (
    AMX,
    DOT_PRODUCTS,
    PIECE,
    SIDE,
    STAND_IN,
    NarrowPack,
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
_STREAMED = 1 << 60
_AHEAD = SIDE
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


def _chosen_way(setting: Setting, suits: bool = True) -> int:
    if setting.element is not BFLOAT16 or not suits or (chosen := way()) is None:
        raise Unsupported("its kernel for this layer is for float32")
    return chosen


def _as_stored(setting: Setting, format: Format) -> Format:
    narrow = setting.readers and all(map(_suits, setting.readers)) and not setting.backward
    return format._replace(element=BFLOAT16) if narrow else format


def _read(io: Operands, value: Value, format: Format) -> Array:
    narrow = format._replace(element=BFLOAT16)
    return io.read(value.data, narrow if value.data.has_buffer(narrow) else format)


def _slides(window: ops.Window) -> list[Slide]:
    axes = zip(window.input, window.output, window.kernel, window.pad, window.stride)
    return [Slide(1, 1, 1, 0, 1), *(Slide(*axis) for axis in axes)][-2:]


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
    blocks = blocks_for(count, SIDE)
    return blocks_for(blocks, blocks_for(blocks, max(most // SIDE, 1))) * SIDE


def _weights(io: Operands, way: int, op: ops.Conv, depths: Array, column_step: int) -> Array:
    depth, columns = len(depths), op.filters // op.groups
    panels = op.groups * blocks_for(columns, SIDE)

    def make(own: Operands) -> tuple[Array, list[Launch]]:
        source = own.read(own.params[0].data, own.params[0].data.plain(False))
        target = allocate(panels * blocks_for(depth, SIDE) * SIDE * SIDE, Format(False, BFLOAT16))
        return target, [launch(NarrowPack(way, source, depths, column_step, target, depth, columns), panels)]

    return io.derived(("bfloat16", op.groups, depth, int(depths[-1])), make)


def _convolve(way: int, op: ops.Conv, x: Array, weights: Array, y: Array, y_pixel: int, finish: Finish) -> Launch:
    window, columns = op.window, op.filters // op.groups
    depth = blocks_for(math.prod(window.kernel) * op.channels // op.groups, SIDE) * SIDE
    rows, chunk = op.batch * math.prod(window.output), _even(depth, _CHUNK)
    shares = blocks_for(_ENOUGH_UNITS, op.groups * blocks_for(rows, SIDE))
    most = max(_CACHED_WEIGHTS // depth, 2 * SIDE)
    unit_columns = _even(columns, min(most, _MOST_COLUMNS, max(columns // shares, _UNIT_WORK // (4 * SIDE * depth))))
    unit_rows = _even(rows, min(_UNIT_WORK // (depth * unit_columns), max(rows // _ENOUGH_UNITS, SIDE)))
    streams = rows * y_pixel * y.itemsize > _STREAMED and not (columns % SIDE or y_pixel % SIDE or y.ctypes.data % 64)
    left = x, *_slides(window), op.channels, *_pieces(window.kernel, window.dilation, op.channels, op.groups, chunk)
    cut = rows, columns, op.groups, unit_rows, unit_columns
    given = NarrowProduct(way, *left, chunk, depth, weights, y, y_pixel, *cut, streams, _AHEAD, finish)  # type: ignore[call-arg, arg-type]
    return launch(given, op.groups * blocks_for(rows, unit_rows) * blocks_for(columns, unit_columns))


class NarrowConvKernel(ConvKernel):
    def __init__(self, op: ops.Conv, setting: Setting) -> None:
        self._way = _chosen_way(setting, _suits(op))
        super().__init__(op, setting)
        self.element, self.note = BFLOAT16, _NOTES[self._way]

    def forward(self, io: Operands) -> list[Launch]:
        op, stored = self.op, _as_stored(self.setting, self._top) if len(io.top) == 1 else self._top
        finish = finish_for(io, op.epilogue, op.filters, io.params[1:])
        if op.epilogue.add:
            finish = finish._replace(addend=_read(io, io.bottom[1], self._top))
        weights = _weights(io, self._way, op, self._by_tap(), self._taps * self._depth)
        sides = ((_read(io, x, self._images), weights, io.write(y.data, stored)) for x, y in zip(io.bottom, io.top))
        return [_convolve(self._way, op, *each, op.filters, finish) for each in sides]


class NarrowGemmKernel(GemmKernel):
    def __init__(self, op: ops.Gemm, setting: Setting) -> None:
        self._way = _chosen_way(setting)
        super().__init__(op, setting)
        self.element, self.note = BFLOAT16, _NOTES[self._way]

    def forward(self, io: Operands) -> list[Launch]:
        op = self.op
        conv = ops.Conv(op.rows, op.inputs, op.outputs, 1, ops.Window((1,), (1,), (1,), (0,), (1,), (1,)))
        down, across = (op.outputs, 1) if op.transposed else (1, op.inputs)
        weights = _weights(io, self._way, conv, offsets((op.inputs, down)), across)
        x, y = io.read(io.bottom[0].data, self.plain), io.write(io.top[0].data, self.plain)
        return [_convolve(self._way, conv, x, weights, y, op.outputs, self._finish(io, op.outputs, self.plain))]


class NarrowPoolKernel(PoolKernel):
    def __init__(self, op: ops.Pool, setting: Setting) -> None:
        self._way = _chosen_way(setting, _suits(op) and not setting.backward)
        super().__init__(op, setting)

    def forward(self, io: Operands) -> list[Launch]:
        (bottom,), (top,), (batch, channels), slides = io.bottom, io.top, self.op.planes, _slides(self.op.window)
        if not bottom.data.has_buffer(self.activation(bottom)._replace(element=BFLOAT16)):
            return super().forward(io)
        x = _read(io, bottom, self.activation(bottom))
        y = io.write(top.data, _as_stored(self.setting, self.activation(top)))
        given: Any = NarrowPool(self._way, x, slides[0], slides[1], channels, y, channels)
        return [launch(given, batch * slides[0].output)]
