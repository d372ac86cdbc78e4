"""Matrix products on cuBLAS. They go through ctypes because CuPy refuses cuBLAS calls during stream capture."""

import ctypes
import functools
from typing import NamedTuple

from ... import ops
from ...devices import cuda
from ...devices.formats import FLOAT64, Array, Element
from ...devices.launch import Launch
from ...devices.libraries import Resource, cublas
from ..kernel import Operands, Unsupported, check_matrix_units

DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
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


def compute_type(element: Element, tf32: bool) -> int:
    return _COMPUTE_64F if element is FLOAT64 else _COMPUTE_32F_FAST_TF32 if tf32 else _COMPUTE_32F


def check_product(element: Element, *sizes: int) -> None:
    if max(sizes) >= 2**31:
        raise Unsupported("cuBLAS takes 32-bit sizes")
    check_matrix_units(element)


class Matrix(NamedTuple):
    """A row-major matrix, or the transpose of one. `rows` and `columns` describe what is stored."""

    array: Array
    element: Element
    rows: int
    columns: int
    transposed: bool = False
    gap: int = 0  # after each row
    stride: int = 0  # from one matrix of a batch to the next

    @property
    def T(self) -> "Matrix":
        return self._replace(transposed=not self.transposed)


class Products:
    """The matrix products of one step, which share a workspace."""

    def __init__(self, io: Operands, tf32: bool) -> None:
        self._workspace = cuda.address(io.scratch(_WORKSPACE_BYTES))
        self._tf32 = tf32

    def multiply(self, a: Matrix, b: Matrix, result: Matrix, *, add: bool = False, batch: int = 1) -> Launch:
        if result.transposed:
            return self.multiply(b.T, a.T, result.T, add=add, batch=batch)
        double = a.element is FLOAT64
        one, keep = (ctypes.pointer((ctypes.c_double if double else ctypes.c_float)(value)) for value in (1, add))
        compute = compute_type(a.element, self._tf32)
        # cuBLAS is column-major, so to it this is result' = b' a'.
        first, second, third = (
            (cuda.address(m.array), DATA_TYPES[m.element.name], m.columns + m.gap, *[m.stride] * (batch > 1))
            for m in (b, a, result)
        )
        sizes = b.transposed, a.transposed, result.columns, result.rows, a.rows if a.transposed else a.columns
        library, handle, workspace = cublas(), _handle(), self._workspace
        function = library.cublasGemmStridedBatchedEx if batch > 1 else library.cublasGemmEx
        last = *[batch] * (batch > 1), compute, _DEFAULT_ALGORITHM

        def launch() -> None:
            library.cublasSetStream_v2(handle, cuda.stream())
            # Without one of ours, which setting the stream forgets, cuBLAS would allocate inside a graph.
            library.cublasSetWorkspace_v2(handle, workspace, _WORKSPACE_BYTES)
            function(handle, *sizes, one, *first, *second, keep, *third, *last)

        return launch


def weight_matrix(op: ops.Gemm, array: Array, element: Element) -> Matrix:
    """As (inputs, outputs)."""
    if op.transposed:
        return Matrix(array, element, op.inputs, op.outputs)
    return Matrix(array, element, op.outputs, op.inputs).T
