"""Convolution, Deconvolution and their gradients on cuDNN's graph API."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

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
_MOST_SEPARATE_GROUPS = 8


class _Form(NamedTuple):
    """The convolution as cuDNN is given it."""

    suffix: str
    op: ops.Conv
    packing: Packing | None = None
    groups: int = 1  # how many launches, each on its own channels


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

    def _launches(self, direction: Direction, plan: ExecutionPlan, form: _Form, fused: bool) -> Method:
        packing, op = form.packing, self.op
        group_sizes = {"x": op.channels, "w": self.weight_count, "y": op.filters, "z": op.filters, "b": op.filters}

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
            tensors = dict(zip("ywx" if op.transposed else "xwy", (below, weights, above)))
            if fused:
                tensors |= {"b": arrays.narrow_bias} | ({} if arrays.addend is None else {"z": arrays.addend})
            each_group = [
                plan.bind(
                    io, **{name: array[group_sizes[name] * at // form.groups :] for name, array in tensors.items()}
                )
                for at in range(form.groups)
            ]
            return [*before, *each_group, *after]

        return self.with_epilogue(run) if direction == "forward" and not fused else run

    def _build(self, direction: Direction, form: _Form, fused: bool, number: int) -> Method:
        epilogue = self.op.epilogue
        epilogue = ops.Epilogue(add=epilogue.add, activation=epilogue.activation) if fused else ops.Epilogue()
        settings = self.element, self.channels_last, self.setting.deterministic, fused, form.groups
        try:
            graph = convolution_graph(
                self._kind(direction), replace(form.op, epilogue=epilogue, biased=False), *settings
            )
        except StatusError as error:
            raise Unsupported(str(error)) from None
        return self._launches(direction, graph.plan(number), form, fused)

    def _forms(self, direction: Direction) -> Iterator[_Form]:
        op = self.op
        if self._blocks and direction != "data":
            for rows, columns in self._blocks:
                packing = Packing(op, (rows, columns), self.element)
                yield _Form(f", on {rows} x {columns} blocks of pixels", packing.packed, packing)
            return
        # cuDNN's fastest engines take no groups, or only very thin ones.
        one = replace(op, channels=op.channels // op.groups, filters=op.filters // op.groups, groups=1)
        aligned = math.gcd(one.channels, one.filters) % self.element.per_pack == 0
        if self.channels_last and 1 < op.groups <= _MOST_SEPARATE_GROUPS and aligned and not op.epilogue.add:
            yield _Form(", group by group", one, groups=op.groups)
        yield _Form("", op)

    def candidates(self, direction: Direction) -> Iterator[Candidate]:
        can_fuse = direction == "forward" and self.libraries_can_fuse and not self.op.transposed
        for fused in [True, False] if can_fuse else [False]:
            for form in self._forms(direction):
                name = "cuDNN with its epilogue" if fused else "cuDNN"
                for number in range(_FEW if can_fuse and not fused else _ENGINES_TRIED):
                    build = functools.partial(self._build, direction, form, fused, number)
                    yield Candidate(f"{name}{form.suffix} #{number}", build, by_library=fused)
