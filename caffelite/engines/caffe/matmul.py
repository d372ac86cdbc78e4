"""InnerProduct and 1 x 1 convolution on cuBLASLt, which adds the bias and a residual and applies a ReLU itself."""

import functools
import math
from collections.abc import Iterator

from ... import ops
from ...devices.launch import Launch
from ..kernel import Operands, Setting, Unsupported
from . import lt, padded
from .gemm import check_product
from .head import Arrays, Candidate, Direction, HeadKernel, Method, as_convolution


class MatmulKernel(HeadKernel):
    def __init__(self, op: ops.Conv | ops.Gemm, setting: Setting) -> None:
        conv = as_convolution(op)
        window = conv.window
        if (
            conv.groups > 1
            or conv.transposed
            or window.input != window.output
            or set(window.kernel + window.stride) - {1}
        ):
            raise Unsupported("it has no kernel for this layer with these settings")
        self._rows = conv.batch * math.prod(window.input)
        check_product(setting.element, self._rows, conv.channels, conv.filters)
        # Elsewhere the layers around a convolution keep Caffe's layout, and a change each way would cost too much.
        self.by_default = not window.kernel or setting.convolves_channels_last(len(window.kernel))
        super().__init__(op, setting, channels_last=bool(window.kernel))

    def _product(self, direction: Direction) -> lt.Product:
        rows, inputs, outputs, flipped = self._rows, self.conv.channels, self.conv.filters, self.op.transposed
        sizes = {
            "forward": (outputs, rows, inputs, not flipped, False),
            "data": (inputs, rows, outputs, flipped, False),
            "weights": (*((outputs, inputs) if flipped else (inputs, outputs)), rows, False, True),
        }[direction]
        gaps = {"forward": (0, self.gap_below, 0), "data": (0, 0, self.gap_below), "weights": (self.gap_below, 0, 0)}
        result = self.element.wide if direction == "weights" else self.element
        return lt.Product(*sizes, self.element, result, self.setting.tf32, gaps[direction])

    def _method(self, direction: Direction, way: lt.Way) -> Method:
        fused = way.product.epilogue != lt.NO_EPILOGUE

        def run(io: Operands, arrays: Arrays) -> list[Launch]:
            x, w, y = arrays[:3]
            a, b, c, d = {
                "forward": (w, x, arrays.addend if fused else None, y),
                "data": (w, y, None, x),
                "weights": (*((y, x) if self.op.transposed else (x, y)), w, w),
            }[direction]
            return [way.bind(io, a, b, d, c, arrays.narrow_bias)]

        return self.with_epilogue(run) if direction == "forward" and not fused else run

    def candidates(self, direction: Direction) -> Iterator[Candidate]:
        if isinstance(self.op, ops.Gemm) and padded.is_worth_it(self.op, self.setting):
            method = padded.method(self.op, self.setting, direction)
            yield Candidate(
                "cuBLAS on padded copies #0", lambda: self.with_epilogue(method) if direction == "forward" else method
            )
        products = {"cuBLASLt": self._product(direction)}
        if direction == "forward" and self.libraries_can_fuse:
            epilogue = lt.BIAS | lt.RELU * bool(self.op.epilogue.activation)
            fused = products["cuBLASLt"]._replace(gaps=(0, self.gap_below, self.gap_above), epilogue=epilogue)
            products = {"cuBLASLt with its epilogue": fused} | products
        for name, product in products.items():
            for number, way in enumerate(lt.ways(product)):
                build = functools.partial(self._method, direction, way)
                yield Candidate(f"{name} #{number}", build, by_library=product.epilogue != lt.NO_EPILOGUE)
