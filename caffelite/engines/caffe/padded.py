"""InnerProduct on padded copies. Tensor cores are over ten times slower on rows that are not whole packs."""

from ... import ops
from ...devices.launch import Function, Launch, blocks_for
from ..kernel import Operands, Setting
from .gemm import Matrix, Products, weight_matrix
from .head import Arrays, Direction, Method

SMALLEST_SIDE = 256  # of a product that outweighs the copies


def is_worth_it(op: ops.Gemm, setting: Setting) -> bool:
    odd = any(size % setting.element.per_pack for size in (op.inputs, op.outputs))
    return odd and setting.tensor_cores and min(op.rows, op.inputs, op.outputs) >= SMALLEST_SIDE


def _resize(source: Matrix, target: Matrix, add: bool = False) -> list[Launch]:
    if source.array is target.array:
        return []
    function = Function(__file__, "resize_matrix", target.element, add)
    packs = blocks_for(target.rows * target.columns, target.element.per_pack)
    return [function.over(packs, source.array, source.rows, source.columns, target.array, target.columns)]


def method(op: ops.Gemm, setting: Setting, direction: Direction) -> Method:
    element, adds = setting.element, direction == "weights"

    def padded(io: Operands, matrix: Matrix, rows_too: bool) -> Matrix:
        rows = matrix.rows + -matrix.rows % element.per_pack * rows_too
        columns = matrix.columns + -matrix.columns % element.per_pack
        if (rows, columns) == (matrix.rows, matrix.columns):
            return matrix
        return matrix._replace(array=io.scratch(rows * columns, matrix.element.storage), rows=rows, columns=columns)

    def run(io: Operands, arrays: Arrays) -> list[Launch]:
        x, y = Matrix(arrays.below, element, op.rows, op.inputs), Matrix(arrays.above, element, op.rows, op.outputs)
        w = weight_matrix(op, arrays.weights, element.wide if adds else element)
        given = {"forward": (x, w, y), "data": (y, w.T, x), "weights": (x.T, y, w)}[direction]
        a, b, result = (padded(io, matrix, rows_too=matrix.array is w.array) for matrix in given)
        product = Products(io, setting.tf32).multiply(a, b, result, add=adds and result is w)
        return [*_resize(given[0], a), *_resize(given[1], b), product, *_resize(result, given[2], adds)]

    return run
