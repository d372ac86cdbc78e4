"""Converters for layers that work element by element."""

import functools
import math
import operator

import numpy as np

from ..layers.base import canonical_axis
from ..proto.schema import enum_name
from .builder import Converter, ExportStep, Term, Unexportable


def _plain(kind: str) -> Converter:
    return lambda step: step.x.op(kind)


def _relu(step: ExportStep) -> Term:
    slope = step.settings.negative_slope
    return step.x.op("LeakyRelu", alpha=slope) if slope else step.x.op("Relu")


def _relu6(step: ExportStep) -> Term:
    return _relu(step).op("Min", 6.0) if step.settings.negative_slope else step.x.op("Clip", 0.0, 6.0)


def _prelu(step: ExportStep) -> Term:
    return step.x.op("PRelu", step.aligned(step.weights[0].reshape(-1)))


def _power(step: ExportStep) -> Term:
    base = step.x.affine(step.settings.scale, step.settings.shift)
    return base if step.settings.power == 1 else base.op("Pow", step.settings.power)


def _log_of_base(step: ExportStep) -> float:
    return 1 if step.settings.base == -1 else math.log(step.settings.base)


def _exp(step: ExportStep) -> Term:
    return step.x.affine(_log_of_base(step) * step.settings.scale, _log_of_base(step) * step.settings.shift).op("Exp")


def _log(step: ExportStep) -> Term:
    return step.x.affine(step.settings.scale, step.settings.shift).op("Log").affine(1 / _log_of_base(step))


def _dropout(step: ExportStep) -> Term:
    if step.node.carried:
        raise Unexportable("it drops values at random here; build the net in the TEST phase")
    return step.x.affine(step.op.coefficients[0])


def _eltwise(step: ExportStep) -> Term:
    operation = enum_name(step.settings, "operation")
    if operation == "MAX":
        return step.builder.op("Max", *step.bottom)
    if operation == "PROD":
        return functools.reduce(operator.mul, step.bottom)
    return functools.reduce(operator.add, (x.affine(weight) for x, weight in zip(step.bottom, step.op.coefficients)))


def _operands(step: ExportStep) -> list[Term | np.ndarray]:
    """Of Scale and Bias: any second bottom and then the parameters, lined up with the first bottom."""
    rank = len((*step.node.bottom[1:], *step.node.params)[0].shape)
    axis = canonical_axis(step.settings.axis, step.node.bottom[0].shape) if rank else step.rank
    given = [operand.expand(*range(rank, step.rank - axis)) for operand in step.bottom[1:]]
    return [*given, *(step.aligned(values, axis) for values in step.weights)]


def _scale(step: ExportStep) -> Term:
    factor, *bias = _operands(step)
    return step.x * factor + bias[0] if bias else step.x * factor


def _axpy(step: ExportStep) -> Term:
    a, x, y = step.bottom
    rank = len(step.bottom_dims[1])
    return (a if step.rank == rank else a.reshape(0, 0, *[1] * (rank - 2))) * x + y


CONVERTERS: dict[str, Converter] = {
    "AbsVal": _plain("Abs"),
    "Axpy": _axpy,
    "BNLL": _plain("Softplus"),
    "Bias": lambda step: step.x + _operands(step)[0],
    "Clip": lambda step: step.x.op("Clip", step.settings.min, step.settings.max),
    "Dropout": _dropout,
    "ELU": lambda step: step.x.op("Elu", alpha=step.settings.alpha),
    "Eltwise": _eltwise,
    "Exp": _exp,
    "Log": _log,
    "Mish": lambda step: step.x * step.x.op("Softplus").op("Tanh"),
    "PReLU": _prelu,
    "Power": _power,
    "ReLU": _relu,
    "ReLU6": _relu6,
    "Scale": _scale,
    "Sigmoid": _plain("Sigmoid"),
    "Swish": lambda step: step.x * step.x.affine(step.settings.beta).op("Sigmoid"),
    "TanH": _plain("Tanh"),
    "Threshold": lambda step: (step.x > step.settings.threshold).cast(),
}
