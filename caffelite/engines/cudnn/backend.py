"""cuDNN's graph API: descriptors, the search for an execution plan, and running one. Numbers are cudnn_graph.h's."""

import ctypes
import itertools
from collections.abc import Iterator, Mapping, Sequence
from ctypes import c_bool, c_double, c_float, c_int, c_int64, c_void_p
from enum import IntEnum
from typing import Any

from ...devices import cuda
from ...devices.formats import Array, Element
from ...devices.launch import Launch
from ...devices.libraries import Resource, StatusError, cudnn
from ..kernel import Operands, Unsupported
from .handle import DATA_TYPES, handle, handle_on_stream


class Kind(IntEnum):
    POINTWISE = 0
    CONVOLUTION = 1
    ENGINE = 2
    ENGINE_CONFIG = 3
    HEURISTICS = 4
    EXECUTION_PLAN = 5
    CONVOLUTION_FORWARD = 10
    CONVOLUTION_BACKWARD_FILTER = 11
    CONVOLUTION_BACKWARD_DATA = 12
    POINTWISE_OPERATION = 13
    OPERATION_GRAPH = 15
    VARIANT_PACK = 16
    TENSOR = 17


class Type(IntEnum):
    HANDLE = 0
    DATA_TYPE = 1
    BOOLEAN = 2
    INT64 = 3
    FLOAT = 4
    DOUBLE = 5
    POINTER = 6
    CONVOLUTION_MODE = 7
    HEURISTICS_MODE = 8
    NAN_PROPAGATION = 10
    NUMERICAL_NOTE = 11
    POINTWISE_MODE = 14
    DESCRIPTOR = 15
    BEHAVIOUR_NOTE = 19


class Attribute(IntEnum):
    POINTWISE_MODE = 0
    POINTWISE_PRECISION = 1
    POINTWISE_NAN = 2
    CONVOLUTION_COMPUTE_TYPE = 100
    CONVOLUTION_MODE = 101
    CONVOLUTION_DILATIONS = 102
    CONVOLUTION_STRIDES = 103
    CONVOLUTION_POST_PADDINGS = 104
    CONVOLUTION_PRE_PADDINGS = 105
    CONVOLUTION_SPATIAL_DIMS = 106
    HEURISTICS_MODE = 200
    HEURISTICS_GRAPH = 201
    HEURISTICS_RESULTS = 202
    CONFIG_ENGINE = 300
    PLAN_HANDLE = 400
    PLAN_CONFIG = 401
    PLAN_WORKSPACE_SIZE = 402
    OPERATION_FUNCTION = 750
    OPERATION_X = 751
    OPERATION_OTHER = 752
    OPERATION_Y = 753
    GRAPH_HANDLE = 800
    GRAPH_OPERATIONS = 801
    TENSOR_ALIGNMENT = 900
    TENSOR_DATA_TYPE = 901
    TENSOR_DIMENSIONS = 902
    TENSOR_STRIDES = 903
    TENSOR_ID = 906
    TENSOR_IS_VIRTUAL = 907
    PACK_IDS = 1000
    PACK_POINTERS = 1001
    PACK_WORKSPACE = 1003
    ENGINE_NUMERICAL_NOTES = 1303
    ENGINE_BEHAVIOUR_NOTES = 1305


_C_TYPES: dict[Type, Any] = {Type.BOOLEAN: c_bool, Type.INT64: c_int64, Type.FLOAT: c_float, Type.DOUBLE: c_double}
_C_TYPES |= dict.fromkeys((Type.HANDLE, Type.POINTER, Type.DESCRIPTOR), c_void_p)

_HEURISTICS_MODES = 3, 2  # A, then the fallback list
_CONFIGS_TRIED = 64
_MOST_NOTES = 32
_MOST_WORKSPACE = 1 << 29
TENSOR_CORE, _NARROWED_INPUTS, _NARROW_REDUCTION, _FFT, NONDETERMINISTIC = range(5)
WINOGRAD = 5, 6, 7, 8  # the transform, and its three sizes of tile
_RUNTIME_COMPILATION = 0

Attributes = Mapping[int, tuple[Any, ...]]  # each value is (Type, *items)


class Descriptor(Resource):
    def __init__(self, kind: Kind, attributes: Attributes | None = None) -> None:
        """Without attributes it is left empty, for cuDNN to fill."""
        library = cudnn()
        super().__init__(library.cudnnBackendCreateDescriptor, library.cudnnBackendDestroyDescriptor, kind)
        self._attributes = attributes  # cuDNN may go on using the descriptors in here
        for name, (type, *items) in (attributes or {}).items():
            library.cudnnBackendSetAttribute(self, name, type, len(items), _c_array(type, items))
        if attributes:
            library.cudnnBackendFinalize(self)

    def get(self, name: Attribute, type: Type, room: Sequence[Any]) -> list[Any]:
        """`room` has one item for each result that may come: zeros, or empty descriptors."""
        found, array = c_int64(), _c_array(type, room)
        cudnn().cudnnBackendGetAttribute(self, name, type, len(room), ctypes.byref(found), array)
        return list(room if type is Type.DESCRIPTOR else array)[: found.value]


def _c_array(type: Type, items: Sequence[Any]) -> Any:
    values = [item.address if isinstance(item, Resource) else item for item in items]
    return (_C_TYPES.get(type, c_int) * len(values))(*values)


def tensor(
    name: str, element: Element, shape: Sequence[int], channels_last: bool, virtual: bool = False, of_groups: int = 1
) -> Descriptor:
    """`name` is the one letter by which `ExecutionPlan.bind` knows it. It may be one of several groups of channels."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed([0, *range(2, len(shape)), 1] if channels_last else range(len(shape))):
        strides[axis], stride = stride, stride * shape[axis] * (of_groups if axis == 1 else 1)
    attributes: Attributes = {
        Attribute.TENSOR_DATA_TYPE: (Type.DATA_TYPE, DATA_TYPES[element.name]),
        Attribute.TENSOR_DIMENSIONS: (Type.INT64, *shape),
        Attribute.TENSOR_STRIDES: (Type.INT64, *strides),
        Attribute.TENSOR_ID: (Type.INT64, ord(name)),
        Attribute.TENSOR_ALIGNMENT: (Type.INT64, 16),
        Attribute.TENSOR_IS_VIRTUAL: (Type.BOOLEAN, virtual),
    }
    return Descriptor(Kind.TENSOR, attributes)


class OperationGraph:
    """The engines that cuDNN suggests for some operations, among those that keep the precision asked for."""

    def __init__(self, operations: Sequence[Descriptor], refused_notes: set[int], may_compile: bool) -> None:
        refused = refused_notes | {_NARROWED_INPUTS, _NARROW_REDUCTION, _FFT}
        attributes: Attributes = {
            Attribute.GRAPH_HANDLE: (Type.HANDLE, handle()),
            Attribute.GRAPH_OPERATIONS: (Type.DESCRIPTOR, *operations),
        }
        self._suggested = _suggestions(Descriptor(Kind.OPERATION_GRAPH, attributes), refused, may_compile)
        self._configs: list[Descriptor] = []
        self._plans: dict[int, ExecutionPlan] = {}

    def plan(self, number: int) -> "ExecutionPlan":
        self._configs += itertools.islice(self._suggested, max(number + 1 - len(self._configs), 0))
        if number >= len(self._configs):
            raise Unsupported("cuDNN offers no more engines")
        if number not in self._plans:
            self._plans[number] = ExecutionPlan(self._configs[number])
        return self._plans[number]


class ExecutionPlan:
    def __init__(self, config: Descriptor) -> None:
        attributes: Attributes = {
            Attribute.PLAN_HANDLE: (Type.HANDLE, handle()),
            Attribute.PLAN_CONFIG: (Type.DESCRIPTOR, config),
        }
        try:
            self._plan = Descriptor(Kind.EXECUTION_PLAN, attributes)
        except StatusError as error:  # a suggestion is no promise
            raise Unsupported(str(error)) from None
        self._workspace_size: int = self._plan.get(Attribute.PLAN_WORKSPACE_SIZE, Type.INT64, [0])[0]
        if self._workspace_size > _MOST_WORKSPACE:
            raise Unsupported("it needs too much workspace")

    def bind(self, io: Operands, **arrays: Array) -> Launch:
        pack = Descriptor(
            Kind.VARIANT_PACK,
            {
                Attribute.PACK_IDS: (Type.INT64, *map(ord, arrays)),
                Attribute.PACK_POINTERS: (Type.POINTER, *map(cuda.address, arrays.values())),
                Attribute.PACK_WORKSPACE: (Type.POINTER, cuda.address(io.scratch(self._workspace_size))),
            },
        )

        def launch() -> None:
            cudnn().cudnnBackendExecute(handle_on_stream(), self._plan, pack)

        return launch


def _suggestions(graph: Descriptor, refused_notes: set[int], may_compile: bool) -> Iterator[Descriptor]:
    """Best first. An engine that must be compiled takes about a second in every process, so it is a last resort."""
    to_compile, found = [], False
    for mode in _HEURISTICS_MODES:
        if found:
            return
        attributes: Attributes = {
            Attribute.HEURISTICS_GRAPH: (Type.DESCRIPTOR, graph),
            Attribute.HEURISTICS_MODE: (Type.HEURISTICS_MODE, mode),
        }
        try:
            heuristics = Descriptor(Kind.HEURISTICS, attributes)
            room = [Descriptor(Kind.ENGINE_CONFIG) for _ in range(_CONFIGS_TRIED)]
            configs = heuristics.get(Attribute.HEURISTICS_RESULTS, Type.DESCRIPTOR, room)
        except StatusError:
            continue
        for config in configs:
            (engine,) = config.get(Attribute.CONFIG_ENGINE, Type.DESCRIPTOR, [Descriptor(Kind.ENGINE)])
            if refused_notes.intersection(
                engine.get(Attribute.ENGINE_NUMERICAL_NOTES, Type.NUMERICAL_NOTE, [0] * _MOST_NOTES)
            ):
                continue
            if _RUNTIME_COMPILATION in engine.get(
                Attribute.ENGINE_BEHAVIOUR_NOTES, Type.BEHAVIOUR_NOTE, [0] * _MOST_NOTES
            ):
                to_compile.append(config)
            else:
                found = True
                yield config
    if may_compile and not found:
        yield from to_compile
