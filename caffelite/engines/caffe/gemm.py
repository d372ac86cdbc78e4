"""Matrix products on cuBLAS. They go through ctypes because CuPy refuses cuBLAS calls during stream capture."""

import ctypes
import functools
from typing import NamedTuple

from ... import ops
from ...devices import cuda
from ...devices.formats import FLOAT64, Array, Element, Extent
from ...devices.launch import Launch
from ...devices.libraries import Resource, cublas
from ..kernel import Kernel, Operands, Setting, Unsupported
from .channels import Channels

_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_32F_FAST_TF32 = 68, 70, 77
_DEFAULT_ALGORITHM = -1
_NO_NARROW_REDUCTIONS = 16
_WORKSPACE_BYTES = 32 << 20  # what cuBLAS recommends for Hopper


@functools.cache
def _handle() -> Resource:
    cuda.activate()
    handle = Resource(cublas().cublasCreate_v2, cublas().cublasDestroy_v2)
    cublas().cublasSetMathMode(handle, _NO_NARROW_REDUCTIONS)
    return handle


class Matrix(NamedTuple):
    """A row-major matrix, or the transpose of one. `rows` and `columns` describe what is stored."""

    array: Array
    element: Element
    rows: int
    columns: int
    transposed: bool = False

    @property
    def T(self) -> "Matrix":
        return self._replace(transposed=not self.transposed)


class Products:
    """The matrix products of one step, which share a workspace."""

    def __init__(self, io: Operands, tf32: bool) -> None:
        self._workspace = cuda.address(io.scratch(_WORKSPACE_BYTES))
        self._tf32 = tf32

    def multiply(self, a: Matrix, b: Matrix, result: Matrix, *, add: bool = False) -> Launch:
        if result.transposed:
            return self.multiply(b.T, a.T, result.T, add=add)
        double = a.element is FLOAT64
        one, keep = (ctypes.pointer((ctypes.c_double if double else ctypes.c_float)(value)) for value in (1, add))
        compute = _COMPUTE_64F if double else _COMPUTE_32F_FAST_TF32 if self._tf32 else _COMPUTE_32F
        # cuBLAS is column-major, so to it this is result' = b' a'.
        first, second, third = ((cuda.address(m.array), _DATA_TYPES[m.element.name], m.columns) for m in (b, a, result))
        sizes = b.transposed, a.transposed, result.columns, result.rows, a.rows if a.transposed else a.columns
        library, handle, workspace = cublas(), _handle(), self._workspace

        def launch() -> None:
            library.cublasSetStream_v2(handle, cuda.stream())
            # Without one of ours, which setting the stream forgets, cuBLAS would allocate inside a graph.
            library.cublasSetWorkspace_v2(handle, workspace, _WORKSPACE_BYTES)
            library.cublasGemmEx(handle, *sizes, one, *first, *second, keep, *third, compute, _DEFAULT_ALGORITHM)

        return launch


class GemmKernel(Kernel):
    op: ops.Gemm

    def __init__(self, op: ops.Gemm, setting: Setting) -> None:
        super().__init__(op, setting)
        if max(op.rows, op.inputs, op.outputs) >= 2**31:
            raise Unsupported("cuBLAS takes 32-bit sizes")
        if self.element.name == "bfloat16" and cuda.chip().capability < (8, 0):
            raise Unsupported("this GPU has no bfloat16 matrix units")
        self.channels_last = False
        self._outputs = Channels(Extent(op.rows, op.outputs, 1), self.element)

    def weights(self, array: Array, element: Element) -> Matrix:
        """As (inputs, outputs)."""
        if self.op.transposed:
            return Matrix(array, element, self.op.inputs, self.op.outputs)
        return Matrix(array, element, self.op.outputs, self.op.inputs).T

    def _batch(self, array: Array, columns: int) -> Matrix:
        return Matrix(array, self.element, self.op.rows, columns)

    def forward(self, io: Operands) -> list[Launch]:
        x = self._batch(io.read(io.bottom[0].data, self.plain), self.op.inputs)
        weights = self.weights(io.read(io.params[0].data, self.plain), self.element)
        y = self._batch(io.write(io.top[0].data, self.plain), self.op.outputs)
        biases = [self._outputs.affine(y.array, y.array, bias=io.read(bias.data, self.wide)) for bias in io.params[1:]]
        return [Products(io, self.setting.tf32).multiply(x, weights, y), *biases]

    def backward(self, io: Operands) -> list[Launch]:
        products, dy = (
            Products(io, self.setting.tf32),
            self._batch(io.read(io.top[0].diff, self.plain), self.op.outputs),
        )
        launches = self._outputs.gradients(io, dy.array, io.gradient(1, self.wide))
        if (gradient := io.gradient(0, self.wide)) is not None:
            x = self._batch(io.read(io.bottom[0].data, self.plain), self.op.inputs)
            launches.append(products.multiply(x.T, dy, self.weights(gradient, self.element.wide), add=True))
        if io.propagate_down[0]:
            weights = self.weights(io.read(io.params[0].data, self.plain), self.element)
            dx = self._batch(io.write(io.bottom[0].diff, self.plain), self.op.inputs)
            launches.append(products.multiply(dy, weights.T, dx))
        return launches
