import collections
from typing import Any

import numpy as np

from ...data.slot import Slot
from ...devices.formats import Array
from ...errors import DataError, ModelError, logger
from ...layer import Blobs, register_layer
from ..base import positive
from .base import DataSource, overwrite, source_traits

_SLOTS = 3  # how many passes the host may be ahead of the GPU


@register_layer("MemoryData")
class MemoryDataLayer(DataSource):
    """Batches from the arrays given to `net.set_input_arrays`, round and round. Later edits to them are seen."""

    traits = source_traits(2, 2)
    settings_field = "memory_data_param"

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        super().setup(bottom, top)
        self._batch = self._batch_size()
        self._sample = tuple(positive(name, getattr(self.settings, name)) for name in ("channels", "height", "width"))
        self._shapes = (self._batch, *self._sample), (self._batch, 1, 1, 1)
        self.arrays: tuple[Array, ...] = ()
        self._slots = collections.deque(Slot(gpu=True) for _ in range(_SLOTS))
        if self.layer_param.HasField("transform_param"):
            logger.warning("layer %r: transform_param has no effect on MemoryData, as in Caffe", self.layer_param.name)
        top[0].reshape(self._shapes[0])
        top[1].reshape(self._batch)  # as in Caffe, the labels have four axes only from the first pass on

    def set_arrays(self, data: Any, labels: Any) -> None:
        """New arrays start from their first row. The first ones keep the position that a snapshot restored."""
        dtypes = sorted({"float32", self.blobs.element.storage})
        for name, array in ("data", data), ("labels", labels):
            if not isinstance(array, np.ndarray) or array.dtype not in dtypes:
                found = array.dtype if isinstance(array, np.ndarray) else type(array).__name__
                raise ModelError(f"the {name} must be a NumPy array of {' or '.join(dtypes)}, not {found}")
            if not array.flags.c_contiguous:
                raise ModelError(f"the {name} must be C-contiguous; np.ascontiguousarray makes such a copy")
        if data.shape[1:] != self._sample:
            raise ModelError(f"the data have shape {data.shape}; each row's must be {self._sample}")
        if labels.shape[:1] != data.shape[:1] or labels.size != len(data):
            raise ModelError(f"the labels have shape {labels.shape}; give one for each of the {len(data)} rows")
        if not len(data) or len(data) % self._batch:
            raise ModelError(f"there are {len(data)} rows; give a multiple of the batch_size, {self._batch}")
        if self.arrays:
            self._consumed = 0
        self.arrays = np.asarray(data), np.asarray(labels).reshape(-1, 1, 1, 1)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        if not self.arrays:
            raise DataError("has no data yet: call net.set_input_arrays(data, labels) first")
        if self.on_gpu:
            self._slots.rotate()
            targets = self._slots[0].lay_out(*((shape, self.blobs.element.storage) for shape in self._shapes))
        else:
            targets = [overwrite(blob, shape, gpu=False) for blob, shape in zip(top, self._shapes)]
        first = (self._consumed + self._rank * self._batch) % len(self.arrays[0])
        for array, target in zip(self.arrays, targets):
            rows = array[first : first + self._batch]  # short only if a snapshot had another batch size
            target[: len(rows)], target[len(rows) :] = rows, array[: self._batch - len(rows)]
        if self.on_gpu:
            self._deliver(self._slots[0], top)
        self._consumed += self._batch * self._ranks
