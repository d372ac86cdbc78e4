"""Convolution and its two gradients on cuDNN's graph API."""

import functools
import math

from ... import ops
from ...blob import Value
from ...devices.convert import converter
from ...devices.formats import FLOAT64, Array, Element, Extent, Format
from ...devices.launch import Launch
from ...devices.libraries import StatusError
from ..caffe.channels import Channels
from ..kernel import Kernel, Operands, Setting, Unsupported
from .backend import Attribute, Descriptor, ExecutionPlan, Kind, Type, tensor
from .handle import DATA_TYPES

_CROSS_CORRELATION = 1
_DATA_KINDS = Kind.CONVOLUTION_FORWARD, Kind.CONVOLUTION_BACKWARD_DATA

# Each operation's attributes are numbered in a row: alpha, beta, the convolution, then w, x and y or their diffs.
_FIRST_ATTRIBUTE = {
    Kind.CONVOLUTION_FORWARD: 700,
    Kind.CONVOLUTION_BACKWARD_DATA: 706,
    Kind.CONVOLUTION_BACKWARD_FILTER: 712,
}


@functools.lru_cache(maxsize=1024)
def _plan(kind: Kind, op: ops.Conv, element: Element, tensor_cores: bool) -> ExecutionPlan:
    window, added = op.window, max(0, 2 - len(op.window.kernel))  # cuDNN wants at least two spatial axes

    def lifted(sizes: tuple[int, ...], fill: int = 1) -> tuple[int, ...]:
        return (fill,) * added + sizes

    convolution = Descriptor(
        Kind.CONVOLUTION,
        {
            Attribute.CONVOLUTION_COMPUTE_TYPE: (Type.DATA_TYPE, DATA_TYPES[element.wide.name]),
            Attribute.CONVOLUTION_MODE: (Type.CONVOLUTION_MODE, _CROSS_CORRELATION),
            Attribute.CONVOLUTION_SPATIAL_DIMS: (Type.INT64, added + len(window.kernel)),
            Attribute.CONVOLUTION_DILATIONS: (Type.INT64, *lifted(window.dilation)),
            Attribute.CONVOLUTION_STRIDES: (Type.INT64, *lifted(window.stride)),
            Attribute.CONVOLUTION_PRE_PADDINGS: (Type.INT64, *lifted(window.pad, 0)),
            Attribute.CONVOLUTION_POST_PADDINGS: (Type.INT64, *lifted(window.pad, 0)),
        },
    )
    shapes = {
        "w": (op.filters, op.channels // op.groups, *lifted(window.kernel)),
        "x": (op.batch, op.channels, *lifted(window.input)),
        "y": (op.batch, op.filters, *lifted(window.output)),
    }
    scalar = Type.DOUBLE if element is FLOAT64 else Type.FLOAT
    tensors = [tensor(name, element, shape, channels_last=tensor_cores) for name, shape in shapes.items()]
    values = [(scalar, 1), (scalar, 0), *((Type.DESCRIPTOR, item) for item in (convolution, *tensors))]
    return ExecutionPlan([Descriptor(kind, dict(enumerate(values, _FIRST_ATTRIBUTE[kind])))], tensor_cores)


class ConvKernel(Kernel):
    """Tensor cores want channels last. True float32 and float64 use none, and stay in Caffe's layout."""

    op: ops.Conv

    def __init__(self, op: ops.Conv, setting: Setting) -> None:
        super().__init__(op, setting)
        if len(op.window.kernel) > 3:
            raise Unsupported("it has more than three spatial axes")
        self.channels_last = setting.tf32 or self.element.size < 4
        self._forward, self._back = _DATA_KINDS[::-1] if op.transposed else _DATA_KINDS
        kinds = list(_FIRST_ATTRIBUTE) if setting.backward else [self._forward]
        try:
            self._plans = {kind: _plan(kind, op, self.element, self.channels_last) for kind in kinds}
        except StatusError as error:
            raise Unsupported(str(error)) from None
        channels, sizes = (op.channels, op.window.input) if op.transposed else (op.filters, op.window.output)
        outputs = Extent(op.batch, channels, math.prod(sizes))
        self._outputs = Channels(outputs.as_rows() if self.channels_last else outputs, self.element)

    def _run(self, io: Operands, kind: Kind, weights: Array, below: Array, above: Array) -> Launch:
        x, y = (above, below) if self.op.transposed else (below, above)
        return self._plans[kind].bind(io, w=weights, x=x, y=y)

    def activation(self, value: Value) -> Format:
        """Also right for the weights: in all three the channels come just before the spatial axes."""
        axis = len(value.shape) - len(self.op.window.kernel) - 1
        return self.plain.with_channels_last(value.shape, axis) if self.channels_last else self.plain

    def forward(self, io: Operands) -> list[Launch]:
        weights, launches = io.read(io.params[0].data, self.activation(io.params[0])), []
        for source, target in zip(io.bottom, io.top):
            x, y = io.read(source.data, self.activation(source)), io.write(target.data, self.activation(target))
            launches.append(self._run(io, self._forward, weights, x, y))
            launches += [self._outputs.affine(y, y, bias=io.read(bias.data, self.wide)) for bias in io.params[1:]]
        return launches

    def backward(self, io: Operands) -> list[Launch]:
        weights, launches = io.params[0], []
        for source, target, wanted in zip(io.bottom, io.top, io.propagate_down):
            dy = io.read(target.diff, self.activation(target))
            launches += self._outputs.gradients(io, dy, io.gradient(1, self.wide))
            if (total := io.gradient(0, self.wide)) is not None:
                x, dw = io.read(source.data, self.activation(source)), io.scratch(weights.count, self.element.storage)
                launches.append(self._run(io, Kind.CONVOLUTION_BACKWARD_FILTER, dw, x, dy))
                launches.append(converter(weights.count, dw, self.activation(weights), total, self.wide, add=True))
            if wanted:
                w, dx = io.read(weights.data, self.activation(weights)), io.write(source.diff, self.activation(source))
                launches.append(self._run(io, self._back, w, dx, dy))
        return launches
