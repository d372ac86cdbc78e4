"""Each layer alone on each engine: its time, and its error against the plain maths in float64."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..blob import Value, blob_of
from ..devices.formats import Array
from ..devices.mode import gpu_mode, synchronize
from ..engines import Registry, usable_engines
from ..errors import EngineError
from ..layers.base import peek
from ..net import TRAIN, Net
from ..net.subnet import Subnet
from ..plan.node import Node
from ..plan.tasks import LayerTask
from ..process.randomness import set_random_seed
from ..reports.summary import heading
from ..reports.tables import named_rows
from .samples import noise, reads_indices, relative_error, sample

_WARM_UPS = 2  # after the pass that is checked: to capture, and to replay
_LARGEST_ERROR = 0.05  # of an engine that may be chosen
_BITS = {"fp16": 11, "bf16": 8}


class Result(NamedTuple):
    ms: float
    error: float


class Trial(NamedTuple):
    engine: str
    forward: Result
    backward: Result | None


class Comparison(NamedTuple):
    node: Node
    trials: list[Trial]
    fastest: str | None


def best_ms(run: Callable[[], None], iterations: int) -> float:
    times = []
    for _ in range(_WARM_UPS + iterations):
        start = time.perf_counter()
        run()
        if gpu_mode():
            synchronize()
        times.append(time.perf_counter() - start)
    return 1000 * min(times[_WARM_UPS:])


def fill_blank_parameters(net: Net) -> None:
    """A deploy net has no fillers, and weights of zero would hide every error."""
    for node in net.graph.nodes:
        for at, blob in enumerate(node.layer.blobs):
            if not peek(blob).any():
                values = noise(blob.shape, at) / math.sqrt(math.prod(blob.shape[1:]))
                blob.data[...] = np.abs(values) + 0.5 if node.traits.is_statistic(at) else values


def compare(net: Net, iterations: int, trained: bool) -> Iterator[Comparison]:
    """With `trained` weights each layer reads what the layers before it give. Others would fade or overflow, so
    then it reads noise, apart from labels and the like.
    """
    graph = net.graph
    nodes, values = graph.written_nodes(), dict[Value, Array]()
    last_reader = {graph.origin(value): node for node in nodes for value in node.bottom}
    for node in nodes:
        if node.traits.role == "input" or hasattr(node.layer, "set_arrays"):
            values |= {value: sample(graph, value, value.shape) for value in node.top}
        elif not (node.bottom or node.params):  # a data layer, which the net has opened already
            LayerTask(node, backward=False).run_unbound(on_gpu=False)
            values |= {value: peek(blob_of(value)).astype(np.float32) for value in node.top}
        elif node.top:
            inputs = {}
            for at, value in enumerate(graph.origin(value) for value in node.bottom):
                given = values[value] if trained else noise(values[value].shape, at)
                inputs[value] = values[value] if reads_indices(node, at) else _rounded(given, node.precision)
            tops, trials = _try_engines(net, node, inputs, iterations)
            values |= {value: array.astype(np.float32) for value, array in zip(node.top, tops)}
            yield Comparison(node, trials, _fastest(trials, net.graph.phase == TRAIN))
        values = {v: array for v, array in values.items() if v in last_reader and last_reader[v].index > node.index}


def _rounded(array: Array, precision: str) -> Array:
    """Every engine starts from the same numbers, so that rounding an input cannot pass for an engine's error."""
    if precision not in _BITS:
        return array
    fractions, exponents = np.frexp(array)
    return np.ldexp(np.round(np.ldexp(fractions, _BITS[precision])), exponents - _BITS[precision])


def _try_engines(net: Net, node: Node, inputs: dict[Value, Array], iterations: int) -> tuple[list[Array], list[Trial]]:
    precision = node.precision

    def alone(engine: str, precision: str, backward: bool) -> Subnet | None:
        """None if another engine would do the work."""
        single = Subnet(net, [node], node.top, precision, backward)
        for value, array in inputs.items():
            single.set_input(value, array)
        plan = single.net.plan
        plan.prefer("DEFAULT")
        plan.reshape(unplanned_too=False)
        try:
            plan.set_engine([single.nodes[node]], engine)
            return single if plan.choices()[single.nodes[node]].engine == engine else None
        except EngineError:
            return None

    def forward(single: Subnet) -> list[Array]:
        set_random_seed(0)
        single.net.forward_pass()
        return [peek(single.blob(value)).copy() for value in node.top]

    def backward(single: Subnet) -> list[Array]:
        twin = single.nodes[node]
        for at, value in enumerate(node.top):
            single.blob(value).diff[...] = _rounded(noise(single.blob(value).shape, len(inputs) + at), precision)
        single.net.backward_pass()
        wanted = zip(twin.bottom + twin.params, twin.propagate_down + twin.learns)
        return [value.diff.peek().copy() for value, has_gradient in wanted if has_gradient]

    # A user's layer need not have a backward pass, unless the net itself runs it.
    reference = alone("NUMPY", "fp64", backward=bool(node.array_layer) or node.runs_backward)
    assert reference
    differentiable = reference.nodes[node].runs_backward and (bool(node.array_layer) or node.runs_backward)
    tops = forward(reference)
    gradients = backward(reference) if differentiable else []
    del reference

    trials = []
    for engine in (each.name for each in usable_engines(gpu_mode())):
        # In the TEST phase the forward pass is timed as it will run, with nothing saved for a backward pass.
        if not (single := alone(engine, precision, backward=differentiable and net.graph.phase == TRAIN)):
            continue
        error = _worst(forward(single), tops)
        ahead, back = Result(best_ms(single.net.forward_pass, iterations), error), None
        if differentiable and (single := alone(engine, precision, backward=True)):
            forward(single)
            error = _worst(backward(single), gradients)
            back = Result(best_ms(single.net.backward_pass, iterations), error)
        trials.append(Trial(engine, ahead, back))
    return tops, trials


def _worst(got: Sequence[Array], want: Sequence[Array]) -> float:
    return max(map(relative_error, got, want), default=0.0)


def _fastest(trials: Sequence[Trial], training: bool) -> str | None:
    """A CPU engine in a net on the GPU would add copies that these times leave out."""

    def results(trial: Trial) -> list[Result]:
        return [trial.forward, *([trial.backward] if training and trial.backward else [])]

    sound = [trial for trial in trials if all(result.error < _LARGEST_ERROR for result in results(trial))]
    sound = [trial for trial in sound if Registry.engines[trial.engine].gpu] or sound
    return min(sound, key=lambda trial: sum(result.ms for result in results(trial))).engine if sound else None


def _cells(engine: str, *results: tuple[str, str]) -> str:
    return f" {engine:6}" + "".join(f"{ms:>10} {error:>6}" for ms, error in results)


def _shown(result: Result | None) -> tuple[str, str]:
    if result is None:
        return "-", "-"
    return f"{result.ms:.{3 if result.ms < 1000 else 0}f}", f"{result.error:.0e}" if result.error else "0"


def report(net: Net, comparisons: Sequence[Comparison]) -> str:
    names = [("", ""), ("layer", "type")]
    rests = [_cells("", ("forward", ""), ("backward", "")), _cells("engine", ("ms", "error"), ("ms", "error"))]
    for node, trials, fastest in comparisons:
        for at, trial in enumerate(trials):
            names.append(("", "") if at else (node.name, node.layer.type))
            mark = "*" * (trial.engine == fastest and len(trials) > 1)
            rests.append(_cells(trial.engine + mark, _shown(trial.forward), _shown(trial.backward)))
    above, header, *lines = named_rows(names, rests)
    passes = "both passes together" if net.graph.phase == TRAIN else "the forward pass"
    notes = [
        f"* the fastest{' on the GPU' * gpu_mode()} in {passes}",
        "An engine that cannot run a layer is left out. Errors are against float64.",
    ]
    return "\n".join([heading(net.plan), above, header, "-" * len(header), *lines, "-" * len(header), *notes])
