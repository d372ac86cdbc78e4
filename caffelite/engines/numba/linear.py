"""InnerProduct, and what it shares with Convolution."""

from ... import ops
from ...devices.formats import Array, Format
from ...devices.launch import Launch, blocks_for
from ..kernel import Operands, Setting, Unsupported
from .base import HostKernel, floats, offsets, scratch
from .calls import per_unit
from .channels import ChannelSums
from .epilogue import affine, finish_for, period_of, relu_gradient
from .kernels.arguments import Finish
from .kernels.conv_arguments import Dots
from .products import Left, Result, Right, multiply, pack, packed, packed_size
from .threads import launch

MOST_ROWS_UNPACKED = 4
_LONGEST_UNPACKED_STEP = 1 << 10  # further apart, each row of a right operand is on a page of its own


def packed_weights(io: Operands, name: str, depths: Array, across: Array, groups: int = 1, group: int = 0) -> Right:
    def make(own: Operands) -> tuple[Array, list[Launch]]:
        (weights, *_), target = own.params, floats(packed_size(len(depths), len(across), groups))
        return target, [pack(own.read(weights.data, weights.data.plain(False)), depths, across, target, groups, group)]

    return packed(io.derived((name, groups, len(depths), len(across), int(depths[-1])), make), len(depths), len(across))


class LinearKernel(HostKernel):
    """A product with weights, a bias, and an epilogue."""

    op: ops.Conv | ops.Gemm

    def __init__(self, op: ops.Conv | ops.Gemm, setting: Setting) -> None:
        super().__init__(op, setting)
        norm = op.epilogue.norm
        if (norm and norm.batch_statistics) or op.epilogue.fork:
            raise Unsupported("it cannot fuse these layers")

    def _finish(self, io: Operands, length: int, format: Format) -> Finish:
        addend = io.read(io.bottom[1].data, format) if self.op.epilogue.add else None
        return finish_for(io, self.op.epilogue, length, io.params[1:])._replace(addend=addend)

    def _few_rows(self, io: Operands, x: Array, y: Array, rows: int, inputs: int, outputs: int) -> list[Launch]:
        """The weights are read where they lie."""
        weights, each = io.read(io.params[0].data, self.plain), 4 * per_unit(inputs)
        product = launch(Dots(x, weights, y, rows, inputs, outputs, each), blocks_for(outputs, each))
        return [product, affine(rows * outputs, y, y, self._finish(io, period_of(outputs), self.plain))]

    def _output_gradient(self, io: Operands, at: int, channels: int, format: Format) -> tuple[Array, list[Launch]]:
        """The gradient of the product, and the launches that take it through any ReLU and add it to the bias's."""
        top, activation, launches = io.top[at], self.op.epilogue.activation, []
        dy = io.read(top.diff, format)
        if isinstance(activation, ops.Pointwise):
            given, dy = dy, io.write(io.parts["head"].top.diff, format)
            launches.append(relu_gradient(activation, top.count, io.read(top.data, format), given, dy))
        if (of_bias := io.gradient(1, self.plain)) is not None:
            launches += ChannelSums(io, (top.count // channels, channels), dy).added_to(of_bias)
        return dy, launches


class GemmKernel(LinearKernel):
    op: ops.Gemm

    def __init__(self, op: ops.Gemm, setting: Setting) -> None:
        super().__init__(op, setting)
        self.channels_last = False

    def _right(self, io: Operands, array: Array, depth: int, columns: int, launches: list[Launch]) -> Right:
        """A row-major matrix, packed first if its rows are long."""
        if columns <= _LONGEST_UNPACKED_STEP:
            return Right(array, columns, columns)
        target = scratch(io, packed_size(depth, columns))
        launches.append(pack(array, offsets((depth, columns)), offsets((columns, 1)), target))
        return packed(target, depth, columns)

    def forward(self, io: Operands) -> list[Launch]:
        rows, inputs, outputs = self.op.rows, self.op.inputs, self.op.outputs
        x, y = io.read(io.bottom[0].data, self.plain), io.write(io.top[0].data, self.plain)
        if rows <= MOST_ROWS_UNPACKED and not self.op.transposed:
            return self._few_rows(io, x, y, rows, inputs, outputs)
        down, across = (outputs, 1) if self.op.transposed else (1, inputs)
        b = packed_weights(io, "panels", offsets((inputs, down)), offsets((outputs, across)))
        a, finish = Left(x, offsets((rows, inputs)), offsets((inputs, 1))), self._finish(io, outputs, self.plain)
        return [multiply(a, b, Result(y, offsets((rows, outputs))), finish)]

    def backward(self, io: Operands) -> list[Launch]:
        rows, inputs, outputs = self.op.rows, self.op.inputs, self.op.outputs
        dy, launches = self._output_gradient(io, 0, outputs, self.plain)
        if (dw := io.gradient(0, self.plain)) is not None:
            sides = (dy, outputs), (io.read(io.bottom[0].data, self.plain), inputs)
            (left, height), (right, width) = sides[::-1] if self.op.transposed else sides
            a, b = (
                Left(left, offsets((height, 1)), offsets((rows, height))),
                self._right(io, right, rows, width, launches),
            )
            launches.append(multiply(a, b, Result(dw, offsets((height, width))), adds=True))
        if io.propagate_down[0]:
            if self.op.transposed:
                b = packed_weights(io, "panels back", offsets((outputs, 1)), offsets((inputs, outputs)))
            else:
                b = self._right(io, io.read(io.params[0].data, self.plain), outputs, inputs, launches)
            dx = Result(io.write(io.bottom[0].diff, self.plain), offsets((rows, inputs)))
            launches.append(multiply(Left(dy, offsets((rows, outputs)), offsets((outputs, 1))), b, dx))
        return launches
