"""Initial values for parameters, as a FillerParameter describes them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..devices.formats import Array, Shape
from ..errors import ModelError, did_you_mean
from ..process.randomness import generator as generator
from ..proto.schema import enum_name


def check_filler(filler: Any, shape: Shape) -> None:
    if filler.type not in _FILLERS:
        raise ModelError(f"unknown filler type {filler.type!r}{did_you_mean(filler.type, _FILLERS)}")
    if filler.sparse != -1 and filler.type != "gaussian":
        raise ModelError(f"only the gaussian filler takes `sparse`, not {filler.type!r}")
    for name in {"uniform": ("min", "max"), "gaussian": ("mean", "std")}.get(filler.type, ()):
        if not math.isfinite(value := getattr(filler, name)):
            raise ModelError(f"the {filler.type} filler's {name} is {value}; it must be finite")
    if filler.type == "uniform" and filler.min > filler.max:
        raise ModelError(f"the uniform filler's min {filler.min:g} is above its max {filler.max:g}")
    if filler.type == "gaussian" and filler.std < 0:
        raise ModelError(f"the gaussian filler's std is {filler.std:g}; it cannot be negative")
    if filler.type == "bilinear" and (len(shape) != 4 or shape[2] != shape[3]):
        raise ModelError(f"the bilinear filler needs 4-D weights with a square kernel, not shape {shape}")


def fill(array: Array, filler: Any) -> None:
    check_filler(filler, array.shape)
    if array.size:
        with np.errstate(all="ignore"):
            _FILLERS[filler.type](array, filler)


def _uniform_between(array: Array, low: float, high: float) -> None:
    generator().random(dtype=array.dtype, out=array)
    array *= high - low
    array += low


def _normal(array: Array, mean: float, deviation: float) -> None:
    generator().standard_normal(dtype=array.dtype, out=array)
    array *= deviation
    if mean:
        array += mean


def _fan(array: Array, filler: Any) -> float:
    outputs, inputs = (*array.shape, 1, 1)[:2]
    fan_in, fan_out = array.size / outputs, array.size / inputs
    fans = {"FAN_IN": fan_in, "FAN_OUT": fan_out, "AVERAGE": (fan_in + fan_out) / 2}
    return fans[enum_name(filler, "variance_norm")]


def _constant(array: Array, filler: Any) -> None:
    array[...] = filler.value


def _uniform(array: Array, filler: Any) -> None:
    _uniform_between(array, filler.min, filler.max)


def _gaussian(array: Array, filler: Any) -> None:
    """With `sparse`, each input keeps that many nonzero weights on average."""
    _normal(array, filler.mean, filler.std)
    if filler.sparse >= 0:
        array *= generator().random(array.shape) < filler.sparse / (*array.shape, 1)[0]


def _positive_unitball(array: Array, filler: Any) -> None:
    _uniform_between(array, 0, 1)
    rows = array.reshape((*array.shape, 1)[0], -1)
    rows /= rows.sum(axis=1, keepdims=True)


def _xavier(array: Array, filler: Any) -> None:
    bound = math.sqrt(3 / _fan(array, filler))
    _uniform_between(array, -bound, bound)


def _msra(array: Array, filler: Any) -> None:
    _normal(array, 0, math.sqrt(2 / _fan(array, filler)))


def _bilinear(array: Array, filler: Any) -> None:
    """The kernel that makes a deconvolution upsample."""
    size = array.shape[3]
    ramp = 1 - np.abs(np.arange(size) - (size - 1) / 2) / math.ceil(size / 2)
    array[...] = np.outer(ramp, ramp)


_FILLERS: dict[str, Callable[[Array, Any], None]] = {
    "constant": _constant,
    "uniform": _uniform,
    "gaussian": _gaussian,
    "positive_unitball": _positive_unitball,
    "xavier": _xavier,
    "msra": _msra,
    "bilinear": _bilinear,
}
