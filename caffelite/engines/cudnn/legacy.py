"""Activations, pooling and LRN on cuDNN's descriptor API. Our own kernels are faster, so these run only when named."""

import ctypes
from collections.abc import Callable
from typing import Any

from ... import ops
from ...devices import cuda
from ...devices.formats import FLOAT64, Array, Shape
from ...devices.launch import Launch
from ...devices.libraries import Resource, cudnn
from ..kernel import Operands, Setting, TunedKernel, Unsupported
from .handle import MOST_ELEMENTS, handle_on_stream, tensor_4d

_PROPAGATE_NAN = 1
_ACTIVATIONS = {"Sigmoid": 0, "ReLU": 1, "TanH": 2}
_MAX, _AVERAGE_WITH_PADDING, _AVERAGE_WITHOUT_PADDING = 0, 1, 2
_ACROSS_CHANNELS = 0

Described = tuple[Resource, Array]


class _LegacyKernel(TunedKernel):
    by_default = False

    def _settings(self, kind: str, setter: Callable[..., int], *values: Any) -> Resource:
        create, destroy = (getattr(cudnn(), f"cudnn{verb}{kind}Descriptor") for verb in ("Create", "Destroy"))
        descriptor = Resource(create, destroy)
        setter(descriptor, *values)
        return descriptor

    def _tensor(self, shape: Shape) -> Resource:
        return tensor_4d(self.element, shape, self.channels_last)

    def _call(self, function: Callable[..., int], settings: tuple[Any, ...], *tensors: Described) -> Launch:
        """The last tensor is the result."""
        scalar = ctypes.c_double if self.element is FLOAT64 else ctypes.c_float
        items = [item for descriptor, array in tensors for item in (descriptor, cuda.address(array))]
        arguments = *settings, ctypes.pointer(scalar(1)), *items[:-2], ctypes.pointer(scalar(0)), *items[-2:]
        return lambda: function(handle_on_stream(), *arguments)


class ActivationKernel(_LegacyKernel):
    op: ops.Pointwise

    def __init__(self, op: ops.Pointwise, setting: Setting) -> None:
        super().__init__(op, setting)
        if op.slope or op.function not in _ACTIVATIONS:
            raise Unsupported("it has only the plain ReLU, TanH and Sigmoid")
        setter = cudnn().cudnnSetActivationDescriptor
        self._function = self._settings("Activation", setter, _ACTIVATIONS[op.function], _PROPAGATE_NAN, 0.0)

    def _pieces(self, io: Operands, function: Callable[..., int], *arrays: Array) -> list[Launch]:
        count, step, launches = io.top[0].count, MOST_ELEMENTS // 8 * 8, []
        for first in range(0, count, step):
            shape = tensor_4d(self.element, (1, 1, 1, min(step, count - first)))
            launches.append(self._call(function, (self._function,), *((shape, array[first:]) for array in arrays)))
        return launches

    def forward(self, io: Operands) -> list[Launch]:
        format = self.activation(io.bottom[0])
        x, y = io.read(io.bottom[0].data, format), io.write(io.top[0].data, format)
        return self._pieces(io, cudnn().cudnnActivationForward, x, y)

    def backward(self, io: Operands) -> list[Launch]:
        format = self.activation(io.bottom[0])
        y, dy = io.read(io.top[0].data, format), io.read(io.top[0].diff, format)
        # cuDNN asks for x too, but uses only its sign, which is y's.
        return self._pieces(io, cudnn().cudnnActivationBackward, y, dy, y, io.write(io.bottom[0].diff, format))


class PoolKernel(_LegacyKernel):
    op: ops.Pool

    def __init__(self, op: ops.Pool, setting: Setting) -> None:
        super().__init__(op, setting)
        window = op.window
        last_starts = [(size - 1) * step - pad for size, step, pad in zip(window.output, window.stride, window.pad)]
        axes = list(zip(last_starts, window.kernel, window.input, window.pad))
        if any(start >= size or kernel > size + 2 * pad for start, kernel, size, pad in axes):
            raise Unsupported("a window lies outside the image, or is larger than it")
        if op.method == "MAX" and setting.backward:
            raise Unsupported("its MAX gradient needs blobs that in-place layers may overwrite; Caffe avoids it too")
        if op.method == "AVE" and any(window.pad) and any(start + k > size + pad for start, k, size, pad in axes):
            raise Unsupported("it divides a window that hangs over the padding by another area than Caffe does")
        mode = _MAX if op.method == "MAX" else _AVERAGE_WITH_PADDING if any(window.pad) else _AVERAGE_WITHOUT_PADDING
        geometry = *window.kernel, *window.pad, *window.stride
        self._pool = self._settings("Pooling", cudnn().cudnnSetPooling2dDescriptor, mode, _PROPAGATE_NAN, *geometry)
        self._input, self._output = (self._tensor((*op.planes, *sizes)) for sizes in (window.input, window.output))

    def forward(self, io: Operands) -> list[Launch]:
        x = io.read(io.bottom[0].data, self.activation(io.bottom[0]))
        y = io.write(io.top[0].data, self.activation(io.top[0]))
        return [self._call(cudnn().cudnnPoolingForward, (self._pool,), (self._input, x), (self._output, y))]

    def backward(self, io: Operands) -> list[Launch]:
        dy = self._output, io.read(io.top[0].diff, self.activation(io.top[0]))
        dx = self._input, io.write(io.bottom[0].diff, self.activation(io.bottom[0]))
        return [self._call(cudnn().cudnnPoolingBackward, (self._pool,), dy, dy, dx, dx)]  # an average reads no y or x


class LRNKernel(_LegacyKernel):
    op: ops.LRN

    def __init__(self, op: ops.LRN, setting: Setting) -> None:
        super().__init__(op, setting)
        if not (op.size <= 16 and op.k >= 1e-5 and op.beta >= 0.01):
            raise Unsupported("it needs local_size up to 16, k from 1e-5 and beta from 0.01")
        if self.element.name == "bfloat16":
            raise Unsupported("its LRN takes no bfloat16")
        self.channels_last = False
        self._lrn = self._settings("LRN", cudnn().cudnnSetLRNDescriptor, op.size, op.alpha, op.beta, op.k)
        self._shape = self._tensor(op.shape)

    def _across(self, function: Callable[..., int], *arrays: Array) -> Launch:
        return self._call(function, (self._lrn, _ACROSS_CHANNELS), *((self._shape, array) for array in arrays))

    def forward(self, io: Operands) -> list[Launch]:
        x, y = io.read(io.bottom[0].data, self.plain), io.write(io.top[0].data, self.plain)
        return [self._across(cudnn().cudnnLRNCrossChannelForward, x, y)]

    def backward(self, io: Operands) -> list[Launch]:
        x, dy = io.read(io.bottom[0].data, self.plain), io.read(io.top[0].diff, self.plain)
        y, dx = io.scratch(io.top[0].count, self.element.storage), io.write(io.bottom[0].diff, self.plain)
        return [  # a later layer may have overwritten the top
            self._across(cudnn().cudnnLRNCrossChannelForward, x, y),
            self._across(cudnn().cudnnLRNCrossChannelBackward, y, dy, x, dx),
        ]
