"""Convolution, Deconvolution and their gradients on cuDNN's graph API."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ... import ops
from ...devices import cuda
from ...devices.formats import FLOAT32
from ...devices.launch import Launch
from ...devices.libraries import StatusError
from ..caffe.head import Arrays, Candidate, Direction, HeadKernel, Method
from ..kernel import Operands, Setting, Unsupported
from ..operands import Workspace
from .backend import Kind
from .graphs import convolution_graph
from .packing import Packing, block_shapes
from .plans import PLANS_TRIED, ExecutionPlan

_FEW = 3  # of a kind of candidate that rarely wins
_MOST_SEPARATE_GROUPS = 8
_PIECE_BYTES = 128 << 20  # of input and output: Winograd's and FFT's workspaces are several times that
_WORST_ERROR = 5e-5

_is_accurate: dict[tuple[str, str], bool] = {}


class _Form(NamedTuple):
    """The convolution as cuDNN is given it."""

    suffix: str
    op: ops.Conv
    packing: Packing | None = None
    groups: int = 1  # how many launches, each on its own channels
    pieces: int = 1  # or each on its own images
    roomy: bool = False  # with a workspace of gigabytes, as FFTs want


class ConvKernel(HeadKernel):
    op: ops.Conv

    def __init__(self, op: ops.Conv, setting: Setting) -> None:
        if len(op.window.kernel) > 3:
            raise Unsupported("it has more than three spatial axes")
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

    def _launches(self, direction: Direction, plan: ExecutionPlan, form: _Form, fused: bool) -> Method:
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
                after.append((packing.add_gradient if packing else self.add_to_gradient)(weights, arrays.weights))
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

        return self.with_epilogue(run) if direction == "forward" and not fused else run

    def _build(self, name: str, direction: Direction, form: _Form, fused: bool, number: int) -> Method:
        epilogue = self.op.epilogue
        epilogue = ops.Epilogue(add=epilogue.add, activation=epilogue.activation) if fused else ops.Epilogue()
        gaps = (
            form.op.channels * (form.groups - 1) + self.gap_below,
            form.op.filters * (form.groups - 1) + self.gap_above * fused,
        )
        settings = self.element, self.channels_last, self.setting.tensor_cores, self.setting.deterministic, fused, gaps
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
        result = {"forward": arrays.above, "weights": arrays.weights, "data": arrays.below}[direction]
        for array in arrays[:3]:
            if array is not result:
                array[...] = xp.sign(xp.sin(xp.arange(array.size, dtype=float) ** 1.5 + 1))
        for launch in method(io, arrays):
            launch()
        return float(abs(result - xp.rint(result)).max() / xp.maximum(abs(result).max(), 1))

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
        per_image = [op.channels * math.prod(op.window.input), op.filters * math.prod(op.window.output)]
        most = _PIECE_BYTES // (sum(per_image) * self.element.size)
        batch = next((size for size in range(min(most, op.batch), 0, -1) if op.batch % size == 0), op.batch)
        if self.setting.tensor_cores:
            return
        if set(op.window.stride) == {1} and max(op.window.kernel, default=0) > 3:
            yield _Form(", with a large workspace", op, roomy=True)
        if batch < op.batch and batch * math.gcd(*per_image) % self.element.per_pack == 0:
            yield _Form(f", {batch} images at a time", replace(op, batch=batch), pieces=op.batch // batch)

    def candidates(self, direction: Direction) -> Iterator[Candidate]:
        can_fuse = direction == "forward" and self.libraries_can_fuse and not self.op.transposed
        for fused in [True, False] if can_fuse else [False]:
            for form in self._forms(direction):
                few = (
                    (can_fuse and not fused and self.setting.tensor_cores) or (fused and form.roomy) or form.pieces > 1
                )
                for number in range(_FEW if few else PLANS_TRIED):
                    name = f"cuDNN{' with its epilogue' * fused}{form.suffix} #{number}"
                    yield Candidate(name, functools.partial(self._build, name, direction, form, fused, number), fused)
