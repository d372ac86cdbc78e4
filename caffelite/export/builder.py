"""Writing ONNX nodes as expressions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..devices.formats import Array
from ..errors import ModelError
from ..layers.base import peek
from ..net.subnet import Names
from ..plan.node import Node

OPSET, IR_VERSION = 17, 8
FLOAT, DOUBLE, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.INT64
_END = 2**62
_SMALL = 16  # constants up to this size are stored once

Dims = tuple[int | None, ...]  # None: the size depends on the batch, the images' size or the data


class Unexportable(ModelError):
    """The message is the reason, to follow a layer's place."""


class Builder:
    def __init__(self, names: Names) -> None:
        self.names = names
        self.scope = ""  # the layer being converted, whose name new tensors carry
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, Array] = {}
        self._small: dict[tuple[Any, ...], str] = {}

    def constant(self, value: Any, dtype: Any = None) -> "Term":
        """Whole numbers are int64, and others float32."""
        array = np.asarray(value)
        array = array.astype(dtype or (np.int64 if array.dtype.kind in "iu" else np.float32), copy=False)
        key = (array.dtype, array.shape, array.tobytes()) if array.size <= _SMALL else ()
        name = self._small.get(key) or self.names.fresh(f"{self.scope}/constant")
        self.constants[name] = array
        if key:
            self._small[key] = name
        return Term(self, name)

    def several(self, count: int, kind: str, *inputs: Any, **attributes: Any) -> list["Term"]:
        names = [(given if isinstance(given, Term) else self.constant(given)).name for given in inputs]
        outputs = [self.names.fresh(f"{self.scope}/{kind}") for _ in range(count)]
        self.nodes.append(helper.make_node(kind, names, outputs, outputs[0], **attributes))
        return [Term(self, name) for name in outputs]

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> "Term":
        return self.several(1, kind, *inputs, **attributes)[0]

    def concat(self, parts: Sequence[Any], axis: int) -> "Term":
        return self.op("Concat", *parts, axis=axis)

    def full(self, shape: Any, value: float) -> "Term":
        return self.op("ConstantOfShape", shape, value=numpy_helper.from_array(np.array([value], np.float32)))

    def subgraph(self, inputs: int, body: Callable[..., Sequence["Term"]]) -> onnx.GraphProto:
        """Of float tensors. It may use those of the graph around it."""
        outer, self.nodes = self.nodes, []
        arguments = [Term(self, self.names.fresh(f"{self.scope}/argument")) for _ in range(inputs)]
        results = [result.op("Identity") for result in body(*arguments)]
        nodes, self.nodes = self.nodes, outer
        ends = ([helper.make_tensor_value_info(end.name, FLOAT, None) for end in side] for side in (arguments, results))
        return helper.make_graph(nodes, self.names.fresh(f"{self.scope}/body"), next(ends), next(ends))

    def add_constants(self, graph: onnx.GraphProto) -> None:
        for name, array in self.constants.items():
            graph.initializer.append(numpy_helper.from_array(array, name))


def _arithmetic(kind: str, reflected: bool = False) -> Callable[["Term", Any], "Term"]:
    def apply(self: "Term", other: Any) -> "Term":
        return self.builder.op(kind, other, self) if reflected else self.op(kind, other)

    return apply


@dataclass(frozen=True)
class Term:
    """An ONNX tensor in an expression. Other operands become constants, so a float tensor needs 1.0 and not 1."""

    builder: Builder
    name: str

    __array_ufunc__ = None  # NumPy leaves `array * tensor` to us
    __add__, __sub__, __mul__, __truediv__ = (_arithmetic(kind) for kind in ("Add", "Sub", "Mul", "Div"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_arithmetic(kind, True) for kind in ("Add", "Sub", "Mul", "Div"))
    __gt__, __ge__, __matmul__ = _arithmetic("Greater"), _arithmetic("GreaterOrEqual"), _arithmetic("MatMul")

    def op(self, kind: str, *others: Any, **attributes: Any) -> "Term":
        return self.builder.op(kind, self, *others, **attributes)

    def __neg__(self) -> "Term":
        return self.op("Neg")

    def affine(self, scale: float, shift: float = 0.0) -> "Term":
        scaled = self if scale == 1 else self * float(scale)
        return scaled + float(shift) if shift else scaled

    def cast(self, to: int = FLOAT) -> "Term":
        return self.op("Cast", to=to)

    def reshape(self, *dims: int | None) -> "Term":
        """0 copies a size. Of several unknown sizes, all but the last must keep their places."""
        last = max((at for at, size in enumerate(dims) if size is None), default=-1)
        sizes = [-1 if at == last else size or 0 for at, size in enumerate(dims)]
        return self.op("Reshape", np.array(sizes, np.int64))

    def transpose(self, *order: int) -> "Term":
        return self.op("Transpose", perm=order)

    def cut(self, axis: int, start: int, end: int | None = None) -> "Term":
        return self.op("Slice", [start], [_END if end is None else end], [axis])

    def expand(self, *axes: int) -> "Term":
        return self.op("Unsqueeze", list(axes)) if axes else self

    def take(self, indices: Any, axis: int = 0) -> "Term":
        return self.op("Gather", indices, axis=axis)

    def size(self, axis: int) -> "Term":
        """A vector of one number."""
        return self.op("Shape", start=axis, end=axis + 1)

    def sum(self, axes: Sequence[int], keepdims: bool = True) -> "Term":
        return self.op("ReduceSum", list(axes), keepdims=int(keepdims))

    def mean(self, axes: Sequence[int]) -> "Term":
        return self.op("ReduceMean", axes=list(axes))

    def zeros_like(self) -> "Term":
        return self.op("Shape").op("ConstantOfShape")


@dataclass(frozen=True)
class ExportStep:
    """What a converter is given: a layer, the tensors of its bottoms, and the shapes on both sides."""

    builder: Builder
    node: Node
    bottom: Sequence[Term]
    bottom_dims: Sequence[Dims]
    top_dims: Sequence[Dims]
    evaluate: Callable[[], Array]  # the first top, for a layer that reads only its bottoms' shapes

    @property
    def x(self) -> Term:
        return self.bottom[0]

    @property
    def rank(self) -> int:
        return len(self.bottom_dims[0])

    @property
    def settings(self) -> Any:
        assert self.node.array_layer
        return self.node.array_layer.settings

    @property
    def op(self) -> Any:
        return self.node.op()

    @property
    def weights(self) -> list[Array]:
        return [peek(blob) for blob in self.node.layer.blobs]

    def fixed(self, first: int, end: int | None = None, bottom: int = 0) -> list[int]:
        """Some of a bottom's sizes, which the exported layer is made for."""
        sizes = self.bottom_dims[bottom][first:end]
        if None in sizes:
            shown = ", ".join("?" if size is None else str(size) for size in self.bottom_dims[bottom])
            raise Unexportable(f"it needs fixed sizes where its bottom's, ({shown}), vary")
        return [size for size in sizes if size is not None]

    def as_top(self, y: Term) -> Term:
        return y.reshape(*self.top_dims[0])

    def aligned(self, values: Array, axis: int = 1) -> Array:
        """To broadcast over the first bottom from `axis` on."""
        return values.reshape(values.shape + (1,) * max(self.rank - axis - values.ndim, 0))


Converter = Callable[[ExportStep], Term | Sequence[Term]]
