"""Changing the number type or the layout of values on one device."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from .formats import BFLOAT16, FLOAT32, Array, Format
from .launch import THREADS, Function, Launch, blocks_for
from .lost import EngineLost
from .memory import aligned_zeros

_TILE = 32
_MOST_TILES = 1 << 20
_MOST_FOR_NUMPY = 1 << 14  # values: it transposes these in less time than a kernel takes to bind

threaded_copy: Callable[[Array, Array], bool] | None = None  # of (source, target), once a CPU engine has threads


def fill_on_host(target: Array, values: Any) -> None:
    if not (threaded_copy and type(values) is np.ndarray and threaded_copy(values, target)):
        target[...] = values


def _as_planes(array: Array, count: int, format: Format, other: Format) -> Array:
    """A view in Caffe's order. A channels-last copy keeps its extent when its blob is reshaped."""
    outer, channels, inner = format.channels_last or other.channels_last or (1, 1, count)
    if format.channels_last:
        return array[: outer * channels * inner].reshape(outer, inner, channels).swapaxes(1, 2)
    return array[: outer * channels * inner].reshape(outer, channels, inner)


def _as_rows(array: Array, format: Format) -> Array:
    """A view of a channels-last copy that skips any gaps."""
    assert format.channels_last
    rows, channels, _ = format.channels_last.as_rows()
    steps = (channels + format.gap) * array.itemsize, array.itemsize
    return np.lib.stride_tricks.as_strided(array, (rows, channels), steps)


def converter(count: int, source: Array, old: Format, target: Array, new: Format, *, add: bool = False) -> Launch:
    """Copy, or add, `source` to `target`. If their layouts differ, one of them must be plain."""
    if not new.gpu and (old.element is BFLOAT16) != (new.element is BFLOAT16):
        return functools.partial(_by_way_of_float32, count, source, old, target, new)
    if not new.gpu:
        assert not add
        if old.within or new.within:
            return functools.partial(np.copyto, _as_rows(target, new), _as_rows(source, old))
        extent = None if old.channels_last == new.channels_last else old.channels_last or new.channels_last
        transposer = old.transposer or new.transposer
        if transposer and extent and extent.size > _MOST_FOR_NUMPY and old.element is new.element is FLOAT32:
            with contextlib.suppress(EngineLost):
                return transposer(source, target, extent.outer, *extent[1:][:: -1 if old.channels_last else 1])
        return functools.partial(
            np.copyto, _as_planes(target, count, new, old), _as_planes(source, count, old, new), "unsafe"
        )
    if old.within or new.within:
        assert old.channels_last and old.inside(None) == new.inside(None) and not add
        function, packs = Function(__file__, "copy_rows", new.element), count // new.element.per_pack
        return function.over(packs, old.channels_last.channels, source, old.gap, target, new.gap)
    if old.channels_last == new.channels_last:
        return Function(__file__, "convert", old.element, new.element, add).over(count, source, target)
    extent = old.channels_last or new.channels_last
    assert extent and not (old.channels_last and new.channels_last)
    rows, columns = (extent.inner, extent.channels) if old.channels_last else (extent.channels, extent.inner)
    tiles = extent.outer * blocks_for(rows, _TILE) * blocks_for(columns, _TILE)
    transpose = Function(__file__, "transpose", old.element, new.element, add)
    return transpose.bind(min(tiles, _MOST_TILES), THREADS, source, target, extent.outer, rows, columns)


def _by_way_of_float32(count: int, source: Array, old: Format, target: Array, new: Format) -> None:
    """NumPy has no bfloat16, which is the upper half of a float32. Ties are rounded to even."""
    wide = aligned_zeros(len(source if old.element is BFLOAT16 else target), np.float32)
    bits = wide.view(np.uint32)
    if old.element is BFLOAT16:
        np.left_shift(source, 16, out=bits, dtype=np.uint32)
        converter(count, wide, old._replace(element=FLOAT32), target, new)()
    else:
        converter(count, source, old, wide, new._replace(element=FLOAT32))()
        target[:] = np.where(np.isnan(wide), 0x7FC0, (bits + (bits >> 16 & 1) + 0x7FFF) >> 16)
