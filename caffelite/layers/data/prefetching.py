"""The base of the layers that read files in the background."""

import weakref
from collections.abc import Callable, Mapping

from ...data.prefetch import Prefetcher, Reader
from ...devices.cores import usable_cores
from ...errors import ModelError
from ...layer import Blobs
from .base import DataSource

_DEEPEST_PREFETCH = 64
_CORES_PER_LANE = 4


class PrefetchingSource(DataSource):
    """A batch that cannot be read raises at its own turn and counts as consumed, so the next pass gets the next one."""

    _tries = 1  # at reading a batch
    _most_lanes = 1  # more suit only batches whose work releases the GIL

    def _make_reader(self, top: Blobs) -> Reader:
        raise NotImplementedError

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        super().setup(bottom, top)
        self._batch = self._batch_size()
        if not self.settings.source:
            raise ModelError(f"{self.settings_field} needs a source")
        self._prefetcher: Prefetcher | None = None
        self._stop: Callable[[], object] = lambda: None
        self._reader = self._make_reader(top)
        for blob, shape in zip(top, self._reader.shapes(self._seed)):
            blob.reshape(shape)

    def resume(self, progress: Mapping[str, int]) -> None:
        super().resume(progress)
        self._stop()

    def _reading_ahead(self) -> Prefetcher:
        if self._prefetcher is None or not self._prefetcher.serves(self.on_gpu):
            self._stop()
            first, stride = self._consumed + self._rank * self._batch, self._batch * self._ranks
            depth = min(max(self.layer_param.data_param.prefetch, 1), _DEEPEST_PREFETCH)  # Caffe's, for every type
            lanes = max(1, min(self._most_lanes, depth, usable_cores() // _CORES_PER_LANE))
            self._prefetcher = Prefetcher(self._reader, self._seed, first, stride, depth, self.on_gpu, lanes)
            self._stop = weakref.finalize(self, self._prefetcher.close)  # which runs at exit too
        return self._prefetcher

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        try:
            for attempt in range(self._tries):
                if attempt:
                    self._stop()
                prefetcher = self._reading_ahead()
                slot, error = prefetcher.take()
                if error is None:
                    break
            if error is None:
                self._deliver(slot, top)
            prefetcher.give_back(slot)
            self._consumed += self._batch * self._ranks
        except BaseException:
            self._stop()  # after Ctrl-C, say, a batch may be lost: the next pass starts again from `_consumed`
            raise
        if error:
            try:
                raise error
            finally:
                del error  # or it and this frame would keep each other, and the net, alive
