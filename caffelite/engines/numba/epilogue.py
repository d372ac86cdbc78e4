"""An op's Epilogue as the tables that kernels read, and the maps that apply such tables by themselves."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from ... import ops
from ...blob import Value
from ...devices.formats import Array
from ...devices.launch import Launch, blocks_for
from ..kernel import Operands
from .base import floats
from .calls import per_unit
from .cuts import rows_per_unit
from .kernels.arguments import LANES, Affine, Finish, Gate, Squash
from .threads import launch

_UNIT = LANES * per_unit(LANES)


def period_of(channels: int) -> int:
    """Tables that repeat this far serve whole vectors, even where those straddle pixels."""
    return math.lcm(channels, LANES)


def table(length: int, value: float = 0.0) -> Array:
    array = floats(length)[:length]
    array.fill(value)
    return array


def fill(table: Array, values: Array) -> None:
    table.reshape(-1, len(values))[...] = values


def stored_statistics(norm: ops.Norm, means: Array, variances: Array, weight: Array) -> tuple[Array, Array]:
    """1 / deviation, and the mean."""
    share = 1 / float(weight[0]) if weight[0] else 0.0
    return 1 / np.sqrt(variances.astype(float) * share + norm.epsilon), means.astype(float) * share


def finish_for(
    io: Operands, epilogue: ops.Epilogue, length: int, bias: Sequence[Value] = (), **params: Sequence[Value]
) -> Finish:
    """A bias, BatchNorm and Scale become one factor and bias. `params` are by role, for a layer that is not fused."""
    activation, roles = epilogue.activation, {role: part.params for role, part in io.parts.items()} | params
    is_affine = bool(epilogue.norm or epilogue.scale or (bias and bias[0].count != length))
    slope = activation.slope if isinstance(activation, ops.Pointwise) else 0.0
    has_slopes = bool(slope) or isinstance(activation, ops.PReLU)

    def make(own: Operands) -> tuple[Finish, list[Launch]]:
        arrays = {
            role: [own.read(value.data, value.data.plain(False))[: value.count] for value in values]
            for role, values in (roles | {"head": bias}).items()
        }
        factors, biases = (table(length) if is_affine else None for _ in range(2))
        made = Finish(factors, biases, slopes=table(length, slope) if has_slopes else None)
        return made, [lambda: _fold(epilogue, arrays, made)]

    if is_affine or isinstance(activation, ops.PReLU):
        finish = io.derived(("finish", epilogue.norm and epilogue.norm.epsilon, slope, length), make)
    else:
        finish = Finish(slopes=table(length, slope) if slope else None)
    if bias and not is_affine:  # it serves as it is
        finish = finish._replace(factors=table(length, 1), biases=io.read(bias[0].data, bias[0].data.plain(False)))
    capped = isinstance(activation, ops.Pointwise) and activation.function == "ReLU6"
    return finish._replace(
        lowest=0.0 if activation and not has_slopes else -math.inf, highest=6.0 if capped else math.inf
    )


def from_channel(finish: Finish, first: int) -> Finish:
    """For the part of the results that starts there."""
    return Finish._make(each[first:] if isinstance(each, np.ndarray) else each for each in finish)


def _fold(epilogue: ops.Epilogue, arrays: Mapping[str, Sequence[Array]], finish: Finish) -> None:
    factor, bias = np.ones(1), arrays["head"][0] if arrays["head"] else np.zeros(1)
    with np.errstate(all="ignore"):
        if epilogue.norm:
            factor, mean = stored_statistics(epilogue.norm, *arrays["norm"])
            bias = (bias - mean) * factor
        if epilogue.scale:
            scale, *shift = arrays["scale"]
            factor, bias = factor * scale, bias * scale + sum(shift)
        if finish.factors is not None:
            fill(finish.factors, factor)
            fill(finish.biases, bias)
    if isinstance(epilogue.activation, ops.PReLU):
        fill(finish.slopes, arrays["activation"][0])


def affine(
    count: int,
    x: Array,
    y: Array,
    finish: Finish,
    centres: Array = None,
    others: Array = None,
    weights: Array = None,
    gap: int = 0,
) -> Launch:
    """y = finish(x - centres) + others * weights. The tables must be of one length, after which x has the `gap`."""
    period = next((len(each) for each in (finish.factors, finish.slopes, weights) if each is not None), count)
    each = LANES * rows_per_unit(blocks_for(count, LANES), LANES)
    return launch(Affine(x, gap, y, centres, others, weights, finish, period, count, each), blocks_for(count, each))


def gate(count: int, signed: Array, dy: Array, dx: Array, slopes: Array, highest: float = math.nan) -> Launch:
    return launch(Gate(signed, dy, dx, slopes, highest, len(slopes), count, _UNIT), blocks_for(count, _UNIT))


def squash(op: ops.Pointwise, count: int, x: Array, dy: Array, y: Array) -> Launch:
    return launch(Squash(op.function == "TanH", x, dy, y, count, _UNIT), blocks_for(count, _UNIT))


def relu_gradient(op: ops.Pointwise, count: int, y: Array, dy: Array, dx: Array) -> Launch:
    return gate(count, y, dy, dx, table(LANES, op.slope), 6.0 if op.function == "ReLU6" else math.nan)
