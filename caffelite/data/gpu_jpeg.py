"""Batches of JPEGs that travel as they are, and are decoded on the GPU beside the net's own work."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..devices import cuda
from ..devices.formats import Array, Shape
from ..devices.launch import THREADS, Function, blocks_for, power_of_two
from .baseline import FIELDS, Baseline
from .jpeg import WORD, File
from .slot import Slot

_ROW = 256  # bytes, in which files are copied from a mapping
_BLOCK_BYTES = 128  # the coefficients of 8 x 8 samples
_MOST_BYTES = 256 << 20  # of those, or of the files, in one batch
_LONGEST_FILE = 16 << 20
_SAMPLE_THREADS, _PIXELS_PER_THREAD = 128, 8
_DECODED = Baseline(b"", (), 0, bytes(FIELDS.size))


class Files(NamedTuple):
    """A batch's. Those that lie in one mapping are copied by one call, which does not hold the GIL."""

    contents: list[File]
    places: Array  # in the mapping, or else negative
    mapping: File = b""


def _roomy(size: int) -> int:
    """Rounded up, so that sizes which vary a little seldom need new memory."""
    return size + -size % max(power_of_two(size) // 16, _ROW)


def _join(files: Files, sizes: Array, joined: Array) -> Array:
    """Returns where each starts. `joined` needs two rows for each beside their sizes."""
    source = np.frombuffer(files.mapping, np.uint8, len(files.mapping) // _ROW * _ROW)
    mapped = (files.places >= 0) & (files.places + sizes <= source.size)
    first_rows, leads = np.divmod(files.places * mapped, _ROW)
    counts = -(-(leads + sizes) // _ROW)
    targets = counts.cumsum() - counts
    if mapped.any():
        rows = (first_rows - targets).repeat(counts) + np.arange(counts.sum())
        source.reshape(-1, _ROW).take(rows, axis=0, out=joined.reshape(-1, _ROW)[: len(rows)], mode="clip")
    starts, memory = targets * _ROW + leads, joined.data
    for start, content in itertools.compress(zip(starts.tolist(), files.contents), ~mapped):
        memory[start : start + len(content)] = content
    return starts


class GpuDecoder:
    """One thread's."""

    def __init__(self, new_size: tuple[int, int] | None) -> None:
        self._new_size, self._files = new_size, Slot(gpu=True)
        self._doubt = cuda.pinned_bytes(4).view(np.int32)
        self._scratch: Array = None

    def decode(
        self, files: Files, headers: Sequence[Baseline | None], corners: Array, shape: Shape, slot: Slot
    ) -> bool:
        """Gives the slot each picture's window of this shape, from its corner on. False if the host must instead.

        A file without a header is such a window already, as words or as grey bytes.
        """
        count, known = len(headers), [header or _DECODED for header in headers]
        sizes, blocks = np.array(list(map(len, files.contents))), np.array([header.blocks for header in known])
        file_bytes, block_bytes = _roomy(int(sizes.sum()) + 2 * _ROW * count), int(blocks.sum()) * _BLOCK_BYTES
        if max(file_bytes, block_bytes) > _MOST_BYTES or sizes.max() > _LONGEST_FILE:
            return False
        fields = np.frombuffer(b"".join([header.fields for header in known]), np.int32).reshape(count, -1)
        pictures, joined = self._files.lay_out(((count, fields.shape[1] + 6), np.int32), ((file_bytes,), np.uint8))
        starts = _join(files, sizes, joined)
        pictures[...] = np.column_stack([fields, starts, sizes, blocks.cumsum() - blocks, blocks, corners])
        self._doubt[0] = 0
        with cuda.beside():
            if self._scratch is None or self._scratch.size < file_bytes + block_bytes:
                self._scratch = cuda.zeros(_roomy(file_bytes + block_bytes), "uint8")
            each, dtype = (shape[1:], WORD) if shape[0] == 3 else (shape, np.dtype(np.uint8))
            try:
                self._launch(self._files.upload(), slot.lead_with((count, *each), dtype), int(blocks.mean()))
            finally:
                self._files.mark_used()
        self._files.wait()
        return not self._doubt[0]

    def _launch(self, uploaded: Sequence[Array], out: Array, mean_blocks: int) -> None:
        count, blocks, doubt = len(out), self._scratch[uploaded[1].size :], self._doubt.ctypes.data
        kernel = Function(__file__, "jpeg_coefficients", "short")
        kernel.bind(count, THREADS, *uploaded, self._scratch, blocks, doubt)()
        kernel, parts = Function(__file__, "jpeg_samples", "short"), mean_blocks // _SAMPLE_THREADS + 1
        kernel.bind(count * parts, _SAMPLE_THREADS, parts, *uploaded, blocks, doubt)()
        kernel = Function(__file__, "jpeg_pixels", "unsigned" if out.dtype == WORD else "Byte", bool(self._new_size))
        parts, sides = blocks_for(math.prod(out.shape[1:]), THREADS * _PIXELS_PER_THREAD), self._new_size or (0, 0)
        kernel.bind(count * parts, THREADS, parts, *uploaded, blocks, out, *out.shape[-2:], *sides)()
