"""The order of work in a recurrent layer, which the engines share. Each brings its products and its cells.

Forward: one product for all steps' inputs, then for each step a product and a cell. Backward: a cell and a product for
each step, then each weight's gradient as one product. An engine may walk the steps in its own way.

What enters a product is in the kernel's element; the gates, the states and the gradients that pass from step to step
are wide.
"""

from typing import Any, NamedTuple

from .. import ops
from ..devices.convert import converter
from ..devices.formats import Array, Element
from ..devices.launch import Launch
from .kernel import Operands, Setting, TunedKernel, Unsupported

MOST_STEPS = 1 << 14  # each has launches of its own, which take time to bind and some kilobytes to keep


class Rows(NamedTuple):
    """A row-major matrix, which runs to the end of its array or less far."""

    array: Array
    element: Element
    rows: int
    columns: int

    def part(self, index: int, rows: int, count: int = 1) -> "Rows":
        """`count` blocks of so many rows, from the block `index` on."""
        return self._replace(array=self.array[index * rows * self.columns :], rows=count * rows)


class Feed(NamedTuple):
    """fed = marks * state. Here and below a row whose mark is 0 gives zeros, and absent marks are ones."""

    state: Array
    marks: Array
    fed: Array


class Advance(NamedTuple):
    """One step: adds the bias and any static part to the gates, and from them writes y and the rest that are given."""

    gates: Array
    bias: Array
    y: Array  # the new hidden state, in the kernel's element
    static: Array = None
    marks: Array = None
    next_marks: Array = None
    cell_before: Array = None
    cell: Array = None
    hidden: Array = None
    fed: Array = None  # next_marks * hidden


class Retreat(NamedTuple):
    """One step back: writes of_gates, from the hidden state's gradient, which is dy + next_marks * of_fed."""

    saved: Array  # an LSTM's gates, or the result of an RNN's tanh
    dy: Array
    of_gates: Array
    of_fed: Array = None
    marks: Array = None
    next_marks: Array = None
    cell_before: Array = None
    cell: Array = None
    of_cell: Array = None  # becomes that of the cell before


class AllForward(NamedTuple):
    """The arrays of all the steps. Those of the states start with the one before the first step."""

    gates: Array
    bias: Array
    y: Array
    static: Array
    marks: Array
    hiddens: Array
    cells: Array


class AllBackward(NamedTuple):
    """`of_fed` and `of_cell` start as the last states' gradients, and end as the first's, `of_fed` without its mark."""

    saved: Array
    dy: Array
    of_gates: Array
    marks: Array
    cells: Array
    of_fed: Array
    of_cell: Array


class RecurrentKernel(TunedKernel):
    op: ops.Recurrent

    def __init__(self, op: ops.Recurrent, setting: Setting) -> None:
        super().__init__(op, setting)
        if 0 in (op.streams, op.static_inputs):
            raise Unsupported("one of its inputs is empty")
        if op.steps > MOST_STEPS:
            raise Unsupported(f"it has more than {MOST_STEPS} steps")
        self.channels_last = False
        self.all_rows, self.all_gates = op.steps * op.streams, op.width * (4 if op.lstm else 1)

    def weights(self, io: Operands, index: int, transposed: bool) -> Any:
        """A parameter, in the form that `multiply` wants."""
        raise NotImplementedError

    def multiply(self, a: Rows, weights: Any, result: Rows, add: bool = False) -> Launch:
        raise NotImplementedError

    def add_outer(self, io: Operands, a: Rows, b: Rows, total: Array) -> list[Launch]:
        """total += transpose(a) b."""
        raise NotImplementedError

    def add_rows(self, io: Operands, a: Rows, total: Array) -> list[Launch]:
        raise NotImplementedError

    def clear(self, array: Array) -> Launch:
        raise NotImplementedError

    def cell(self, rows: int, width: int, arrays: Feed | Advance | Retreat) -> Launch:
        raise NotImplementedError

    def _scratch(self, io: Operands, rows: int, columns: int, wide: bool = False) -> Rows:
        element = self.element.wide if wide else self.element
        return Rows(io.scratch(rows * columns, element.storage), element, rows, columns)

    def _copy(self, source: Array, target: Array) -> Launch:
        """Of one state."""
        return converter(self.op.streams * self.op.width, source, self.wide, target, self.wide)

    def _feed(self, state: Rows, marks: Array, fed: Array) -> Launch:
        return self.cell(state.rows, state.columns, Feed(state.array, marks, fed))

    def _saved(self, gates: Array, states: Array) -> tuple[Rows, list[Rows]]:
        op, wide = self.op, self.element.wide
        every = Rows(states, wide, 0, op.width)
        each = [every.part(at, self.all_rows + op.streams) for at in range(1 + op.lstm)]
        return Rows(gates, wide, self.all_rows, self.all_gates), each

    def _marks(self, io: Operands) -> Array:
        return io.read(io.bottom[1].data, self.wide) if self.op.marked else None

    def _at(self, array: Array, step: int, columns: int) -> Array:
        """From that step's rows on."""
        return None if array is None else array[step * self.op.streams * columns :]

    def _marks_around(self, marks: Array, step: int) -> tuple[Array, Array]:
        return self._at(marks, step, 1), self._at(marks, step + 1, 1) if step + 1 < self.op.steps else None

    def steps_forward(self, io: Operands, every: AllForward) -> list[Launch]:
        streams, width, wide = self.op.streams, self.op.width, self.element.wide
        fed, recurrent = self._scratch(io, streams, width), self.weights(io, self.op.recurrent_at, True)
        launches = [self._feed(Rows(every.hiddens, wide, streams, width), every.marks, fed.array)]
        for step in range(self.op.steps):
            gates = Rows(self._at(every.gates, step, self.all_gates), wide, streams, self.all_gates)
            ends = gates.array, every.bias, self._at(every.y, step, width), every.static
            cells = (self._at(every.cells, at, width) for at in (step, step + 1))
            hidden = self._at(every.hiddens, step + 1, width)
            arrays = Advance._make((*ends, *self._marks_around(every.marks, step), *cells, hidden, fed.array))
            launches += [self.multiply(fed, recurrent, gates, add=True), self.cell(streams, width, arrays)]
        return launches

    def steps_backward(self, io: Operands, every: AllBackward) -> list[Launch]:
        streams, width, launches = self.op.streams, self.op.width, []
        of_fed = Rows(every.of_fed, self.element.wide, streams, width)
        recurrent = self.weights(io, self.op.recurrent_at, False)
        for step in reversed(range(self.op.steps)):
            own = Rows(self._at(every.of_gates, step, self.all_gates), self.element, streams, self.all_gates)
            ends = self._at(every.saved, step, self.all_gates), self._at(every.dy, step, width), own.array, every.of_fed
            cells = (self._at(every.cells, at, width) for at in (step, step + 1))
            arrays = Retreat._make((*ends, *self._marks_around(every.marks, step), *cells, every.of_cell))
            launches += [self.cell(streams, width, arrays), self.multiply(own, recurrent, of_fed)]
        return launches

    def _input(self, io: Operands, position: int) -> Rows:
        rows = self.op.streams if position else self.all_rows
        return Rows(io.read(io.bottom[position].data, self.plain), self.element, rows, io.params[position].shape[1])

    def _ends(self, io: Operands, count: int) -> tuple[list[Array], list[Array]]:
        """Where the first states come from, and where the last go. Without markers there is neither."""
        if self.op.exposed:
            first = [io.read(value.data, self.wide) for value in io.bottom[-count:]]
            return first, [io.write(value.data, self.wide) for value in io.top[1:]]
        carried = [io.update(value.data, self.wide) for value in io.carried]
        parts = [whole[at * self.op.streams * self.op.width :] for whole in carried for at in range(count)]
        return parts, parts

    def forward(self, io: Operands) -> list[Launch]:
        op, streams, width, marks = self.op, self.op.streams, self.op.width, self._marks(io)
        if self.setting.backward:
            gates, states = self._saved(*(io.write(value.data, self.wide) for value in io.saved))
        else:
            gates, states = self._saved(*(io.scratch(value.count, self.element.wide.storage) for value in io.saved))
        launches, static = [self.multiply(self._input(io, 0), self.weights(io, 0, True), gates)], None
        if op.static_inputs:
            product = self._scratch(io, streams, self.all_gates, wide=True)
            launches.append(self.multiply(self._input(io, 2), self.weights(io, 2, True), product))
            static = product.array

        first, last = self._ends(io, len(states))
        for at, state in enumerate(states):
            launches.append(self._copy(first[at], state.array) if first else self.clear(state.array[: streams * width]))
        y, bias = io.write(io.top[0].data, self.plain), io.read(io.params[op.bias_at].data, self.wide)
        outputs = Rows(y, self.element, self.all_rows, width) if op.lstm else self._scratch(io, self.all_rows, width)
        hiddens, cells = states[0].array, states[1].array if op.lstm else None
        launches += self.steps_forward(io, AllForward(gates.array, bias, outputs.array, static, marks, hiddens, cells))
        launches += [self._copy(state.part(op.steps, streams).array, to) for state, to in zip(states, last)]
        if op.lstm:
            return launches
        product, bias = self._scratch(io, self.all_rows, width, wide=True), io.read(io.params[-1].data, self.wide)
        launches.append(self.multiply(outputs, self.weights(io, len(io.params) - 2, True), product))
        return [*launches, self.cell(self.all_rows, width, Advance(product.array, bias, y))]

    def _product_back(
        self, io: Operands, at: int, x: Rows, dy: Rows, dx: Array = None, bias: int | None = None
    ) -> list[Launch]:
        launches = []
        if (of_weights := io.gradient(at, self.wide)) is not None:
            launches += self.add_outer(io, dy, x, of_weights)
        if bias is not None and (of_bias := io.gradient(bias, self.wide)) is not None:
            launches += self.add_rows(io, dy, of_bias)
        if dx is not None:
            launches.append(self.multiply(dy, self.weights(io, at, False), x._replace(array=dx)))
        return launches

    def _diff(self, io: Operands, position: int) -> Array:
        return io.write(io.bottom[position].diff, self.plain) if io.propagate_down[position] else None

    def backward(self, io: Operands) -> list[Launch]:
        op, streams, width, marks = self.op, self.op.streams, self.op.width, self._marks(io)
        gates, states = self._saved(*(io.read(value.data, self.wide) for value in io.saved))
        dy, launches = Rows(io.read(io.top[0].diff, self.plain), self.element, self.all_rows, width), []
        of_gates, fed = self._scratch(io, self.all_rows, self.all_gates), self._scratch(io, self.all_rows, width)
        if not op.lstm:  # through its output layer, for which the two arrays are free as yet
            arrays, last = Retreat(io.read(io.top[0].data, self.wide), dy.array, of_gates.array), len(io.params) - 1
            launches.append(self.cell(self.all_rows, width, arrays))
            launches.append(self._feed(states[0].part(1, streams, op.steps), None, fed.array))
            dy = self._scratch(io, self.all_rows, width)
            launches += self._product_back(io, last - 1, fed, of_gates, dy.array, bias=last)

        of_fed, of_cell = (self._scratch(io, streams, width, wide=True) for _ in range(2))
        for at, diff in enumerate((of_fed, of_cell)[: len(states)], 1):
            own = diff.array[: streams * width]
            launches.append(self._copy(io.read(io.top[at].diff, self.wide), own) if op.exposed else self.clear(own))
        saved, cells = (gates.array, states[1].array) if op.lstm else (states[0].part(1, streams).array, None)
        every = AllBackward(saved, dy.array, of_gates.array, marks, cells, of_fed.array, of_cell.array)
        launches += self.steps_backward(io, every)
        for at, (diff, factors) in enumerate([(of_fed, marks), (of_cell, None)][: len(states) * op.exposed]):
            if (target := self._diff(io, at - len(states))) is not None:
                launches.append(self._feed(diff, factors, target))

        launches.append(self._feed(states[0].part(0, streams, op.steps), marks, fed.array))
        launches += self._product_back(io, op.recurrent_at, fed, of_gates)
        launches += self._product_back(io, 0, self._input(io, 0), of_gates, self._diff(io, 0), bias=op.bias_at)
        return launches + self._static_back(io, of_gates) if op.static_inputs else launches

    def _static_back(self, io: Operands, of_gates: Rows) -> list[Launch]:
        total, narrowed = (self._scratch(io, self.op.streams, self.all_gates, wide) for wide in (True, False))
        by_step = of_gates._replace(rows=self.op.steps, columns=total.rows * total.columns)
        return [
            self.clear(total.array[: by_step.columns]),
            *self.add_rows(io, by_step, total.array),
            self._feed(total, None, narrowed.array),
            *self._product_back(io, 2, self._input(io, 2), narrowed, self._diff(io, 2)),
        ]
