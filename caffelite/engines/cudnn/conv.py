"""Convolution, Deconvolution and their gradients on cuDNN's graph API."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

from ... import ops
from ...devices import cuda
from ...devices.convert import converter
from ...devices.formats import BFLOAT16, FLOAT32, Format
from ...devices.launch import Launch
from ...devices.libraries import StatusError
from ..caffe.deconvolution import is_thin_deconvolution
from ..caffe.depthwise import is_depthwise
from ..caffe.direct import direct_wins
from ..caffe.head import Arrays, Candidate, Direction, HeadKernel, Method
from ..kernel import Operands, Setting, Unsupported
from ..operands import Workspace
from .backend import Kind
from .forms import Form, unpacked_forms
from .graphs import convolution_graph
from .packing import Packing, block_shapes
from .plans import PLANS_TRIED, ExecutionPlan

_FEW = 3  # of a kind of candidate that rarely wins
_WORST_ERROR = 5e-5
_RESULTS = {"forward": "above", "weights": "weights", "data": "below"}  # among the Arrays

_is_accurate: dict[tuple[str, str], bool] = {}


def _ours_wins(op: ops.Conv, setting: Setting) -> bool:
    if is_depthwise(op):
        return setting.element is BFLOAT16  # by five times or more, in every direction
    return (is_thin_deconvolution(op) and op.channels == op.groups) or direct_wins(op, setting)


class ConvKernel(HeadKernel):
    op: ops.Conv

    def __init__(self, op: ops.Conv, setting: Setting) -> None:
        if len(op.window.kernel) > 3:
            raise Unsupported("it has more than three spatial axes")
        if not setting.named and _ours_wins(op, setting):
            raise Unsupported("the CAFFE engine is faster")  # and cuDNN's search takes long, even with no timing
        channels_last = setting.convolves_channels_last(len(op.window.kernel))
        self._blocks = block_shapes(op) if channels_last else []
        self.reads_plain_input = bool(self._blocks)
        super().__init__(op, setting, channels_last)

    def _kind(self, direction: Direction) -> Kind:
        if direction == "weights":
            return Kind.CONVOLUTION_BACKWARD_FILTER
        return (
            Kind.CONVOLUTION_FORWARD
            if (direction == "forward") != self.op.transposed
            else Kind.CONVOLUTION_BACKWARD_DATA
        )

    def _launches(self, direction: Direction, plan: ExecutionPlan, form: Form, fused: bool) -> Method:
        packing, op = form.packing, self.op
        pixels = math.prod(op.window.output)
        images = {
            "x": (op.channels + self.gap_below) * math.prod(op.window.input),
            "y": (op.filters + self.gap_above * fused) * pixels,
            "z": op.filters * pixels,
        }
        channels = {"x": op.channels, "w": self.weight_count} | dict.fromkeys("yzb", op.filters)

        def offset(name: str, piece: int, group: int) -> int:
            return images.get(name, 0) * form.op.batch * piece + channels[name] * group // form.groups

        def run(io: Operands, arrays: Arrays) -> list[Launch]:
            (below, weights, above), before, after = arrays[:3], [], []
            if packing:
                below, launch = packing.images(io, below)
                before.append(launch)
            if direction == "weights":
                weights = io.scratch((packing or self).weight_count, self.element.storage)
                format = self.plain if form.planar else self._format("weights")
                add = converter(self.weight_count, weights, format, arrays.weights, self.wide, add=True)
                after.append(packing.add_gradient(weights, arrays.weights) if packing else add)
            elif packing:
                weights, launch = packing.weights(io, weights)
                before.append(launch)
            tensors = dict(zip("ywx" if op.transposed else "xwy", (below, weights, above)))
            if fused:
                tensors |= {"b": arrays.narrow_bias} | ({} if arrays.addend is None else {"z": arrays.addend})
            workspace, launches = plan.workspace(io), before
            for piece in range(form.pieces):
                for group in range(form.groups):
                    launches.append(
                        plan.bind(workspace, **{n: a[offset(n, piece, group) :] for n, a in tensors.items()})
                    )
                launches += after
            return launches

        method = self._in_planes(direction, run) if form.planar else run
        return self.with_epilogue(method) if direction == "forward" and not fused else method

    def _format(self, name: str) -> Format:
        """Of one of the Arrays."""
        weights = self.op.filters, self.op.channels // self.op.groups, math.prod(self.op.window.kernel)
        shape = {"below": self._below, "weights": weights, "above": self._above}[name]
        return self.plain.with_channels_last(shape) if self.channels_last else self.plain

    def _in_planes(self, direction: Direction, method: Method) -> Method:
        def run(io: Operands, arrays: Arrays) -> list[Launch]:
            before, after, copies = list[Launch](), list[Launch](), {}
            for name in ["below", "above"] + ["weights"] * (direction != "weights"):
                if extent := (format := self._format(name)).channels_last:
                    array = getattr(arrays, name)
                    copies[name] = io.scratch(extent.size, self.element.storage)
                    if name == _RESULTS[direction]:
                        after.append(converter(extent.size, copies[name], self.plain, array, format))
                    else:
                        before.append(converter(extent.size, array, format, copies[name], self.plain))
            return [*before, *method(io, arrays._replace(**copies)), *after]

        return run

    def _build(self, name: str, direction: Direction, form: Form, fused: bool, number: int) -> Method:
        epilogue = self.op.epilogue
        epilogue = ops.Epilogue(add=epilogue.add, activation=epilogue.activation) if fused else ops.Epilogue()
        gaps = (
            form.op.channels * (form.groups - 1) + self.gap_below,
            form.op.filters * (form.groups - 1) + self.gap_above * fused,
        )
        channels_last = self.channels_last and not form.planar
        settings = self.element, channels_last, self.setting.tensor_cores, self.setting.deterministic, fused, gaps
        try:
            graph = convolution_graph(
                self._kind(direction), replace(form.op, epilogue=epilogue, biased=False), *settings
            )
        except StatusError as error:
            raise Unsupported(str(error)) from None
        method, window = self._launches(direction, graph.plan(number, form.roomy), form, fused), form.op.window
        true_float32 = self.element is FLOAT32 and not self.setting.tf32
        if true_float32 and set(window.stride) == {1} and max(window.kernel) > 3:
            if (key := (self._job(direction), name)) not in _is_accurate:
                _is_accurate[key] = self._error(direction, method) < _WORST_ERROR
            if not _is_accurate[key]:
                raise Unsupported("it is not accurate enough")
        return method

    def _error(self, direction: Direction, method: Method) -> float:
        """Some transforms for a kernel above 3 x 3 keep only three digits, and no note of cuDNN's says so.

        From ones and minus ones every result is a whole number, so no second method is needed to see the error.
        """
        xp, io, arrays = cuda.cupy(), Operands(Workspace()), self._samples(direction, 0)
        result = getattr(arrays, _RESULTS[direction])
        for array in arrays[:3]:
            if array is not result:
                array[...] = xp.sign(xp.sin(xp.arange(array.size, dtype=float) ** 1.5 + 1))
        for launch in method(io, arrays):
            launch()
        return float(abs(result - xp.rint(result)).max() / xp.maximum(abs(result).max(), 1))

    def _forms(self, direction: Direction) -> Iterator[Form]:
        if not self._blocks or direction == "data":
            yield from unpacked_forms(self.op, self.setting, self.channels_last, has_gap=self.gap_below > 0)
            return
        for rows, columns in self._blocks:
            packing = Packing(self.op, (rows, columns), self.element)
            yield Form(f", on {rows} x {columns} blocks of pixels", packing.packed, packing)

    def candidates(self, direction: Direction) -> Iterator[Candidate]:
        can_fuse = direction == "forward" and self.libraries_can_fuse and not self.op.transposed
        for fused in [True, False] if can_fuse else [False]:
            for form in (form for form in self._forms(direction) if not (fused and form.planar)):
                few = form.pieces > 1 or (form.roomy if fused else can_fuse and self.setting.tensor_cores)
                for number in range(_FEW if few else PLANS_TRIED):
                    name = f"cuDNN{' with its epilogue' * fused}{form.suffix} #{number}"
                    yield Candidate(name, functools.partial(self._build, name, direction, form, fused, number), fused)
