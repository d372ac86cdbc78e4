"""Copies between the GPU and the host's ordinary memory.

The GPU reaches only pinned memory, and the driver fills that on one thread, at a quarter of the link's speed or less.
Here threads fill one pinned shuttle while the one before it crosses the link. Only the caller talks to CUDA: each call
gives up the GIL, and threads that queued their own pieces spent longer waiting for it than copying.
Blobs themselves are not pinned, since users keep views of them, which must be sound in a forked child.
"""

import collections
import contextlib
from collections.abc import Iterator

import numpy as np

from . import cuda, workers
from .formats import Array
from .interrupts import uninterrupted
from .launch import power_of_two

SMALLEST = 64 << 10  # bytes: below this the driver's own copy is as fast
_PIECE = 1 << 20  # the least that is worth waking a thread for
_LARGEST_LOAD = 16 << 20  # of one shuttle
_PIECES_IN_A_LOAD = 8  # each costs two turns with the GIL

# Six hold a usual batch, which can then be queued behind a pass that is still running.
_idle: collections.deque[cuda.Shuttle | None] = collections.deque([None] * 6)


def _split(array: Array, most: int) -> Iterator[Array]:
    """Views of up to so many values, in order."""
    if array.size <= most:
        yield array
    elif array.ndim > 1 and array.flags.c_contiguous:
        yield from _split(array.reshape(-1), most)
    elif (row := array.size // len(array)) > most:
        for each in array:
            yield from _split(each, most)
    else:
        yield from (array[at : at + most // row] for at in range(0, len(array), most // row))


def _loads(array: Array, itemsize: int) -> Iterator[Array]:
    return _split(array, min(max(array.size * itemsize // 2, _PIECE), _LARGEST_LOAD) // itemsize)


def _copy(pair: tuple[Array, Array]) -> None:
    np.copyto(*pair, "unsafe")


def _copying(flat: Array, source: Array) -> workers.Job:
    pairs, threads = [], min(workers.thread_count(), _PIECES_IN_A_LOAD)
    for piece in _split(source, max(-(-flat.size // threads), _PIECE // flat.itemsize)):
        pairs.append((flat[: piece.size].reshape(piece.shape), piece))
        flat = flat[piece.size :]
    return workers.Job(_copy, pairs, min(threads, len(pairs)) - 1)


def copy(flat: Array, source: Array) -> None:
    """On the host, between arrays that do not overlap."""
    if flat.nbytes <= _PIECE:
        _copy((flat.reshape(source.shape), source))
        return
    with uninterrupted():
        _copying(flat, source).finish()


def _take_shuttle(size: int) -> cuda.Shuttle:
    shuttle = None
    with contextlib.suppress(IndexError):  # more threads are copying than ever before
        shuttle = _idle.popleft()
    if shuttle:
        shuttle.wait()
    return shuttle if shuttle and shuttle.memory.size >= size else cuda.Shuttle(power_of_two(size))


def upload(target: Array, source: Array) -> None:
    """`target` is flat. `source` may have any shape, strides and number type, and may change once this returns."""
    if target.nbytes < SMALLEST:
        cuda.upload(target, np.ascontiguousarray(source, target.dtype).reshape(-1))
        return
    cuda.activate()
    address = cuda.address(target)
    if target.nbytes <= _PIECE:
        shuttle = _take_shuttle(target.nbytes)
        _copy((np.ndarray(source.shape, target.dtype, shuttle.memory), source))
        shuttle.queue(address, target.nbytes, up=True)
        _idle.appendleft(shuttle)  # the same one next time, while it is in the cache
        return
    filling = collections.deque[tuple[workers.Job, cuda.Shuttle, int, int]]()

    def send() -> None:
        job, shuttle, start, size = filling.popleft()
        job.finish()
        shuttle.queue(start, size, up=True)
        _idle.append(shuttle)

    with uninterrupted():
        for load in _loads(source, target.itemsize):
            shuttle = _take_shuttle(size := load.size * target.itemsize)
            filling.append(
                (_copying(np.ndarray(load.size, target.dtype, shuttle.memory), load), shuttle, address, size)
            )
            address += size
            if len(filling) > 1:  # so the threads go on to the next without a rest
                send()
        send()


def download(target: Array, source: Array) -> None:
    """Both are flat."""
    if target.nbytes < SMALLEST:
        cuda.download(target, source)
        return
    cuda.activate()
    address, crossing = cuda.address(source), collections.deque[tuple[Array, cuda.Shuttle]]()

    def receive() -> None:
        crossing[0][1].wait()
        load, shuttle = crossing.popleft()
        copy(load, np.ndarray(load.size, load.dtype, shuttle.memory))
        _idle.appendleft(shuttle)

    try:
        for load in _loads(target, target.itemsize):
            crossing.append((load, shuttle := _take_shuttle(load.nbytes)))
            shuttle.queue(address, load.nbytes, up=False)
            address += load.nbytes
            if len(crossing) > 1:
                receive()
        receive()
    finally:  # after Ctrl-C: memory that the GPU is still writing must not be freed
        _idle.extend(shuttle for _, shuttle in crossing)
