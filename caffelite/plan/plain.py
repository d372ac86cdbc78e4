"""Running a built-in layer's own maths as a kernel: on NumPy that is the NUMPY engine, on CuPy part of CAFFE."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..blob import Blob, Value
from ..devices import cuda
from ..devices.formats import Array
from ..devices.launch import Launch
from ..engines.kernel import Kernel, Operands, Setting
from ..layers.base import BuiltinLayer


class _BoundBlob(Blob):
    """Has only the arrays that its layer declared, so that a wrong declaration fails instead of misreading."""

    data: Array = None
    diff: Array = None

    def __init__(self, value: Value, data: Array = None, diff: Array = None) -> None:
        self._value = value
        self.data, self.diff = (None if a is None else a[: value.count].reshape(value.shape) for a in (data, diff))


class PlainKernel(Kernel):
    replayable = False  # array maths allocates

    def __init__(self, layer: BuiltinLayer, setting: Setting, gpu: bool) -> None:
        self.gpu = gpu
        super().__init__(None, Setting(setting.element.wide, False, False, setting.backward))
        self._layer = layer
        if gpu and layer._traits.role != "input":
            self.note = "plain maths on CuPy, outside CUDA graphs"

    def _data(self, access: Callable[..., Array], values: Sequence[Value]) -> list[Blob]:
        return [_BoundBlob(value, access(value.data, self.plain)) for value in values]

    def forward(self, io: Operands) -> list[Launch]:
        bottom, top = self._data(io.read, io.bottom), self._data(io.write, io.top)
        params = self._data(io.update if self._layer._traits.statistics == "updated" else io.read, io.params)
        state = self._data(io.write, io.saved if self.setting.backward else ())
        return self._call(io, params, state, self._layer.forward, bottom, top)

    def backward(self, io: Operands) -> list[Launch]:
        def data(value: Value, side: str) -> Array:
            return io.read(value.data, self.plain) if self._layer._traits.backward_reads in (side, "both") else None

        tops = io.top[: self._layer._traits.tops_with_gradient]
        top = [_BoundBlob(value, data(value, "top"), io.read(value.diff, self.plain)) for value in tops]
        bottom = [
            _BoundBlob(value, data(value, "bottom"), io.write(value.diff, self.plain) if wanted else None)
            for value, wanted in zip(io.bottom, io.propagate_down)
        ]
        params = [
            _BoundBlob(value, io.read(value.data, self.plain), io.gradient(index, self.plain))
            for index, value in enumerate(io.params)
        ]
        state = self._data(io.read, io.saved)
        return self._call(io, params, state, self._layer.backward, top, io.propagate_down, bottom)

    def _call(
        self, io: Operands, params: Sequence[Blob], state: Sequence[Blob], method: Callable[..., None], *arguments: Any
    ) -> list[Launch]:
        layer, xp = self._layer, cuda.cupy() if self.gpu else np

        def launch() -> None:
            layer._xp, layer._params, layer._state, layer._learns = xp, params, state, io.learns
            with np.errstate(all="ignore"):  # infinities and NaN show in the results, as on every other engine
                method(*arguments)

        return [launch] if any(value.count for value in io.top) else []
