"""Batches of JPEGs that travel as they are, and are decoded on the GPU beside the net's own work."""

import math
from collections.abc import Sequence

import numpy as np

from ..devices import cuda
from ..devices.formats import Array, Shape
from ..devices.launch import THREADS, Function, blocks_for, power_of_two
from .baseline import FIELDS, Baseline
from .jpeg import WORD, File
from .slot import Slot

_ALIGNMENT = 16
_BLOCK_BYTES = 128  # the coefficients of 8 x 8 samples
_MOST_BYTES = 256 << 20  # of those, or of the files, in one batch
_LONGEST_FILE = 16 << 20
_SAMPLE_THREADS, _PIXELS_PER_THREAD = 128, 8
_DECODED = Baseline(b"", (), 0, bytes(FIELDS.size))


def _roomy(size: int) -> int:
    """Rounded up, so that sizes which vary a little seldom need new memory."""
    return size + -size % max(power_of_two(size) // 16, _ALIGNMENT)


class GpuDecoder:
    """One thread's."""

    def __init__(self, new_size: tuple[int, int] | None) -> None:
        self._new_size, self._files = new_size, Slot(gpu=True)
        self._doubt = cuda.pinned_bytes(4).view(np.int32)
        self._scratch: Array = None

    def decode(
        self, files: Sequence[File], headers: Sequence[Baseline | None], corners: Array, shape: Shape, slot: Slot
    ) -> bool:
        """Gives the slot each picture's window of this shape, from its corner on. False if the host must instead.

        A file without a header is such a window already, as words or as grey bytes.
        """
        count, known = len(files), [header or _DECODED for header in headers]
        sizes, blocks = np.array([len(file) for file in files]), np.array([header.blocks for header in known])
        rooms = sizes + -sizes % _ALIGNMENT
        starts, file_bytes, block_bytes = (
            rooms.cumsum() - rooms,
            _roomy(int(rooms.sum())),
            int(blocks.sum()) * _BLOCK_BYTES,
        )
        if max(file_bytes, block_bytes) > _MOST_BYTES or sizes.max() > _LONGEST_FILE:
            return False
        fields = np.frombuffer(b"".join([header.fields for header in known]), np.int32).reshape(count, -1)
        rows = np.column_stack([fields, starts, sizes, blocks.cumsum() - blocks, blocks, corners])
        pictures, joined = self._files.lay_out((rows.shape, np.int32), ((file_bytes,), np.uint8))
        pictures[...], self._doubt[0], memory = rows, 0, joined.data
        for start, file in zip(starts.tolist(), files):
            memory[start : start + len(file)] = file

        with cuda.beside():
            if self._scratch is None or self._scratch.size < file_bytes + block_bytes:
                self._scratch = cuda.zeros(_roomy(file_bytes + block_bytes), "uint8")
            out = (
                slot.lead_with((count, *shape[1:]), WORD)
                if shape[0] == 3
                else slot.lead_with((count, *shape), np.uint8)
            )
            try:
                pictures, joined = self._files.upload()
                self._launch(pictures, joined, out, block_bytes // _BLOCK_BYTES // count)
            finally:
                self._files.mark_used()
        self._files.wait()
        return not self._doubt[0]

    def _launch(self, pictures: Array, files: Array, out: Array, mean_blocks: int) -> None:
        count, blocks, doubt = len(out), self._scratch[files.size :], self._doubt.ctypes.data
        Function(__file__, "jpeg_coefficients", "short").bind(
            count, THREADS, pictures, files, self._scratch, blocks, doubt
        )()
        parts = blocks_for(max(mean_blocks, 1), _SAMPLE_THREADS)
        Function(__file__, "jpeg_samples", "short").bind(
            count * parts, _SAMPLE_THREADS, parts, pictures, files, blocks, doubt
        )()
        parts = blocks_for(math.prod(out.shape[1:]), THREADS * _PIXELS_PER_THREAD)
        pixels = Function(__file__, "jpeg_pixels", "unsigned" if out.dtype == WORD else "Byte", bool(self._new_size))
        pixels.bind(
            count * parts, THREADS, parts, pictures, files, blocks, out, *out.shape[-2:], *(self._new_size or (0, 0))
        )()
