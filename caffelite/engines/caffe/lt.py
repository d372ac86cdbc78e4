"""Matrix products on cuBLASLt, which suggests several ways to do each, and can add a bias and apply a ReLU."""

import ctypes
import functools
import itertools
from ctypes import c_int, c_int64, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

from ...devices import cuda
from ...devices.formats import FLOAT64, Array, Element
from ...devices.launch import Launch
from ...devices.libraries import Resource, StatusError, cublaslt
from ..kernel import Operands
from .gemm import DATA_TYPES, compute_type

_TRANSPOSE_A, _TRANSPOSE_B, _EPILOGUE, _BIAS_POINTER = 3, 4, 7, 8
NO_EPILOGUE, RELU, BIAS = 1, 2, 4
_BATCH_COUNT, _BATCH_STRIDE = 5, 6
_MOST_WORKSPACE, _REDUCTIONS, _WIDE_REDUCTIONS = 1, 3, 2
_ALIGNMENTS, _PACK_BYTES = ((5,), (6,), (7, 8)), 16  # the preferences for A, for B, and for C and D
_WORKSPACE_BYTES = 32 << 20
_ALGORITHMS_TRIED = 6
_ALIGNED = 256  # stands for an address while there is none


class _Suggestion(ctypes.Structure):
    _fields_ = (("algorithm", c_uint64 * 8), ("workspace", ctypes.c_size_t), ("rest", c_int * 6))


class Product(NamedTuple):
    """D = op(A) op(B), of m x k by k x n, in cuBLAS's column-major terms."""

    m: int
    n: int
    k: int
    transposes_a: bool
    transposes_b: bool
    element: Element
    result: Element
    tf32: bool
    gaps: tuple[int, int, int] = (0, 0, 0)  # after each column of A, B and D
    epilogue: int = NO_EPILOGUE
    batch: int = 1  # of such products, whose matrices lie one after another


@functools.cache
def _handle() -> Resource:
    cuda.activate()
    return Resource(cublaslt().cublasLtCreate, cublaslt().cublasLtDestroy)


def _set(setter: Any, target: Resource, attribute: int, value: Any) -> None:
    setter(target, attribute, ctypes.byref(value), ctypes.sizeof(value))


def _layout(element: Element, shape: tuple[int, int], gap: int, batch: int) -> Resource:
    library, (rows, columns) = cublaslt(), shape
    create, destroy = library.cublasLtMatrixLayoutCreate, library.cublasLtMatrixLayoutDestroy
    layout = Resource(create, destroy, after=(DATA_TYPES[element.name], rows, columns, rows + gap))
    if batch > 1:
        _set(library.cublasLtMatrixLayoutSetAttribute, layout, _BATCH_COUNT, c_int(batch))
        _set(library.cublasLtMatrixLayoutSetAttribute, layout, _BATCH_STRIDE, c_int64((rows + gap) * columns))
    return layout


def _describe(product: Product, bias: int) -> tuple[Resource, ...]:
    """The operation, and the layouts of A, B and D."""
    library, (m, n, k) = cublaslt(), product[:3]
    types = compute_type(product.element, product.tf32), DATA_TYPES[product.element.wide.name]
    operation = Resource(library.cublasLtMatmulDescCreate, library.cublasLtMatmulDescDestroy, after=types)
    settings = {
        _TRANSPOSE_A: c_int(product.transposes_a),
        _TRANSPOSE_B: c_int(product.transposes_b),
        _EPILOGUE: c_uint32(product.epilogue),
    }
    for attribute, value in (settings | ({_BIAS_POINTER: c_void_p(bias)} if product.epilogue & BIAS else {})).items():
        _set(library.cublasLtMatmulDescSetAttribute, operation, attribute, value)
    shapes = (k, m) if product.transposes_a else (m, k), (n, k) if product.transposes_b else (k, n), (m, n)
    elements = product.element, product.element, product.result
    return operation, *(_layout(*each, product.batch) for each in zip(elements, shapes, product.gaps))


@functools.lru_cache(maxsize=4096)
def _suggestions(product: Product) -> list[_Suggestion]:
    library, found, room = cublaslt(), c_int(), (_Suggestion * _ALGORITHMS_TRIED)()
    preference = Resource(library.cublasLtMatmulPreferenceCreate, library.cublasLtMatmulPreferenceDestroy)
    _set(library.cublasLtMatmulPreferenceSetAttribute, preference, _MOST_WORKSPACE, c_uint64(_WORKSPACE_BYTES))
    _set(library.cublasLtMatmulPreferenceSetAttribute, preference, _REDUCTIONS, c_uint32(_WIDE_REDUCTIONS))
    for attribute in itertools.chain(*itertools.compress(_ALIGNMENTS, product.gaps)):
        _set(library.cublasLtMatmulPreferenceSetAttribute, preference, attribute, c_uint32(_PACK_BYTES))
    try:
        operation, a, b, d = _describe(product, _ALIGNED)
        library.cublasLtMatmulAlgoGetHeuristic(
            _handle(), operation, a, b, d, d, preference, len(room), room, ctypes.byref(found)
        )
    except StatusError:
        return []
    return list(room)[: found.value]


class Way(NamedTuple):
    product: Product
    suggestion: _Suggestion

    def bind(self, io: Operands, a: Array, b: Array, d: Array, c: Array = None, bias: Array = None) -> Launch:
        """D = A B + C, where C may be D."""
        operation, of_a, of_b, of_d = _describe(self.product, 0 if bias is None else cuda.address(bias))
        scalar, room = ctypes.c_double if self.product.element is FLOAT64 else ctypes.c_float, self.suggestion.workspace
        one, beta = (ctypes.pointer(scalar(value)) for value in (1, c is not None))
        inputs = cuda.address(a), of_a, cuda.address(b), of_b, beta, cuda.address(d if c is None else c), of_d
        rest = cuda.address(d), of_d, ctypes.byref(self.suggestion), cuda.address(io.scratch(room)), room
        multiply, handle = cublaslt().cublasLtMatmul, _handle()
        return lambda: multiply(handle, operation, one, *inputs, *rest, cuda.stream())


def ways(product: Product) -> list[Way]:
    """The most promising first."""
    return [Way(product, suggestion) for suggestion in _suggestions(product)]
