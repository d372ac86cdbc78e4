"""Functions of one value, alone or several in a launch. They keep the layout in which their input arrives."""

from ... import ops
from ...devices.formats import Array, Element
from ...devices.launch import Function, Launch, blocks_for, by_value
from ..kernel import Operands, TunedKernel


def compose(op: ops.Composition, element: Element, count: int, x: Array, dy: Array, result: Array) -> Launch:
    """The result is y, or dx if there is a dy."""
    function = Function(__file__, "compose", element, op.gated, dy is not None, *(each.name for each in op.functions))
    constants = [number for each in op.functions for number in (each.a, each.b, each.c)]
    return function.over(blocks_for(count, element.per_pack), by_value(constants, element.wide.storage), x, dy, result)


class FunctionKernel(TunedKernel):
    op: ops.Function | ops.Composition

    def _launch(self, io: Operands, dy: Array, result: Array) -> list[Launch]:
        op, (bottom,) = self.op if isinstance(self.op, ops.Composition) else ops.Composition((self.op,)), io.bottom
        return [compose(op, self.element, bottom.count, io.read(bottom.data, self.activation(bottom)), dy, result)]

    def forward(self, io: Operands) -> list[Launch]:
        return self._launch(io, None, io.write(io.top[0].data, self.activation(io.top[0])))

    def backward(self, io: Operands) -> list[Launch]:
        format = self.activation(io.top[0])
        return self._launch(io, io.read(io.top[0].diff, format), io.write(io.bottom[0].diff, format))
