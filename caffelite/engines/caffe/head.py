"""What the GPU's convolutions and matrix products share: folding, the epilogue, and choosing methods by timing."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np

from ... import ops
from ...blob import Value
from ...devices import cuda
from ...devices.formats import Array, Extent, Format
from ...devices.launch import Launch
from ...devices.memory import allocate
from ...errors import EngineError
from .. import tuning
from ..kernel import Operands, Setting, TunedKernel, Unsupported
from ..operands import Workspace
from .channels import Channels, Coefficients
from .folding import fold_channels, fold_weights

Direction = Literal["forward", "weights", "data"]
_ORDINARY, _NAN = 0x3C, 0xFF  # in every byte, these make such a number of any type


class Arrays(NamedTuple):
    """`below` and `above` are the bottom and the top, or their diffs."""

    below: Array
    weights: Array  # for "weights", the gradient to add to, wide and in Caffe's layout
    above: Array
    bias: Array = None
    narrow_bias: Array = None  # zeros if there is no bias
    addend: Array = None
    slopes: Array = None


Method = Callable[[Operands, Arrays], list[Launch]]


class Candidate(NamedTuple):
    name: str
    build: Callable[[], Method]  # may raise Unsupported
    by_library: bool = False  # the library applies the epilogue


class _Timed(NamedTuple):
    name: str
    method: Method
    ms: float
    scratch: int


_SCRATCH_WORTH_ALL = 8 << 30  # bytes: a method must be 1% faster for every 80 MB more that it takes
_BRIEF_WORK, _BRIEF_SCRATCH = 1 << 30, 16 << 20  # up to which all methods are queued, and waited for once

# Some of the libraries' ReLUs turn NaN into 0, which would hide a net that has diverged.
_keeps_nan: dict[tuple[str, str], bool] = {}


def as_convolution(op: ops.Conv | ops.Gemm) -> ops.Conv:
    if isinstance(op, ops.Conv):
        return op
    return ops.Conv(op.rows, op.inputs, op.outputs, 1, ops.Window((), (), (), (), (), ()), epilogue=op.epilogue)


class HeadKernel(TunedKernel):
    """A subclass offers candidates for each direction, its best guess first."""

    op: ops.Conv | ops.Gemm
    reads_plain_input = False  # the bottom's data comes wide and in Caffe's layout
    takes_portions = True  # its methods honour the two gaps

    def __init__(self, op: ops.Conv | ops.Gemm, setting: Setting, channels_last: bool) -> None:
        super().__init__(op, setting)
        self.conv, self.channels_last = as_convolution(op), channels_last
        conv, window = self.conv, self.conv.window
        sides = [
            Extent(conv.batch, conv.channels, math.prod(window.input)),
            Extent(conv.batch, conv.filters, math.prod(window.output)),
        ]
        self._below, self._above = sides[::-1] if conv.transposed else sides
        self.weight_count = conv.filters * conv.channels // conv.groups * math.prod(window.kernel)
        self.work = self.weight_count * conv.batch * math.prod(window.output)  # multiplications
        self.outputs = Channels(self._above.as_rows() if channels_last else self._above, self.element)
        directions = get_args(Direction)[: 1 + setting.backward * (1 + setting.input_gradient)]
        portions = channels_last and self.takes_portions and not conv.transposed
        self._bottom_portion = setting.bottom_portions[0] if portions and not self.reads_plain_input else None
        self._top_portion = setting.top_portions[0] if portions else None
        try:
            chosen = {direction: self._choose(direction) for direction in directions}
        except Unsupported:
            if not self._bottom_portion:
                raise
            self._bottom_portion = None
            chosen = {direction: self._choose(direction) for direction in directions}
        self._methods = {direction: method for direction, (_, method, _) in chosen.items()}
        times = [ms for _, _, ms in chosen.values() if ms is not None]
        self.cost = sum(times) if len(times) == len(chosen) else None
        self.note = chosen["forward"][0].rpartition(" #")[0]

    def candidates(self, direction: Direction) -> Iterator[Candidate]:
        raise NotImplementedError

    @property
    def gap_below(self) -> int:
        """After each pixel's channels, in the bottom's data and diff."""
        return self._bottom_portion.data.channels - self._below.channels if self._bottom_portion else 0

    @property
    def gap_above(self) -> int:
        """Only a forward method that applies the epilogue itself meets this one."""
        return self._top_portion.data.channels - self._above.channels if self._top_portion else 0

    def with_epilogue(self, method: Method) -> Method:
        """For a forward method that computes only the product."""

        def run(io: Operands, arrays: Arrays) -> list[Launch]:
            given = Coefficients(bias=arrays.bias, slopes=arrays.slopes, activation=self.op.epilogue.activation)
            gap = self.gap_above
            if arrays.bias is None and arrays.addend is None and given.activation is None and not gap:
                return method(io, arrays)
            product = io.scratch(self._above.size, self.element.storage) if gap else arrays.above
            launches = method(io, arrays._replace(above=product))
            return [*launches, self.outputs.epilogue(product, arrays.above, given, arrays.addend, gap)]

        return run

    @property
    def has_bias(self) -> bool:
        return self.op.biased or bool(self.op.epilogue.norm) or self.op.epilogue.scale

    @property
    def libraries_can_fuse(self) -> bool:
        epilogue = self.op.epilogue
        return epilogue.activation in (None, ops.Pointwise("ReLU")) and (self.has_bias or epilogue != ops.Epilogue())

    def _built(self, direction: Direction, only: str | None = None) -> Iterator[tuple[str, Method]]:
        for name, build, by_library in self.candidates(direction):
            if only not in (None, name):
                continue
            try:
                method = build()
            except Unsupported:
                continue
            if only or not (by_library and self.op.epilogue.activation) or self._passes_nan(name, method):
                yield name, method

    def _passes_nan(self, name: str, method: Method) -> bool:
        if (key := (self._job("forward"), name)) not in _keeps_nan:
            io, arrays, first = Operands(Workspace()), self._samples("forward", _NAN), np.zeros(1, self.element.storage)
            cuda.clear(arrays.above)
            for launch in method(io, arrays):
                launch()
            cuda.download(first, arrays.above[:1])
            _keeps_nan[key] = bool(first[0])
        return _keeps_nan[key]

    def _choose(self, direction: Direction) -> tuple[str, Method, float | None]:
        conv, setting = self.conv, self.setting
        job = self._job(direction)
        if self.by_default and not setting.deterministic and self.work >= tuning.SMALLEST_TIMED:
            if (known := tuning.recall(job)) and (found := next(self._built(direction, known[0]), None)):
                return *found, known[1]
            layer = self.element, conv.channels, conv.filters, conv.groups, conv.window.kernel, conv.window.stride
            if tuning.may_time(layer, (conv.batch, conv.window.input)) and (times := self._time(direction)):
                name, method, ms, _ = min(times, key=lambda entry: entry.ms * (1 + entry.scratch / _SCRATCH_WORTH_ALL))
                tuning.remember(job, name, ms)
                return name, method, ms
        for name, method in self._built(direction):
            return name, method, None
        raise Unsupported("it has no method for this shape at this precision")

    def _job(self, direction: Direction) -> str:
        """All that a method's time depends on."""
        conv, epilogue = self.conv, self.op.epilogue
        sizes = conv.batch, conv.channels, conv.filters, conv.groups, *vars(conv.window).values(), self.op.transposed
        after = (
            self.has_bias,
            epilogue.add,
            Coefficients(activation=epilogue.activation).rectifier,
            self.libraries_can_fuse,
        )
        precision = "tf32" if self.setting.tf32 else self.element.name
        job = *sizes, self.gap_below, *(*after, self.gap_above) * (direction == "forward")
        return f"{type(self).__name__} {direction} {precision} {job}"

    def _samples(self, direction: Direction, byte: int) -> Arrays:
        def filled(count: int, format: Format) -> Array:
            cuda.fill_bytes(array := allocate(count, format), byte)
            return array

        def size(extent: Extent, gap: int) -> int:
            return extent._replace(channels=extent.channels + gap).size

        below = filled(size(self._below, self.gap_below), self.wide if self.reads_plain_input else self.plain)
        weights = filled(self.weight_count, self.wide if direction == "weights" else self.plain)
        arrays = Arrays(below, weights, filled(size(self._above, self.gap_above), self.plain))
        if direction != "forward":
            return arrays
        per_channel, narrow_bias = (filled(self._above.channels, format) for format in (self.wide, self.plain))
        addend = filled(self._above.size, self.plain) if self.op.epilogue.add else None
        return Arrays(*arrays[:3], per_channel if self.has_bias else None, narrow_bias, addend, per_channel)

    def _time(self, direction: Direction) -> list[_Timed]:
        """Empty if there is no room for a trial beside the net's own blobs."""
        try:
            arrays, failure = self._samples(direction, _ORDINARY), ""
        except MemoryError:
            return []
        trials, least = list[tuple[str, Method, Callable[[], float], int]](), math.inf
        queued = []  # holds their scratch memory
        for name, method in self._built(direction):
            io = Operands(Workspace())
            try:
                launches, scratch = method(io, arrays), sum(block.nbytes for block in io.owned)
                if self.work <= _BRIEF_WORK and scratch <= _BRIEF_SCRATCH:
                    queued.append(io)
                    ms = tuning.trial(launches, None)
                else:
                    ms = tuning.trial(launches, least)
                    least = min(least, ms())
                trials.append((name, method, ms, scratch))
            except EngineError as error:  # such as no room for its workspace
                failure = str(error)
        if failure and not trials:
            raise Unsupported(f"each of its methods failed, the last with: {failure}")
        return [_Timed(name, method, ms(), scratch) for name, method, ms, scratch in trials]

    def activation(self, value: Value) -> Format:
        """Also right for the weights: in all three the channels come just before the spatial axes."""
        axis = len(value.shape) - len(self.conv.window.kernel) - 1
        return (
            self.plain.with_channels_last(value.shape, axis)
            if self.channels_last and self.conv.window.kernel
            else self.plain
        )

    def _folded(self, io: Operands) -> tuple[tuple[Array, Array, Array], Sequence[Launch]]:
        folded, launches = fold_channels(io, self.op.epilogue, self._above.channels, self.element)
        weights, multiply = fold_weights(io, self.op, folded.factors, self.activation(io.params[0]))
        return (weights, folded.bias, folded.narrow_bias), [*launches, multiply]

    def _input(self, io: Operands, value: Value) -> Array:
        return io.read(value.data, self.wide if self.reads_plain_input else self.placed(value, self._bottom_portion)[0])

    def forward(self, io: Operands) -> list[Launch]:
        epilogue, format = self.op.epilogue, self.activation(io.params[0])
        if epilogue.norm or epilogue.scale:
            weights, bias, narrow_bias = io.derived(format, self._folded)
        elif self.op.biased:
            weights = io.read(io.params[0].data, format)
            bias, narrow_bias = (io.read(io.params[1].data, each) for each in (self.wide, self.plain))
        else:
            weights, bias = io.read(io.params[0].data, format), None
            narrow_bias = io.constant((0.0,) * self._above.channels, self.plain) if self.libraries_can_fuse else None
        addend = io.read(io.bottom[1].data, self.activation(io.top[0])) if epilogue.add else None
        slopes = (
            io.read(io.parts["activation"].params[0].data, self.wide)
            if isinstance(epilogue.activation, ops.PReLU)
            else None
        )
        launches = []
        for source, target in zip(io.bottom, io.top):
            x, y = self._input(io, source), io.write(target.data, self.placed(target, self._top_portion)[0])
            launches += self._methods["forward"](io, Arrays(x, weights, y, bias, narrow_bias, addend, slopes))
        return launches

    def _through_activation(self, io: Operands, target: Value) -> tuple[Value, list[Launch]]:
        """The value whose diff is the product's, and the launches that write it and add to the bias's gradient."""
        format, activation = self.activation(target), self.op.epilogue.activation
        if activation is None:
            if self.op.biased and io.learns[1]:
                aside = io.then(aside=True)
                aside.launches += self.outputs.gradients(
                    aside, aside.read(target.diff, format), aside.gradient(1, self.wide)
                )
            return target, []
        of_data, of_diff = self.placed(target, self._top_portion)
        y, dy, product = io.read(target.data, of_data), io.read(target.diff, of_diff), io.parts["head"].top
        sums = self.outputs.masked_sums(
            io, Coefficients(activation=activation), None, y, [dy], io.write(product.diff, format), of_diff.gap
        )
        of_bias = io.gradient(1, self.wide)
        return product, [sums.launch] + ([] if of_bias is None else [self.outputs.add_totals(sums, of_bias)])

    def backward(self, io: Operands) -> list[Launch]:
        launches = []
        for source, target, wanted in zip(io.bottom, io.top, io.propagate_down):
            product, masking = self._through_activation(io, target)
            launches += masking
            if wanted:
                step = io.then()
                weights, dy = (
                    step.read(io.params[0].data, self.activation(io.params[0])),
                    step.read(product.diff, self.activation(target)),
                )
                dx = step.write(source.diff, self.placed(source, self._bottom_portion)[1])
                step.launches += self._methods["data"](step, Arrays(dx, weights, dy))
            if io.learns[0]:
                step = io.then(aside=wanted)  # after a first layer there is nothing left to overlap
                x, dy = self._input(step, source), step.read(product.diff, self.activation(target))
                step.launches += self._methods["weights"](step, Arrays(x, step.gradient(0, self.wide), dy))
        return launches


def faster(first: HeadKernel, make_other: Callable[[], HeadKernel]) -> HeadKernel:
    """The first, unless it has been timed and the other has a better time."""
    with contextlib.suppress(Unsupported):
        if first.cost is not None and ((other := make_other()).cost or math.inf) < first.cost:
            return other
    return first
