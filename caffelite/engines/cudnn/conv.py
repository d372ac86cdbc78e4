"""Convolution, Deconvolution and their gradients on cuDNN's graph API."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from ... import ops
from ...devices.launch import Launch
from ...devices.libraries import StatusError
from ..caffe.head import Arrays, Candidate, Direction, HeadKernel, Method
from ..kernel import Operands, Setting, Unsupported
from .backend import ExecutionPlan, Kind
from .graphs import convolution_graph
from .packing import Packing, block_shapes

_ENGINES_TRIED = 8
_FEW = 3  # of a kind of candidate that rarely wins


class ConvKernel(HeadKernel):
    """Tensor cores want channels last. True float32 and float64 use none, and stay in Caffe's layout."""

    op: ops.Conv

    def __init__(self, op: ops.Conv, setting: Setting) -> None:
        if len(op.window.kernel) > 3:
            raise Unsupported("it has more than three spatial axes")
        tensor_cores = setting.tf32 or setting.element.size < 4
        self._blocks = block_shapes(op) if tensor_cores else []
        self.reads_plain_input = bool(self._blocks)
        super().__init__(op, setting, channels_last=tensor_cores)

    def _kind(self, direction: Direction) -> Kind:
        if direction == "weights":
            return Kind.CONVOLUTION_BACKWARD_FILTER
        return (
            Kind.CONVOLUTION_FORWARD
            if (direction == "forward") != self.op.transposed
            else Kind.CONVOLUTION_BACKWARD_DATA
        )

    def _launches(self, direction: Direction, plan: ExecutionPlan, packing: Packing | None, fused: bool) -> Method:
        def run(io: Operands, arrays: Arrays) -> list[Launch]:
            (below, weights, above), before, after = arrays[:3], [], []
            if packing:
                below, launch = packing.images(io, below)
                before.append(launch)
            if direction == "weights":
                weights = io.scratch((packing or self).weight_count, self.element.storage)
                after.append((packing.add_gradient if packing else self.add_to_gradient)(weights, arrays.weights))
            elif packing:
                weights, launch = packing.weights(io, weights)
                before.append(launch)
            tensors = dict(zip("ywx" if self.op.transposed else "xwy", (below, weights, above)))
            if fused:
                tensors |= {"b": arrays.narrow_bias} | ({} if arrays.addend is None else {"z": arrays.addend})
            return [*before, plan.bind(io, **tensors), *after]

        return self.with_epilogue(run) if direction == "forward" and not fused else run

    def _build(self, direction: Direction, packing: Packing | None, fused: bool, number: int) -> Method:
        op = packing.packed if packing else self.op
        epilogue = ops.Epilogue(add=op.epilogue.add, activation=op.epilogue.activation) if fused else ops.Epilogue()
        settings = self.element, self.channels_last, self.setting.deterministic, fused
        try:
            graph = convolution_graph(self._kind(direction), replace(op, epilogue=epilogue, biased=False), *settings)
        except StatusError as error:
            raise Unsupported(str(error)) from None
        return self._launches(direction, graph.plan(number), packing, fused)

    def candidates(self, direction: Direction) -> Iterator[Candidate]:
        packings = {
            f", on {rows} x {columns} blocks of pixels": Packing(self.op, (rows, columns), self.element)
            for rows, columns in self._blocks
        }
        can_fuse = direction == "forward" and self.libraries_can_fuse and not self.op.transposed
        for fused in [True, False] if can_fuse else [False]:
            for suffix, packing in packings.items() if packings and direction != "data" else [("", None)]:
                name = "cuDNN with its epilogue" if fused else "cuDNN"
                for number in range(_FEW if can_fuse and not fused else _ENGINES_TRIED):
                    yield f"{name}{suffix} #{number}", functools.partial(self._build, direction, packing, fused, number)
