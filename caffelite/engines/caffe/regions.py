"""ROIPooling, PSROIPooling and ROIAlign, in either layout."""

import math
from typing import Any

import numpy as np

from ... import ops
from ...devices import cuda
from ...devices.formats import Array
from ...devices.launch import Function, Launch, by_value
from ...devices.memory import allocate
from ..kernel import Operands, Setting, TunedKernel, Unsupported


class RegionPoolKernel(TunedKernel):
    op: ops.RegionPool

    def __init__(self, op: ops.RegionPool, setting: Setting) -> None:
        super().__init__(op, setting)
        if max(*op.shape, *op.result) > 2**24 or max(math.prod(op.shape[2:]), math.prod(op.result[2:])) >= 2**31:
            raise Unsupported("a plane is too large for its 32-bit coordinates")
        packed = self.channels_last and op.method != "POSITION_SENSITIVE"
        self._pack = math.gcd(self.element.per_pack, op.shape[1]) if packed else 1
        self._variant = self.element, self._pack, self.channels_last, op.method

    def _spans(self, io: Operands) -> tuple[Launch, tuple[Any, Any]]:
        """What finds them, and the two arguments with which every kernel starts."""
        op, (rois, _, down, across), wide = self.op, self.op.result, self.element.wide
        weights = rois * (down + across) * max(op.shape[2:]) if op.method == "ALIGN" else 1
        sizes = (2 * rois * (down + across + 2), "int32"), (rois, "int32"), (weights, wide.storage)
        tables = [cuda.address(io.scratch(*each)) for each in sizes]
        shared = by_value([*op.shape, *op.result], np.int32), by_value(tables, np.int64)
        evidence = allocate(5 * rois, self.wide)

        def describe(at: float) -> str:
            cuda.download(roi := np.empty(5, wide.storage), evidence[5 * int(at) :][:5])
            return op.complaint(int(at), roi)

        arguments = op.scale, op.samples, io.read(io.bottom[1].data, self.wide), evidence, io.fault(describe)
        return Function(__file__, "find_spans", wide, op.method).over(2 * rois, *shared, *arguments), shared

    def _pool(self, io: Operands, shared: tuple[Any, Any], y: Array, winners: Array) -> Launch:
        function = Function(__file__, "pool_regions", *self._variant, winners is not None)
        x = io.read(io.bottom[0].data, self.activation(io.bottom[0]))
        return function.over(io.top[0].count // self._pack, *shared, x, y, winners)

    def forward(self, io: Operands) -> list[Launch]:
        find, shared = self._spans(io)
        return [find, self._pool(io, shared, io.write(io.top[0].data, self.activation(io.top[0])), None)]

    def backward(self, io: Operands) -> list[Launch]:
        (find, shared), bottom, top = self._spans(io), io.bottom[0], io.top[0]
        winners = io.scratch(top.count, "int32") if self.op.method == "MAX" else None
        launches = [find] if winners is None else [find, self._pool(io, shared, None, winners)]
        dy, dx = io.read(top.diff, self.activation(top)), io.write(bottom.diff, self.activation(bottom))
        function = Function(__file__, "pool_regions_backward", *self._variant)
        return [*launches, function.over(bottom.count // self._pack, *shared, dy, winners, dx)]
