"""What the layers that feed a net share: a place in an endless, repeatable stream of samples."""

from collections.abc import Mapping

from ... import ranks
from ...errors import ModelError
from ...fillers import generator
from ...layer import Blobs
from ...proto import caffe_pb2
from ..base import BuiltinLayer


class DataSource(BuiltinLayer):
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

    def _progress(self) -> dict[str, int]:
        """All that a snapshot needs. It is the same on every rank."""
        return {"seed": self._seed, "consumed": self._consumed}

    def _resume(self, progress: Mapping[str, int]) -> None:
        values = [progress.get(name) if isinstance(progress, Mapping) else None for name in ("seed", "consumed")]
        if not all(type(value) is int and 0 <= value < 2**62 for value in values):
            raise ModelError(f"the saved data position is damaged: {str(progress)[:200]}")
        self._seed, self._consumed = progress["seed"], progress["consumed"]
