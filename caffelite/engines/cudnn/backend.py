"""cuDNN's graph API: descriptors and their attributes. Numbers are cudnn_graph.h's."""

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import c_bool, c_double, c_float, c_int, c_int64, c_void_p
from enum import IntEnum
from typing import Any

from ...devices.formats import Element
from ...devices.libraries import Resource, cudnn
from .handle import DATA_TYPES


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
    MATMUL = 18
    MATMUL_OPERATION = 19
    REDUCTION = 21
    REDUCTION_OPERATION = 22
    RESHAPE_OPERATION = 31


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
    REDUCTION_OPERATOR = 18
    BEHAVIOUR_NOTE = 19


class Attribute(IntEnum):
    POINTWISE_MODE = 0
    POINTWISE_PRECISION = 1
    POINTWISE_NAN = 2
    POINTWISE_AXIS = 9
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
    OPERATION_CONDITION = 758
    GRAPH_HANDLE = 800
    GRAPH_OPERATIONS = 801
    TENSOR_ALIGNMENT = 900
    TENSOR_DATA_TYPE = 901
    TENSOR_DIMENSIONS = 902
    TENSOR_STRIDES = 903
    TENSOR_ID = 906
    TENSOR_IS_VIRTUAL = 907
    TENSOR_IS_BY_VALUE = 908
    PACK_IDS = 1000
    PACK_POINTERS = 1001
    PACK_WORKSPACE = 1003
    ENGINE_NUMERICAL_NOTES = 1303
    ENGINE_BEHAVIOUR_NOTES = 1305
    MATMUL_PRECISION = 1500
    MATMUL_A = 1520  # then B, C and the product's settings
    REDUCTION_OPERATOR = 1600
    REDUCTION_PRECISION = 1601
    REDUCTION_X = 1610  # then Y and the reduction's settings
    RESHAPE_X = 2200  # then Y


_C_TYPES: dict[Type, Any] = {Type.BOOLEAN: c_bool, Type.INT64: c_int64, Type.FLOAT: c_float, Type.DOUBLE: c_double}
_C_TYPES |= dict.fromkeys((Type.HANDLE, Type.POINTER, Type.DESCRIPTOR), c_void_p)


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
    name: str, element: Element, shape: Sequence[int], channels_last: bool, virtual: bool = False, gap: int = 0
) -> Descriptor:
    """`name` is the one letter by which `ExecutionPlan.bind` knows it. A `gap` of other channels follows its own."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed([0, *range(2, len(shape)), 1] if channels_last else range(len(shape))):
        strides[axis], stride = stride, stride * (shape[axis] + gap * (axis == 1))
    return strided_tensor(ord(name), DATA_TYPES[element.name], shape, strides, virtual)


def strided_tensor(
    number: int, data_type: int, shape: Sequence[int], strides: Sequence[int], virtual: bool, on_host: bool = False
) -> Descriptor:
    attributes: Attributes = {
        Attribute.TENSOR_DATA_TYPE: (Type.DATA_TYPE, data_type),
        Attribute.TENSOR_DIMENSIONS: (Type.INT64, *shape),
        Attribute.TENSOR_STRIDES: (Type.INT64, *strides),
        Attribute.TENSOR_ID: (Type.INT64, number),
        Attribute.TENSOR_ALIGNMENT: (Type.INT64, 16),
        Attribute.TENSOR_IS_VIRTUAL: (Type.BOOLEAN, virtual),
        Attribute.TENSOR_IS_BY_VALUE: (Type.BOOLEAN, on_host),
    }
    return Descriptor(Kind.TENSOR, attributes)
