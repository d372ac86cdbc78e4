"""LSTM and RNN: cuBLAS's products around one kernel for all the steps, or else around a fused cell for each."""

import functools

from ... import ops
from ...devices import cuda
from ...devices.formats import Array, Extent
from ...devices.launch import Function, Launch
from ..kernel import Operands, Setting
from ..recurrent import Advance, AllBackward, AllForward, Feed, RecurrentKernel, Retreat, Rows
from .channels import Channels
from .gemm import Matrix, Products, check_product
from .recurrent_teams import best_teams


class CellKernel(RecurrentKernel):
    def __init__(self, op: ops.Recurrent, setting: Setting) -> None:
        super().__init__(op, setting)
        check_product(self.element, self.all_rows, self.all_gates, op.inputs, op.static_inputs or 0)
        self._teams = best_teams(op, setting)

    def forward(self, io: Operands) -> list[Launch]:
        self._products = Products(io, self.setting.tf32)
        return super().forward(io)

    def backward(self, io: Operands) -> list[Launch]:
        self._products = Products(io, self.setting.tf32)
        return super().backward(io)

    def steps_forward(self, io: Operands, every: AllForward) -> list[Launch]:
        if self._teams is None:
            return super().steps_forward(io, every)
        return self._teams.launches(io, False, self.weights(io, self.op.recurrent_at, True).array, *every)

    def steps_backward(self, io: Operands, every: AllBackward) -> list[Launch]:
        if self._teams is None:
            return super().steps_backward(io, every)
        return self._teams.launches(io, True, self.weights(io, self.op.recurrent_at, False).array, self.op.clip, *every)

    def weights(self, io: Operands, index: int, transposed: bool) -> Matrix:
        rows, columns = io.params[index].shape
        return Matrix(io.read(io.params[index].data, self.plain), self.element, rows, columns, transposed)

    def multiply(self, a: Rows, weights: Matrix, result: Rows, add: bool = False) -> Launch:
        return self._products.multiply(Matrix(*a), weights, Matrix(*result), add=add)

    def add_outer(self, io: Operands, a: Rows, b: Rows, total: Array) -> list[Launch]:
        result = Matrix(total, self.element.wide, a.columns, b.columns)
        return [self._products.multiply(Matrix(*a).T, Matrix(*b), result, add=True)]

    def add_rows(self, io: Operands, a: Rows, total: Array) -> list[Launch]:
        return Channels(Extent(a.rows, a.columns, 1), a.element).gradients(io, a.array, total)

    def clear(self, array: Array) -> Launch:
        return functools.partial(cuda.clear, array)

    def cell(self, rows: int, width: int, arrays: Feed | Advance | Retreat) -> Launch:
        count, variant = rows * width, (self.element, 4 if self.op.lstm else 1)
        if isinstance(arrays, Feed):
            return Function(__file__, "cell_feed", self.element).over(count, width, *arrays)
        if isinstance(arrays, Advance):
            return Function(__file__, "cell_advance", *variant).over(count, width, *arrays)
        return Function(__file__, "cell_retreat", *variant).over(count, width, self.op.clip, *arrays)
