"""LSTM, RNN and Lstm over (steps, streams, ...), and LSTMUnit, which is one LSTM step without its weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from .. import ops
from ..blob import Value
from ..devices.formats import Array, Shape
from ..errors import ModelError
from ..layer import Blobs, register_layer
from ..proto import caffe_pb2
from .base import ArrayLayer, Traits, positive, sigmoid


class _Cell:
    """One LSTM step. The gates lie side by side in the order input, forget, output, candidate."""

    def __init__(self, xp: Any, gates: Array, cell_before: Array, continues: Array) -> None:
        self.xp, self._before, self._continues = xp, cell_before, continues
        *gated, candidate = xp.split(gates, 4, axis=-1)
        self._input, self._forget, self._output = (sigmoid(xp, gate) for gate in gated)
        self._candidate = xp.tanh(candidate)
        self.cell = _continued(xp, self._forget * cell_before, continues) + self._input * self._candidate
        self._squashed = xp.tanh(self.cell)
        self.hidden = self._output * self._squashed

    def gradients(self, of_cell: Array, of_hidden: Array) -> tuple[Array, Array]:
        """Those of the gates, and of the cell before."""
        of_cell = of_cell + of_hidden * self._output * (1 - self._squashed**2)
        of_before = _continued(self.xp, of_cell * self._forget, self._continues)
        of_gates = [
            of_cell * self._candidate * self._input * (1 - self._input),
            _continued(self.xp, of_cell * self._before * self._forget * (1 - self._forget), self._continues),
            of_hidden * self._squashed * self._output * (1 - self._output),
            of_cell * self._input * (1 - self._candidate**2),
        ]
        return self.xp.concatenate(of_gates, axis=-1), of_before


def _continued(xp: Any, state: Array, continues: Array) -> Array:
    """A new sequence starts from zeros, even if the last one ended in NaN."""
    return xp.where(continues == 0, 0, continues * state)


class _RecurrentLayer(ArrayLayer):
    """The bottoms are x, the markers that are 0 where a sequence starts, an optional input that is the same at every
    step and, with `expose_hidden`, the first states. Otherwise the states carry over from the last forward pass.
    """

    traits = Traits(bottoms=(2, 5), tops=(1, 3), backward_reads="both", labels=(1,))
    settings_field = "recurrent_param"
    _gates: int  # vectors that each step computes
    _states: int  # vectors that each step hands on; the hidden one is first
    _exposed, _has_static, _marked, _clip = 0, False, True, math.inf
    _bias: int  # positions among the parameters
    _recurrent: int

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        settings = self.settings
        self._width = positive("num_output", settings.num_output)
        self._exposed = exposed = self._states * settings.expose_hidden
        if len(bottom) - exposed not in (2, 3) or len(top) != 1 + exposed:
            raise ModelError(
                f"has {len(bottom)} bottoms and {len(top)} tops; with expose_hidden {settings.expose_hidden} "
                f"it takes {2 + exposed} or {3 + exposed} bottoms and {1 + exposed} tops"
            )
        self._has_static = len(bottom) - exposed == 3
        self._sizes = self._input_sizes(bottom)
        rows = self._gates * self._width
        self.add_param((rows, positive("the size of an input", self._sizes[0])), settings.weight_filler)
        self.add_param((rows,), settings.bias_filler)
        for columns in (*self._sizes[1:], self._width):
            self.add_param((rows, columns), settings.weight_filler)
        self._bias, self._recurrent = 1, len(self.blobs) - 1

    def _input_sizes(self, bottom: Blobs) -> list[int]:
        return [math.prod(bottom[0].shape[2:])] + [math.prod(bottom[2].shape[1:]) for _ in range(self._has_static)]

    def _check_shapes(self, shapes: list[Shape]) -> None:
        if len(shapes[0]) < 2 or shapes[1] != shapes[0][:2] or (self._has_static and shapes[2][:1] != shapes[1][1:]):
            raise ModelError(
                f"needs x of shape (steps, streams, ...), markers of shape (steps, streams) and any static input "
                f"of shape (streams, ...), not {', '.join(map(str, shapes))}"
            )

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        self._check_shapes(shapes := [blob.shape for blob in bottom])
        if self._input_sizes(bottom) != self._sizes:
            raise ModelError(f"its weights take inputs of sizes {self._sizes}, not {self._input_sizes(bottom)}")
        steps, streams = self._lead = positive("the number of steps", shapes[0][0]), shapes[0][1]
        state = 1, streams, self._width
        if any(shape != state for shape in shapes[len(shapes) - self._exposed :]):
            raise ModelError(f"each first state must have shape {state}, not {shapes[-self._exposed :]}")
        for blob in top:
            blob.reshape((steps, streams, self._width) if blob is top[0] else state)
        self.save_for_backward((steps, streams, self._gates * self._width), (self._states, steps + 1, *state[1:]))
        carried = self._states, streams, self._width
        if self._marked and not self._exposed and [value.shape for value in self.carried_values] != [carried]:
            self._carry(carried)

    def make_up_indices(self, position: int, array: Array, image: Shape, random: Any) -> None:
        array[1:] = 1

    def flops(self, bottom: Blobs, top: Blobs) -> int:
        return 2 * math.prod(self._lead) * sum(blob.count for blob in self.blobs if len(blob.shape) == 2)

    def op(self) -> ops.Op:
        sizes = *self._lead, self._sizes[0], self._width, self._sizes[1] if self._has_static else None
        wiring = self._marked, bool(self._exposed), self._bias, self._recurrent
        return ops.Recurrent(self._gates == 4, *sizes, *wiring, self._clip)

    def _markers(self, bottom: Blobs) -> Array:
        shape = *self._lead, 1
        return bottom[1].data.reshape(shape) if self._marked else self.xp.ones(shape, bottom[0].data.dtype)

    def _carry(self, shape: tuple[int, ...]) -> None:
        self.carried_values = self.carried_values or [Value(self.blobs.element)]
        self.carried_values[0].reshape(shape)
        self.carried_values[0].data.expose(gpu=False)[...] = 0

    def _step(self, gates: Array, before: Array, continues: Array) -> Sequence[Array]:
        raise NotImplementedError

    def _step_back(self, gates: Array, before: Array, continues: Array, diffs: list[Array]) -> Array:
        """Return the gates' gradient, and leave in `diffs[1:]` those of the states before."""
        raise NotImplementedError

    def _emit(self, hidden: Array) -> Array:
        return hidden

    def _emit_back(self, hidden: Array, y: Array, dy: Array) -> Array:
        return dy

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        xp, (steps, streams), weights = self.xp, self._lead, [blob.data for blob in self.blobs]
        gates = bottom[0].data.reshape(steps * streams, -1) @ weights[0].T + weights[self._bias]
        gates = gates.reshape(steps, streams, -1)
        if self._has_static:
            gates += bottom[2].data.reshape(streams, -1) @ weights[2].T
        states, continues = xp.empty(self.saved_values[1].shape, gates.dtype), self._markers(bottom)
        first = [blob.data for blob in bottom[len(bottom) - self._exposed :]]
        states[:, 0] = xp.concatenate(first) if self._exposed else self.carried[0].data if self._marked else 0
        for step in range(steps):
            gates[step] += _continued(xp, states[0, step], continues[step]) @ weights[self._recurrent].T
            for at, state in enumerate(self._step(gates[step], states[:, step], continues[step])):
                states[at, step + 1] = state
        top[0].data[...] = self._emit(states[0, 1:])
        for blob, values in [*zip(top[1:], states[:, -1]), *zip(self.carried, [states[:, -1]])]:
            blob.data[...] = values
        for blob, values in zip(self.saved, (gates, states)):
            blob.data[...] = values

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        xp, (gates, states), continues = self.xp, (blob.data for blob in self.saved), self._markers(bottom)
        from_above, of_gates = self._emit_back(states[0, 1:], top[0].data, top[0].diff), xp.empty_like(gates)
        diffs = [blob.diff[0] for blob in top[1:]] or list(xp.zeros_like(states[:, 0]))
        for step in reversed(range(len(gates))):
            diffs[0] = diffs[0] + from_above[step]
            of_gates[step] = self._step_back(gates[step], states[:, step], continues[step], diffs)
            if self._clip < math.inf:
                of_gates[step] = of_gates[step].clip(-self._clip, self._clip)
            diffs[0] = _continued(xp, of_gates[step] @ self.blobs[self._recurrent].data, continues[step])
        for at in range(-self._exposed, 0):
            if propagate_down[at]:
                bottom[at].diff[...] = diffs[at]
        self._product_back(self._recurrent, _continued(xp, states[0, :-1], continues), of_gates)
        self._product_back(0, bottom[0].data, of_gates, bottom[0].diff, bias=self._bias)
        if self._has_static:
            self._product_back(2, bottom[2].data, of_gates.sum(axis=0), bottom[2].diff)

    def _product_back(self, at: int, x: Array, dy: Array, dx: Array = None, bias: int | None = None) -> None:
        weights = self.blobs[at]
        dy = dy.reshape(-1, weights.shape[0])
        if self.learns[at]:
            weights.diff[...] += dy.T @ x.reshape(len(dy), -1)
        if bias is not None and self.learns[bias]:
            self.blobs[bias].diff[...] += dy.sum(axis=0, dtype=float)
        if dx is not None:
            dx[...] = (dy @ weights.data).reshape(dx.shape)


@register_layer("LSTM")
class LSTMLayer(_RecurrentLayer):
    """c = f * c' + i * g and h = o * tanh(c), where the gates are affine in x and h'. The states are h and c."""

    _gates, _states = 4, 2

    def _step(self, gates: Array, before: Array, continues: Array) -> Sequence[Array]:
        step = _Cell(self.xp, gates, before[1], continues)
        return step.hidden, step.cell

    def _step_back(self, gates: Array, before: Array, continues: Array, diffs: list[Array]) -> Array:
        of_gates, diffs[1] = _Cell(self.xp, gates, before[1], continues).gradients(diffs[1], diffs[0])
        return of_gates


@dataclass(frozen=True)
class LstmSettings:
    num_output: int
    clipping_threshold: float = 0.0  # if above 0, a bound on the gates' gradients
    weight_filler: caffe_pb2.FillerParameter | None = None
    bias_filler: caffe_pb2.FillerParameter | None = None
    batch_size: int | None = None


@register_layer("Lstm", lstm_param=LstmSettings)
class ForkLstmLayer(LSTMLayer):
    """The LSTM of CTPN and the OCR forks. Its bias is its last parameter, and its markers are optional."""

    traits = replace(LSTMLayer.traits, bottoms=(1, 2), tops=(1, 1))
    settings_field = ""
    spelt_exactly = True  # MyCaffe's "lstm" is LSTM
    _recurrent, _bias = 1, 2

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        settings, self._marked, self._sizes = self.settings, len(bottom) == 2, self._input_sizes(bottom)
        self._check_shapes([blob.shape for blob in bottom])
        if settings.batch_size not in (None, bottom[0].shape[1]):
            raise ModelError(
                f"batch_size is {settings.batch_size}, but x of shape {bottom[0].shape} has {bottom[0].shape[1]} "
                "streams. If its first axis holds both steps and streams, Reshape it to (steps, streams, ...)"
            )
        self._width = width = positive("num_output", settings.num_output)
        self._clip = settings.clipping_threshold if settings.clipping_threshold > 0 else math.inf
        for columns in positive("the size of an input", self._sizes[0]), width:
            self.add_param((4 * width, columns), settings.weight_filler)
        self.add_param((4 * width,), settings.bias_filler)

    def _check_shapes(self, shapes: list[Shape]) -> None:
        if len(shapes[0]) < 3 or any(math.prod(shape) != math.prod(shapes[0][:2]) for shape in shapes[1:]):
            raise ModelError(
                "needs x of shape (steps, streams, inputs, ...), and in any second bottom a marker for each step of "
                f"each stream, not {', '.join(map(str, shapes))}"
            )

    def make_up_indices(self, position: int, array: Array, image: Shape, random: Any) -> None:
        array.reshape(-1)[self._lead[1] :] = 1


@register_layer("RNN")
class RNNLayer(_RecurrentLayer):
    """h = tanh(W x + b + U h'), and y = tanh(V h + c)."""

    _gates, _states = 1, 1

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        super().setup(bottom, top)
        self.add_param((self._width, self._width), self.settings.weight_filler)
        self.add_param((self._width,), self.settings.bias_filler)

    def _step(self, gates: Array, before: Array, continues: Array) -> Sequence[Array]:
        return [self.xp.tanh(gates)]

    def _step_back(self, gates: Array, before: Array, continues: Array, diffs: list[Array]) -> Array:
        return diffs[0] * (1 - self.xp.tanh(gates) ** 2)

    def _emit(self, hidden: Array) -> Array:
        return self.xp.tanh(hidden @ self.blobs[-2].data.T + self.blobs[-1].data)

    def _emit_back(self, hidden: Array, y: Array, dy: Array) -> Array:
        of_hidden = self.xp.empty_like(hidden)
        self._product_back(-2, hidden, dy * (1 - y * y), of_hidden, bias=-1)
        return of_hidden


@register_layer("LSTMUnit")
class LSTMUnitLayer(ArrayLayer):
    """From the cell before (1, streams, width), the gates (1, streams, 4 * width) and markers, the new c and h."""

    traits = replace(_RecurrentLayer.traits, bottoms=(3, 3), tops=(2, 2), backward_reads="bottom", labels=(2,))

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        cell, gates, markers = (blob.shape for blob in bottom)
        if len(cell) != 3 or cell[0] != 1 or gates != (*cell[:2], 4 * cell[2]) or markers != cell[:2]:
            raise ModelError(
                f"needs shapes (1, streams, width), (1, streams, 4 * width) and (1, streams), "
                f"not {cell}, {gates} and {markers}"
            )
        for blob in top:
            blob.reshape(cell)

    def _cell(self, bottom: Blobs) -> _Cell:
        return _Cell(self.xp, bottom[1].data, bottom[0].data, bottom[2].data[:, :, None])

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        step = self._cell(bottom)
        top[0].data[...], top[1].data[...] = step.cell, step.hidden

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        gradients = self._cell(bottom).gradients(top[0].diff, top[1].diff)
        for blob, wanted, gradient in zip(bottom, propagate_down, reversed(gradients)):
            if wanted:
                blob.diff[...] = gradient
