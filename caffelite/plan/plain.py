"""Running an ArrayLayer's own maths as a kernel: on NumPy that is the NUMPY engine, on CuPy part of CAFFE."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from ..blob import Blob, BlobVec, Value
from ..devices import cuda
from ..devices.formats import Array
from ..devices.launch import Launch
from ..devices.tensor import Tensor
from ..engines.kernel import Kernel, Operands, Setting
from ..errors import ModelError
from ..layer import Blobs
from ..layers.base import ArrayLayer


class _BoundBlob(Blob):
    """Has only the arrays that its layer declared, so that a wrong declaration fails instead of misreading."""

    def __init__(self, value: Value, data: Array = None, diff: Array = None, xp: Any = None) -> None:
        """With `xp`, a diff that nobody wants may be written all the same."""
        self._value, self._xp = value, xp
        self._data, self._diff = (None if a is None else a[: value.count].reshape(value.shape) for a in (data, diff))

    @property
    def data(self) -> Array:
        if self._data is None:
            raise ModelError("it reads data that its traits say it does not; see backward_reads and shape_only")
        return self._data

    @data.setter
    def data(self, values: Array) -> None:
        if values is not self.data:  # as after `blob.data += x`
            self.data[...] = values

    @property
    def diff(self) -> Array:
        if self._diff is None and self._xp:
            self._diff = self._xp.zeros(self.shape, self._value.diff.element.storage)
        if self._diff is None:
            raise ModelError("only its backward pass may use diffs")
        return self._diff

    @diff.setter
    def diff(self, values: Array) -> None:
        if values is not self.diff:
            self.diff[...] = values

    def _view(self, tensor: Tensor, gpu: bool) -> NoReturn:
        raise ModelError("an ArrayLayer uses data and diff, which are CuPy's arrays on the GPU")

    def reshape(self, *dims: Any) -> None:
        if tuple(dims[0] if len(dims) == 1 and np.ndim(dims[0]) else dims) != self.shape:
            raise ModelError("an ArrayLayer reshapes in `reshape`; for shapes that follow from data, subclass Layer")


class PlainKernel(Kernel):
    def __init__(self, layer: ArrayLayer, setting: Setting, gpu: bool) -> None:
        super().__init__(None, Setting(setting.element.wide, False, False, setting.backward, gpu=gpu))
        self._layer, self._xp = layer, cuda.cupy() if gpu else np
        if gpu and layer.traits.role != "input":
            self.note = "plain maths on CuPy, outside CUDA graphs"

    def _data(self, access: Callable[..., Array], values: Sequence[Value]) -> list[Blob]:
        return [_BoundBlob(value, access(value.data, value.data.plain(self.gpu))) for value in values]

    def _bottom_data(self, io: Operands, position: int) -> Array:
        return None if position in self._layer.traits.shape_only else io.read(io.bottom[position].data, self.plain)

    def forward(self, io: Operands) -> list[Launch]:
        if not any(value.count for value in io.top) and (io.top or self._layer.traits.moves):
            return []
        bottom = [_BoundBlob(value, self._bottom_data(io, at)) for at, value in enumerate(io.bottom)]
        top = self._data(io.write, io.top)
        params = self._data(io.update if self._layer.traits.statistics == "updated" else io.read, io.params)
        state = self._data(io.write, io.saved if self.setting.backward else ())
        return [self._call(io, (params, state, self._data(io.update, io.carried)), self._layer.forward, bottom, top)]

    def backward(self, io: Operands) -> list[Launch]:
        traits = self._layer.traits
        reads_top, reads_bottom = (traits.backward_reads in (side, "both") for side in ("top", "bottom"))
        diffs = [io.write(v.diff, self.plain) if wanted else None for v, wanted in zip(io.bottom, io.propagate_down)]
        if not any(value.count for value in io.top):
            return [functools.partial(diff.fill, 0) for diff in diffs if diff is not None]
        top = [
            _BoundBlob(value, io.read(value.data, self.plain) if reads_top else None, io.read(value.diff, self.plain))
            for value in io.top[: traits.tops_with_gradient]
        ]
        bottom = [
            _BoundBlob(value, self._bottom_data(io, at) if reads_bottom else None, diffs[at], self._xp)
            for at, value in enumerate(io.bottom)
        ]
        params = [
            _BoundBlob(value, io.read(value.data, self.plain), io.gradient(index, self.plain), self._xp)
            for index, value in enumerate(io.params)
        ]
        state = self._data(io.read, io.saved)
        return [self._call(io, (params, state, ()), self._layer.backward, top, io.propagate_down, bottom)]

    def _call(self, io: Operands, own: Sequence[Blobs], method: Callable[..., None], *arguments: Any) -> Launch:
        layer, xp, (params, saved, carried) = self._layer, self._xp, own
        bound = BlobVec(self.element)
        bound += params

        def launch() -> None:
            layer.xp, layer.learns, layer.bound_blobs = xp, io.learns, bound
            layer.saved, layer.carried = saved, carried
            try:
                with np.errstate(all="ignore"):  # infinities and NaN show in the results, as on every other engine
                    method(*arguments)
            finally:
                layer.xp, layer.bound_blobs, layer.saved, layer.carried = np, None, (), ()

        return launch
