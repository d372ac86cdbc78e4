import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...devices.formats import Shape
from ...errors import ModelError
from ...layer import Blobs, register_layer
from ...process.randomness import generator
from ...proto import caffe_pb2
from ..base import ANY
from ..fillers import fill
from .base import DataSource, overwrite, source_traits

_LEGACY_FIELDS = "num", "channels", "height", "width"


@contextlib.contextmanager
def _fillers_seeded(*seed: int) -> Iterator[None]:
    """Fillers draw from the process's generator, which is left as it was."""
    bits = generator().bit_generator
    saved, bits.state = bits.state, np.random.default_rng(seed).bit_generator.state
    try:
        yield
    finally:
        bits.state = saved


def _for_each_top(name: str, given: Sequence[Any], tops: int) -> list[Any]:
    if len(given) not in (1, tops):
        raise ModelError(f"give one {name}, or one for each of the {tops} tops, not {len(given)}")
    return list(given) * (tops // len(given))


@register_layer("DummyData")
class DummyDataLayer(DataSource):
    """Tops made by fillers: random ones in every pass, and constant ones once, so that users may overwrite them."""

    traits = dataclasses.replace(source_traits(1, ANY), placement="host")
    settings_field = "dummy_data_param"

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        super().setup(bottom, top)
        given = self.settings.data_filler or [caffe_pb2.FillerParameter()]
        self._fillers = _for_each_top("data_filler", given, len(top))
        with _fillers_seeded(self._seed):  # the random fillers run too, which checks their settings
            for blob, shape, filler in zip(top, self._shapes(len(top)), self._fillers):
                blob.reshape(shape)
                fill(overwrite(blob, shape, gpu=False), filler)

    def _shapes(self, tops: int) -> list[Shape]:
        legacy = {name: getattr(self.settings, name) for name in _LEGACY_FIELDS}
        if not any(legacy.values()):
            return [tuple(shape.dim) for shape in _for_each_top("shape", self.settings.shape, tops)]
        if self.settings.shape:
            raise ModelError("give shape, or num, channels, height and width, not both")
        return list(zip(*(_for_each_top(name, sizes, tops) for name, sizes in legacy.items())))

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        if random := [(blob, filler) for blob, filler in zip(top, self._fillers) if filler.type != "constant"]:
            with _fillers_seeded(self._seed, self._consumed):
                for blob, filler in random:
                    self._refill(overwrite(blob, blob.shape, gpu=False), filler)
        self._consumed += max((*top[0].shape, 1)[0], 1) * self._ranks

    def _refill(self, array: Any, filler: Any) -> None:
        """Each rank draws the batch of all ranks, and keeps its own rows."""
        if self._ranks == 1 or not array.ndim:
            fill(array, filler)
        else:
            whole = np.empty((self._ranks * len(array), *array.shape[1:]), array.dtype)
            fill(whole, filler)
            array[...] = np.split(whole, self._ranks)[self._rank]
