"""Converters for convolutions, matrix products, and the layers for sequences."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ..devices.formats import Array
from ..layers.base import canonical_axis
from ..layers.forks.ctc import CTCGreedyDecoderLayer
from ..layers.windows import Sliding
from ..ops import Window
from .builder import INT64, Converter, ExportStep, Term, Unexportable


def _slide(step: ExportStep, kind: str, x: Term, window: Window, groups: int, weights: Sequence[Array]) -> Term:
    """ONNX wants one batch axis, and at least one spatial axis."""
    axis = step.rank - len(window.kernel) - 1
    regular = axis == 1 and window.kernel
    if not regular:
        x = x.reshape(-1, *step.fixed(axis), *[1] * (not window.kernel))
    y = x.op(
        kind,
        weights[0] if window.kernel else weights[0][..., None],
        *weights[1:],
        kernel_shape=window.kernel or [1],
        pads=window.pad * 2 or [0, 0],
        strides=window.stride or [1],
        dilations=window.dilation or [1],
        group=groups,
    )
    return y if regular else step.as_top(y)


def _convolution(step: ExportStep) -> list[Term]:
    kind = "ConvTranspose" if step.op.transposed else "Conv"
    return [_slide(step, kind, x, step.op.window, step.op.groups, step.weights) for x in step.bottom]


def _im2col(step: ExportStep) -> Term:
    shape = step.node.bottom[0].shape
    axis = canonical_axis(step.settings.axis, shape)
    window = Sliding(step.settings, step.rank - axis - 1).over(shape[axis + 1 :])
    picks = np.tile(np.eye(math.prod(window.kernel)), (shape[axis], 1))
    return _slide(step, "Conv", step.x, window, shape[axis], [picks.reshape(-1, 1, *window.kernel)])


def _inner_product(step: ExportStep) -> Term:
    axis = len(step.top_dims[0]) - 1
    rows = step.x if (axis, step.rank) == (1, 2) else step.x.op("Flatten", axis=axis)
    y = rows.op("Gemm", *step.weights, transB=int(not step.op.transposed))
    if axis == 1:
        return y
    return y.op("Reshape", step.builder.concat([step.x.op("Shape", end=axis), [step.op.outputs]], 0))


def _embed(step: ExportStep) -> Term:
    table, *bias = step.weights
    y = step.builder.op("Gather", table, step.x.cast(INT64))
    return y + bias[0] if bias else y


def _lstm_cell(gates: Term, before: Term, continues: Term) -> list[Term]:
    """The new hidden state and cell."""
    *gated, candidate = gates.builder.several(4, "Split", gates, axis=-1)
    entering, forgetting, leaving = (gate.op("Sigmoid") for gate in gated)
    cell = forgetting * before * continues + entering * candidate.op("Tanh")
    return [leaving * cell.op("Tanh"), cell]


def _scan(step: ExportStep, states: int, advance: Callable[..., list[Term]]) -> list[Term]:
    """Every hidden state, then any last states. ONNX's LSTM cannot restart a stream midway, as the markers do."""
    builder, weights, op = step.builder, step.weights, step.op
    width, exposed = op.width, states * op.exposed
    gates = step.x.reshape(0, 0, -1) @ weights[0].T + weights[op.bias_at]
    lead = builder.concat([step.x.size(0), step.x.size(1), [1]], 0)
    markers = step.bottom[1].op("Reshape", lead) if op.marked else builder.full(lead, 1.0)
    if op.static_inputs is not None:
        gates += step.bottom[2].op("Flatten") @ weights[2].T
    if exposed:
        first = [state.take(0) for state in step.bottom[-exposed:]]
    else:
        first = [builder.concat([step.x.size(1), [width]], 0).op("ConstantOfShape")] * states

    def body(*arguments: Term) -> list[Term]:
        hidden, *others, inputs, continues = arguments
        after = advance(inputs + (hidden * continues) @ weights[op.recurrent_at].T, *others, continues)
        return [*after, after[0]]

    options = {"body": builder.subgraph(states + 2, body), "num_scan_inputs": 2}
    *last, hidden = builder.several(states + 1, "Scan", *first, gates, markers, **options)
    return [hidden, *(state.expand(0) for state in last[:exposed])]


def _rnn(step: ExportStep) -> list[Term]:
    hidden, *last = _scan(step, 1, lambda gates, _: [gates.op("Tanh")])
    return [(hidden @ step.weights[-2].T + step.weights[-1]).op("Tanh"), *last]


def _ctc_decoder(step: ExportStep) -> list[Term]:
    layer = step.node.layer
    assert isinstance(layer, CTCGreedyDecoderLayer)
    if layer.judges:
        raise Unexportable("it measures accuracy; without the labels it gives the sequences")
    scores = step.x.reshape(0, 0, -1).transpose(1, 0, 2)
    best = scores.op("ArgMax", axis=2, keepdims=0).cast()
    ones = best.zeros_like() + 1.0
    running, kept = ones, (best - float(layer.blank)).op("Abs").op("Sign")
    for markers in step.bottom[1:]:
        ends = 1.0 - markers.reshape(0, -1).transpose(1, 0).op("Abs").op("Sign")
        running = 1.0 - (ends.op("CumSum", 1) - ends.cut(1, 0, 1)).op("Sign")
    if step.settings.ctc_merge_repeated:
        kept *= (best - step.builder.concat([-ones.cut(1, 0, 1), best.cut(1, 0, -1)], 1)).op("Abs").op("Sign")
    kept *= running
    _, order = step.builder.several(2, "TopK", kept, best.size(1), axis=1)  # ties keep their order
    sequences = ((best + 1.0) * kept - 1.0).op("GatherElements", order, axis=1)
    cost = -(scores.op("ReduceMax", axes=[2], keepdims=0) * running).sum([1])
    return [top.expand(2, 3) for top in (sequences, cost)[: len(step.top_dims)]]


CONVERTERS: dict[str, Converter] = {
    "Convolution": _convolution,
    "ConvolutionDepthwise": _convolution,
    "CTCGreedyDecoder": _ctc_decoder,
    "Deconvolution": _convolution,
    "DepthwiseConvolution": _convolution,
    "Embed": _embed,
    "Im2col": _im2col,
    "InnerProduct": _inner_product,
    "LSTM": lambda step: _scan(step, 2, _lstm_cell),
    "Lstm": lambda step: _scan(step, 2, _lstm_cell),
    "LSTMUnit": lambda step: _lstm_cell(step.bottom[1], step.x, step.bottom[2].expand(2))[::-1],
    "Parameter": lambda step: step.builder.constant(step.weights[0]),
    "RNN": _rnn,
}
