"""Running a built-in layer's own maths as a kernel: on NumPy that is the NUMPY engine, on CuPy part of CAFFE."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..blob import Blob, Value
from ..devices import cuda
from ..devices.formats import Array
from ..devices.launch import Launch
from ..engines.kernel import Kernel, Operands, Setting
from ..layer import Blobs
from ..layers.base import BuiltinLayer


class _BoundBlob(Blob):
    """Has only the arrays that its layer declared, so that a wrong declaration fails instead of misreading."""

    data: Array = None
    diff: Array = None

    def __init__(self, value: Value, data: Array = None, diff: Array = None) -> None:
        self._value = value
        self.data, self.diff = (None if a is None else a[: value.count].reshape(value.shape) for a in (data, diff))


class PlainKernel(Kernel):
    def __init__(self, layer: BuiltinLayer, setting: Setting, gpu: bool) -> None:
        super().__init__(None, Setting(setting.element.wide, False, False, setting.backward, gpu=gpu))
        self._layer = layer
        if gpu and layer._traits.role != "input":
            self.note = "plain maths on CuPy, outside CUDA graphs"

    def _data(self, access: Callable[..., Array], values: Sequence[Value]) -> list[Blob]:
        return [_BoundBlob(value, access(value.data, value.data.plain(self.gpu))) for value in values]

    def _bottom_data(self, io: Operands, position: int) -> Array:
        return None if position in self._layer._traits.shape_only else io.read(io.bottom[position].data, self.plain)

    def forward(self, io: Operands) -> list[Launch]:
        if not any(value.count for value in io.top):
            return []
        bottom = [_BoundBlob(value, self._bottom_data(io, at)) for at, value in enumerate(io.bottom)]
        top = self._data(io.write, io.top)
        params = self._data(io.update if self._layer._traits.statistics == "updated" else io.read, io.params)
        state = self._data(io.write, io.saved if self.setting.backward else ())
        return [self._call(io, (params, state, self._data(io.update, io.carried)), self._layer.forward, bottom, top)]

    def backward(self, io: Operands) -> list[Launch]:
        traits = self._layer._traits
        reads_top, reads_bottom = (traits.backward_reads in (side, "both") for side in ("top", "bottom"))
        diffs = [io.write(v.diff, self.plain) if wanted else None for v, wanted in zip(io.bottom, io.propagate_down)]
        if not any(value.count for value in io.top):
            return [functools.partial(diff.fill, 0) for diff in diffs if diff is not None]
        top = [
            _BoundBlob(value, io.read(value.data, self.plain) if reads_top else None, io.read(value.diff, self.plain))
            for value in io.top[: traits.tops_with_gradient]
        ]
        bottom = [
            _BoundBlob(value, self._bottom_data(io, at) if reads_bottom else None, diffs[at])
            for at, value in enumerate(io.bottom)
        ]
        params = [
            _BoundBlob(value, io.read(value.data, self.plain), io.gradient(index, self.plain))
            for index, value in enumerate(io.params)
        ]
        state = self._data(io.read, io.saved)
        return [self._call(io, (params, state, ()), self._layer.backward, top, io.propagate_down, bottom)]

    def _call(self, io: Operands, own: Sequence[Blobs], method: Callable[..., None], *arguments: Any) -> Launch:
        layer, xp = self._layer, cuda.cupy() if self.gpu else np

        def launch() -> None:
            layer._xp, layer._learns = xp, io.learns
            layer._params, layer._state, layer._memory = own
            with np.errstate(all="ignore"):  # infinities and NaN show in the results, as on every other engine
                method(*arguments)

        return launch
