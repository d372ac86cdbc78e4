"""InnerProduct and 1 x 1 convolution on cuBLASLt, which adds the bias and a residual and applies a ReLU itself."""

import ctypes
import functools
import itertools
import math
from collections.abc import Iterator
from ctypes import c_int, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

from ... import ops
from ...devices import cuda
from ...devices.formats import FLOAT64, Array, Element
from ...devices.launch import Launch
from ...devices.libraries import Resource, StatusError, cublaslt
from ..kernel import Operands, Setting, Unsupported
from .gemm import DATA_TYPES, check_product, compute_type
from .head import Arrays, Candidate, Direction, HeadKernel, Method, as_convolution

_TRANSPOSE_A, _TRANSPOSE_B, _EPILOGUE, _BIAS_POINTER = 3, 4, 7, 8
_NO_EPILOGUE, _RELU, _BIAS = 1, 2, 4
_MOST_WORKSPACE, _REDUCTIONS, _WIDE_REDUCTIONS = 1, 3, 2
_ALIGNMENTS, _PACK_BYTES = ((5,), (6,), (7, 8)), 16  # the preferences for A, for B, and for C and D
_WORKSPACE_BYTES = 32 << 20
_ALGORITHMS_TRIED = 6
_ALIGNED = 256  # stands for an address while there is none


class _Suggestion(ctypes.Structure):
    _fields_ = (("algorithm", c_uint64 * 8), ("workspace", ctypes.c_size_t), ("rest", c_int * 6))


class _Product(NamedTuple):
    """D = op(A) op(B), of m x k by k x n, in cuBLAS's column-major terms."""

    m: int
    n: int
    k: int
    transposes_a: bool
    transposes_b: bool
    element: Element
    result: Element
    tf32: bool
    gaps: tuple[int, int, int]  # after each column of A, B and D
    epilogue: int = _NO_EPILOGUE


@functools.cache
def _handle() -> Resource:
    cuda.activate()
    return Resource(cublaslt().cublasLtCreate, cublaslt().cublasLtDestroy)


def _set(setter: Any, target: Resource, attribute: int, value: Any) -> None:
    setter(target, attribute, ctypes.byref(value), ctypes.sizeof(value))


def _describe(product: _Product, bias: int) -> tuple[Resource, ...]:
    """The operation, and the layouts of A, B and D."""
    library, (m, n, k) = cublaslt(), product[:3]
    types = compute_type(product.element, product.tf32), DATA_TYPES[product.element.wide.name]
    operation = Resource(library.cublasLtMatmulDescCreate, library.cublasLtMatmulDescDestroy, after=types)
    settings = {
        _TRANSPOSE_A: c_int(product.transposes_a),
        _TRANSPOSE_B: c_int(product.transposes_b),
        _EPILOGUE: c_uint32(product.epilogue),
    }
    for attribute, value in (settings | ({_BIAS_POINTER: c_void_p(bias)} if product.epilogue & _BIAS else {})).items():
        _set(library.cublasLtMatmulDescSetAttribute, operation, attribute, value)
    shapes = (k, m) if product.transposes_a else (m, k), (n, k) if product.transposes_b else (k, n), (m, n)
    elements = product.element, product.element, product.result
    create, destroy = library.cublasLtMatrixLayoutCreate, library.cublasLtMatrixLayoutDestroy
    return operation, *(
        Resource(create, destroy, after=(DATA_TYPES[element.name], rows, columns, rows + gap))
        for element, (rows, columns), gap in zip(elements, shapes, product.gaps)
    )


@functools.lru_cache(maxsize=4096)
def _suggestions(product: _Product) -> list[_Suggestion]:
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


def _bind(
    io: Operands, product: _Product, way: _Suggestion, a: Array, b: Array, c: Array, d: Array, bias: Array
) -> Launch:
    """D = A B + C, where C may be None or D."""
    operation, of_a, of_b, of_d = _describe(product, 0 if bias is None else cuda.address(bias))
    scalar = ctypes.c_double if product.element is FLOAT64 else ctypes.c_float
    one, beta = (ctypes.pointer(scalar(value)) for value in (1, c is not None))
    inputs = cuda.address(a), of_a, cuda.address(b), of_b, beta, cuda.address(d if c is None else c), of_d
    rest = cuda.address(d), of_d, ctypes.byref(way), cuda.address(io.scratch(way.workspace)), way.workspace
    multiply, handle = cublaslt().cublasLtMatmul, _handle()
    return lambda: multiply(handle, operation, one, *inputs, *rest, cuda.stream())


class MatmulKernel(HeadKernel):
    def __init__(self, op: ops.Conv | ops.Gemm, setting: Setting) -> None:
        conv = as_convolution(op)
        window = conv.window
        if (
            conv.groups > 1
            or conv.transposed
            or window.input != window.output
            or set(window.kernel + window.stride) - {1}
        ):
            raise Unsupported("it has no kernel for this layer with these settings")
        self._rows = conv.batch * math.prod(window.input)
        check_product(setting.element, self._rows, conv.channels, conv.filters)
        # Elsewhere the layers around a convolution keep Caffe's layout, and a change each way would cost too much.
        self.by_default = not window.kernel or setting.tf32 or setting.element.size < 4
        super().__init__(op, setting, channels_last=bool(window.kernel))

    def _product(self, direction: Direction) -> _Product:
        rows, inputs, outputs, flipped = self._rows, self.conv.channels, self.conv.filters, self.op.transposed
        sizes = {
            "forward": (outputs, rows, inputs, not flipped, False),
            "data": (inputs, rows, outputs, flipped, False),
            "weights": (*((outputs, inputs) if flipped else (inputs, outputs)), rows, False, True),
        }[direction]
        gaps = {"forward": (0, self.gap_below, 0), "data": (0, 0, self.gap_below), "weights": (self.gap_below, 0, 0)}
        result = self.element.wide if direction == "weights" else self.element
        return _Product(*sizes, self.element, result, self.setting.tf32, gaps[direction])

    def _method(self, direction: Direction, product: _Product, way: _Suggestion) -> Method:
        def run(io: Operands, arrays: Arrays) -> list[Launch]:
            x, w, y = arrays[:3]
            a, b, c, d = {
                "forward": (w, x, None if product.epilogue == _NO_EPILOGUE else arrays.addend, y),
                "data": (w, y, None, x),
                "weights": (*((y, x) if self.op.transposed else (x, y)), w, w),
            }[direction]
            return [_bind(io, product, way, a, b, c, d, arrays.narrow_bias)]

        return self.with_epilogue(run) if direction == "forward" and product.epilogue == _NO_EPILOGUE else run

    def candidates(self, direction: Direction) -> Iterator[Candidate]:
        products = {"cuBLASLt": self._product(direction)}
        if direction == "forward" and self.libraries_can_fuse:
            epilogue = _BIAS | _RELU * bool(self.op.epilogue.activation)
            fused = products["cuBLASLt"]._replace(gaps=(0, self.gap_below, self.gap_above), epilogue=epilogue)
            products = {"cuBLASLt with its epilogue": fused} | products
        for name, product in products.items():
            for number, way in enumerate(_suggestions(product)):
                build = functools.partial(self._method, direction, product, way)
                yield Candidate(f"{name} #{number}", build, by_library=product.epilogue != _NO_EPILOGUE)
