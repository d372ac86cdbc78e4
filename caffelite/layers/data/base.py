"""What the layers that feed a net share: a place in an endless, repeatable stream of samples."""

from collections.abc import Mapping, Sequence

import numpy as np

from ...blob import Blob, value_of
from ...data.slot import Slot
from ...devices.convert import converter
from ...devices.formats import Array, Shape
from ...errors import ModelError
from ...layer import Blobs
from ...process import ranks
from ...process.randomness import generator
from ...proto import caffe_pb2
from ..base import ArrayLayer, Traits, positive

LARGEST_BATCH = 2**22


def source_traits(fewest_tops: int, most_tops: int) -> Traits:
    tops = fewest_tops, most_tops
    return Traits(bottoms=(0, 0), tops=tops, backward_reads="neither", tops_with_gradient=0, placement="either")


def overwrite(blob: Blob, shape: Shape, gpu: bool) -> Array:
    """The memory of a top that is about to be filled. Its old values are not fetched, so nothing waits."""
    value_of(blob).reshape(shape)
    tensor = value_of(blob).data
    format = tensor.plain(gpu)
    buffer = tensor.buffer(format)
    tensor.written(format)
    return buffer if gpu else buffer[: blob.count].reshape(shape)


def copy_to_tops(arrays: Sequence[Array], top: Blobs, gpu: bool) -> None:
    """Arrays without a top are dropped."""
    for array, blob in zip(arrays, top):
        target = overwrite(blob, array.shape, gpu)
        if not gpu:
            np.copyto(target, array)
        elif array.size:
            format = value_of(blob).data.plain(gpu)
            converter(array.size, array, format, target, format)()


class DataSource(ArrayLayer):
    """A layer whose output follows from a seed and from how many samples all ranks together have consumed.

    In the TRAIN phase the ranks take consecutive batches of one stream. Otherwise each reads all of it.
    """

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        self._seed = int(generator().integers(2**53))  # JSON keeps that many bits everywhere
        self._consumed = 0
        self._rank, self._ranks = 0, 1
        if self.phase == caffe_pb2.TRAIN:
            self._rank, self._ranks = ranks.solver_rank(), ranks.solver_count()
        if self._rank >= self._ranks:
            raise ModelError(f"the solver rank is {self._rank}, but the solver count is only {self._ranks}")

    def progress(self) -> dict[str, int]:
        """All that a snapshot needs. It is the same on every rank."""
        return {"seed": self._seed, "consumed": self._consumed}

    def resume(self, progress: Mapping[str, int]) -> None:
        values = [progress.get(name) if isinstance(progress, Mapping) else None for name in ("seed", "consumed")]
        if not all(type(value) is int and 0 <= value < 2**62 for value in values):
            raise ModelError(f"the saved data position is damaged: {str(progress)[:200]}")
        self._seed, self._consumed = progress["seed"], progress["consumed"]

    def _batch_size(self) -> int:
        if self.settings.batch_size > LARGEST_BATCH:
            raise ModelError(f"batch_size is {self.settings.batch_size}; the limit is {LARGEST_BATCH}")
        return positive("batch_size", self.settings.batch_size)

    def _deliver(self, slot: Slot, top: Blobs) -> None:
        if not slot.gpu:
            self._write_tops(slot.arrays, top)
            return
        try:
            self._write_tops(slot.upload(), top)
        finally:
            slot.mark_used()

    def _write_tops(self, arrays: Sequence[Array], top: Blobs) -> None:
        """`arrays` are a batch's, already on the side where the layer runs."""
        copy_to_tops(arrays, top, self.on_gpu)
