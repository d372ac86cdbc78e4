"""Converters for layers that normalise or reduce."""

import math

import numpy as np

from ..devices.formats import Array
from ..layers.base import canonical_axis
from ..proto.schema import enum_name
from .builder import Converter, ExportStep, Term


def _softmax(step: ExportStep) -> Term:
    return step.x.op("LogSoftmax" if step.op.algorithm == "LOG" else "Softmax", axis=step.op.axis)


def _stored_norm(step: ExportStep, scale: Array, bias: Array, mean: Array, variance: Array, epsilon: float) -> Term:
    x = step.x if step.rank > 1 else step.x.reshape(-1, 1)
    y = x.op("BatchNormalization", *(values.ravel() for values in (scale, bias, mean, variance)), epsilon=epsilon)
    return y if step.rank > 1 else step.as_top(y)


def _from_batch(step: ExportStep, epsilon: float) -> list[Term]:
    """The normalised values, the mean and the variance."""
    axes = [axis for axis in range(step.rank) if axis != 1]
    mean = step.x.mean(axes)
    centred = step.x - mean
    variance = (centred * centred).mean(axes)
    return [centred / (variance + epsilon).op("Sqrt"), mean, variance]


def _batch_norm(step: ExportStep) -> Term:
    means, variances, weight, *affine = step.weights
    if step.node.traits.statistics == "read":
        factor = 1 / weight[0] if weight[0] else np.float32(0)
        scale, bias = affine or (np.ones_like(means), np.zeros_like(means))
        return _stored_norm(step, scale, bias, means * factor, variances * factor, step.settings.eps)
    y = _from_batch(step, step.settings.eps)[0]
    return y * step.aligned(affine[0]) + step.aligned(affine[1]) if affine else y


def _bn(step: ExportStep) -> list[Term]:
    scale, shift, *averages = (values.ravel() for values in step.weights)
    if step.node.traits.statistics == "read":
        return [_stored_norm(step, scale, shift, averages[0], averages[1], step.settings.eps)]
    y, statistics = step.x, []
    if averages or enum_name(step.settings, "bn_mode") == "LEARN":
        y, *statistics = _from_batch(step, step.node.layer.epsilon)  # type: ignore[attr-defined]
    extra = [values.reshape(*dims) for values, dims in zip(statistics, step.top_dims[1:])]
    return [y * step.aligned(scale) + step.aligned(shift), *extra]


def _lrn(step: ExportStep) -> Term:
    settings, x, size = step.settings, step.x, step.settings.local_size
    across = enum_name(settings, "norm_region") == "ACROSS_CHANNELS"
    if across and settings.alpha > 0 and settings.beta > 0:  # ONNX Runtime's LRN takes no others
        return x.op("LRN", size=size, alpha=settings.alpha, beta=settings.beta, bias=settings.k)
    kernel = [size, 1, 1] if across else [size, size]
    squares = (x * x).expand(1) if across else x * x
    means = squares.op("AveragePool", kernel_shape=kernel, pads=[side // 2 for side in kernel] * 2, count_include_pad=1)
    means = means.op("Squeeze", [1]) if across else means
    return x * means.affine(settings.alpha, settings.k if across else 1).op("Pow", -settings.beta)


def _mvn(step: ExportStep) -> Term:
    x, axes = step.x if step.rank == 4 else step.as_top(step.x), range(1 if step.settings.across_channels else 2, 4)
    y = x - x.mean(axes)
    return y / ((y * y).mean(axes).op("Sqrt") + step.settings.eps) if step.settings.normalize_variance else y


def _normalize(step: ExportStep) -> Term:
    squares = (step.x * step.x).sum(range(1, step.rank if step.settings.across_spatial else 2))
    return step.x / (squares + step.settings.eps).op("Sqrt") * step.aligned(step.weights[0].reshape(-1))


def _reduction(step: ExportStep) -> Term:
    operation, first = enum_name(step.settings, "operation"), len(step.top_dims[0])
    kind = {"ASUM": "ReduceL1", "SUMSQ": "ReduceSumSquare", "MEAN": "ReduceMean"}.get(operation)
    axes = list(range(first, step.rank))
    y = step.x.op(kind, axes=axes, keepdims=0) if kind else step.x.sum(axes, keepdims=False)
    return y.affine(step.settings.coeff)


def _argmax(step: ExportStep) -> Term:
    settings, x, axis = step.settings, step.x, canonical_axis(step.settings.axis, step.node.bottom[0].shape)
    if not settings.HasField("axis"):
        x, axis = x.reshape(None, math.prod(step.fixed(1))), 1
    if settings.top_k == 1:
        places = x.op("ArgMax", axis=axis, select_last_index=1)
    else:  # TopK gives a tie to the first, and Caffe to the last
        backwards = x.op("Slice", [-1], [-(2**62)], [axis], [-1])
        places = x.size(axis) - 1 - step.builder.several(2, "TopK", backwards, [settings.top_k], axis=axis)[1]
    if not settings.out_max_val:
        return step.as_top(places.cast())
    values = x.op("GatherElements", places, axis=axis)
    return values if settings.HasField("axis") else step.as_top(step.builder.concat([places.cast(), values], 1))


CONVERTERS: dict[str, Converter] = {
    "ArgMax": _argmax,
    "BN": _bn,
    "BatchNorm": _batch_norm,
    "LRN": _lrn,
    "LogSoftmax": _softmax,
    "MVN": _mvn,
    "Normalize": _normalize,
    "Reduction": _reduction,
    "Softmax": _softmax,
}
