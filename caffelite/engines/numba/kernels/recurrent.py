"""The cells of LSTM and RNN. An LSTM's gates lie side by side in the order input, forget, output, candidate."""

from typing import Any

from .arguments import LANES, CellAdvance, CellFeed, CellRetreat, Streams
from .compiler import inlined
from .maths import sigmoid, tanh
from .memory import fetch, load, present, store
from .vectors import full, where


@inlined
def _rows(streams: Streams, unit: int) -> range:
    return range(unit * streams.unit_rows, min((unit + 1) * streams.unit_rows, streams.rows))


@inlined
def _continued(value: Any, marks: Any, row: int) -> Any:
    """A new sequence starts from zeros, even if the last one ended in NaN."""
    if not present(marks):
        return value
    return full(value, 0) if marks[row] == 0 else value * marks[row]


@inlined
def feed(given: CellFeed, unit: int) -> None:
    width = given.streams.width
    for row in _rows(given.streams, unit):
        for j in range(0, width, LANES):
            at = row * width + j
            store(given.fed, at, width - j, _continued(fetch(given.state, at), given.marks, row))


@inlined
def _gate(given: CellAdvance, start: int, j: int, count: int) -> Any:
    total = load(given.gates, start + j, count, 0) + fetch(given.bias, j)
    if present(given.static):
        total = total + fetch(given.static, start + j)
    store(given.gates, start + j, count, total)
    return total


@inlined
def advance(given: CellAdvance, unit: int) -> None:
    width = given.streams.width
    for row in _rows(given.streams, unit):
        for j in range(0, width, LANES):
            at, count = row * width + j, width - j
            if given.lstm:
                start = 4 * row * width
                entering = sigmoid(_gate(given, start, j, count)) * tanh(_gate(given, start, j + 3 * width, count))
                kept = sigmoid(_gate(given, start, j + width, count)) * fetch(given.cell_before, at)
                cell = _continued(kept, given.marks, row) + entering
                store(given.cell, at, count, cell)
                hidden = sigmoid(_gate(given, start, j + 2 * width, count)) * tanh(cell)
            else:
                hidden = tanh(_gate(given, row * width, j, count))
            store(given.y, at, count, hidden)
            if present(given.hidden):
                store(given.hidden, at, count, hidden)
                store(given.fed, at, count, _continued(hidden, given.next_marks, row))


@inlined
def _store_clipped(given: CellRetreat, at: int, count: int, value: Any) -> None:
    store(
        given.of_gates, at, count, where(value > given.clip, given.clip, where(value < -given.clip, -given.clip, value))
    )


@inlined
def retreat(given: CellRetreat, unit: int) -> None:
    width = given.streams.width
    for row in _rows(given.streams, unit):
        for j in range(0, width, LANES):
            at, count = row * width + j, width - j
            dh = fetch(given.dy, at)
            if present(given.of_fed):
                dh = dh + _continued(fetch(given.of_fed, at), given.next_marks, row)
            if not given.lstm:
                hidden = fetch(given.saved, at)
                store(given.of_gates, at, count, dh * (1 - hidden * hidden))
                continue
            first = 4 * row * width + j
            entering, forgetting = sigmoid(fetch(given.saved, first)), sigmoid(fetch(given.saved, first + width))
            leaving = sigmoid(fetch(given.saved, first + 2 * width))
            candidate, squashed = tanh(fetch(given.saved, first + 3 * width)), tanh(fetch(given.cell, at))
            dc = fetch(given.of_cell, at) + dh * leaving * (1 - squashed * squashed)
            of_forgetting = dc * fetch(given.cell_before, at) * forgetting * (1 - forgetting)
            _store_clipped(given, first, count, dc * candidate * entering * (1 - entering))
            _store_clipped(given, first + width, count, _continued(of_forgetting, given.marks, row))
            _store_clipped(given, first + 2 * width, count, dh * squashed * leaving * (1 - leaving))
            _store_clipped(given, first + 3 * width, count, dc * entering * (1 - candidate * candidate))
            store(given.of_cell, at, count, _continued(dc * forgetting, given.marks, row))
