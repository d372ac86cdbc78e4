"""cudnnSoftmaxForward and cudnnSoftmaxBackward."""

import ctypes
from collections.abc import Callable

from ... import ops
from ...devices import cuda
from ...devices.formats import FLOAT64, Array
from ...devices.launch import Launch
from ...devices.libraries import cudnn
from ..kernel import AxisKernel, Operands, Setting, Unsupported
from .handle import MOST_ELEMENTS, handle_on_stream, tensor_4d

INSTANCE, CHANNEL = 0, 1
_ALGORITHMS = {"FAST": 0, "ACCURATE": 1, "LOG": 2}


class SoftmaxKernel(AxisKernel):
    op: ops.Softmax

    def __init__(self, op: ops.Softmax, setting: Setting) -> None:
        super().__init__(op, setting)
        if self.extent.channels * self.extent.inner > MOST_ELEMENTS:
            raise Unsupported(f"one outer slice has more than {MOST_ELEMENTS} elements")
        # A kernel is made anew for every shape, so the mode follows each reshape.
        self.mode = INSTANCE if self.extent.inner == 1 else CHANNEL
        self.note = f"{op.algorithm}, {'INSTANCE' if self.mode == INSTANCE else 'CHANNEL'} mode"

    def forward(self, io: Operands) -> list[Launch]:
        x, y = io.read(io.bottom[0].data, self.format), io.write(io.top[0].data, self.format)
        return self._bind(cudnn().cudnnSoftmaxForward, x, y)

    def backward(self, io: Operands) -> list[Launch]:
        y, dy = io.read(io.top[0].data, self.format), io.read(io.top[0].diff, self.format)
        return self._bind(cudnn().cudnnSoftmaxBackward, y, dy, io.write(io.bottom[0].diff, self.format))

    def _bind(self, function: Callable[..., int], *arrays: Array) -> list[Launch]:
        """A blob that is too large for one descriptor is split along its outer axis."""
        outer, channels, inner = self.extent
        step = MOST_ELEMENTS // (channels * inner)
        step -= step % 8 if step > 8 else 0  # keeps each piece's address aligned
        return [
            self._bind_piece(function, min(step, outer - first), [a[first * channels * inner :] for a in arrays])
            for first in range(0, outer, step)
        ]

    def _bind_piece(self, function: Callable[..., int], outer: int, arrays: list[Array]) -> Launch:
        shape = tensor_4d(self.element, (outer, *self.extent[1:], 1))
        scalar = ctypes.c_double if self.element is FLOAT64 else ctypes.c_float
        one, zero = ctypes.pointer(scalar(1)), ctypes.pointer(scalar(0))
        tensors = [item for array in arrays for item in (shape, cuda.address(array))]
        arguments = _ALGORITHMS[self.op.algorithm], self.mode, one, *tensors[:-2], zero, *tensors[-2:]

        def launch() -> None:
            function(handle_on_stream(), *arguments)

        return launch
