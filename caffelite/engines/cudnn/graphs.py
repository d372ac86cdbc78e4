"""The operation graphs of a convolution, of its gradients, and of a convolution with its epilogue."""

import functools

from ... import ops
from ...devices.formats import FLOAT64, Element
from .backend import Attribute, Descriptor, Kind, Type, tensor
from .handle import DATA_TYPES
from .plans import FFT, NONDETERMINISTIC, TENSOR_CORE, OperationGraph

_CROSS_CORRELATION = 1
_ADD, _RELU = 0, 100
_PROPAGATE_NAN = 1

# Each operation's attributes are numbered in a row: alpha, beta, the convolution, then w, x and y or their diffs.
_FIRST_ATTRIBUTE = {
    Kind.CONVOLUTION_FORWARD: 700,
    Kind.CONVOLUTION_BACKWARD_DATA: 706,
    Kind.CONVOLUTION_BACKWARD_FILTER: 712,
}


def _pointwise(mode: int, element: Element, x: Descriptor, other: Descriptor | None, y: Descriptor) -> Descriptor:
    function: dict[int, tuple[Type, int]] = {
        Attribute.POINTWISE_MODE: (Type.POINTWISE_MODE, mode),
        Attribute.POINTWISE_PRECISION: (Type.DATA_TYPE, DATA_TYPES[element.wide.name]),
    }
    if mode == _RELU:
        function[Attribute.POINTWISE_NAN] = Type.NAN_PROPAGATION, _PROPAGATE_NAN
    operands = {
        Attribute.OPERATION_FUNCTION: Descriptor(Kind.POINTWISE, function),
        Attribute.OPERATION_X: x,
        Attribute.OPERATION_OTHER: other,
        Attribute.OPERATION_Y: y,
    }
    return Descriptor(
        Kind.POINTWISE_OPERATION, {name: (Type.DESCRIPTOR, item) for name, item in operands.items() if item}
    )


@functools.lru_cache(maxsize=1024)
def convolution_graph(
    kind: Kind,
    op: ops.Conv,
    element: Element,
    channels_last: bool,
    tensor_cores: bool,
    deterministic: bool,
    fused: bool,
    gaps: tuple[int, int],
) -> OperationGraph:
    """The tensors are w, x and y. With `fused`, y = activation(w * x + z + b), with z only if the epilogue adds.

    The `gaps` in x and y hold other channels: those of other groups, or of other parts of a Concat or a Slice.
    """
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
    output = op.batch, op.filters, *lifted(window.output)
    shapes = {
        "w": (op.filters, op.channels // op.groups, *lifted(window.kernel)),
        "x": (op.batch, op.channels, *lifted(window.input)),
        "y": output,
        "z": output,
        "b": (1, op.filters, *[1] * (len(output) - 2)),
    }
    gap_in = dict(zip("xy", gaps))
    given = {
        name: tensor(name, element, shape, channels_last, gap=gap_in.get(name, 0)) for name, shape in shapes.items()
    }
    steps: list[tuple[int, Descriptor | None]] = []
    if fused:
        steps += [(_ADD, given[name]) for name in ("zb" if op.epilogue.add else "b")]
        steps += [(_RELU, None)] if op.epilogue.activation else []
    results = [tensor(str(at), element.wide, output, channels_last, virtual=True) for at in range(len(steps))]
    results.append(given["y"])
    scalar = Type.DOUBLE if element is FLOAT64 else Type.FLOAT
    values = [
        (scalar, 1),
        (scalar, 0),
        *((Type.DESCRIPTOR, item) for item in (convolution, given["w"], given["x"], results[0])),
    ]
    operations = [Descriptor(kind, dict(enumerate(values, _FIRST_ATTRIBUTE[kind])))]
    operations += [_pointwise(mode, element, x, other, y) for (mode, other), x, y in zip(steps, results, results[1:])]
    # For a small kernel an FFT saves little, and is a suspect when a trial stalls.
    no_fft = tensor_cores or max(window.kernel, default=0) <= 3
    notes = {TENSOR_CORE: not tensor_cores, FFT: no_fft, NONDETERMINISTIC: deterministic}
    return OperationGraph(operations, {note for note, refused in notes.items() if refused}, may_compile=not fused)
