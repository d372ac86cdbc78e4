"""The update of a net's parameters, as tasks in a pass."""

from collections.abc import Sequence

import numpy as np

from .. import ops
from ..blob import Value, blob_of
from ..devices import cuda
from ..devices.formats import FLOAT32, FLOAT64, PRECISIONS, Array, Format
from ..devices.launch import Launch
from ..devices.mode import gpu_mode
from ..devices.tensor import Arena, Tensor
from ..engines.caffe import update as kernels
from ..engines.kernel import Operands
from ..errors import ModelError
from ..plan.graph import Graph
from ..plan.parameters import Parameter
from ..plan.program import Step
from ..plan.tasks import Binding, Task
from .rules import apply_rule, clipping_factor, larc_rate

_FIRST_LOSS_SCALE = 4096


class UpdateState:
    """What lasts from step to step. It is all in blobs, so that a captured step sees new values."""

    def __init__(self, graph: Graph, histories: int) -> None:
        self.graph = graph
        element, parameters = graph.parameters.data.element, graph.parameters.distinct
        self.histories = [[Value(element, each.value.shape) for each in parameters] for _ in range(histories)]
        self.arenas = [Arena([value.data for value in history], element) for history in self.histories]
        self.rates = Value(FLOAT64, (len(ops.Rates._fields),))
        self.status = Value(FLOAT64, (len(ops.Status._fields),))
        self._set: tuple[object, ...] = ()
        self.write_status(ops.Status(loss_scale=_FIRST_LOSS_SCALE))

    def read_status(self) -> ops.Status:
        """This waits for the GPU."""
        return ops.Status(*self.status.data.peek().tolist())

    def write_status(self, status: ops.Status) -> None:
        blob_of(self.status).data[...] = status

    @property
    def loss_scale(self) -> tuple[float, float]:
        """With the steps since it changed."""
        status = self.read_status()
        return status.loss_scale, status.clean_steps

    @loss_scale.setter
    def loss_scale(self, pair: tuple[float, float]) -> None:
        self.write_status(self.read_status()._replace(loss_scale=pair[0], clean_steps=pair[1]))

    def set_rates(self, rates: ops.Rates) -> None:
        gpu, tensor = gpu_mode(), self.rates.data
        if self._set == (gpu, rates):
            return
        if gpu:
            cuda.activate()
            kernels.set_rates(rates, tensor.buffer(tensor.plain(gpu)))
        else:
            tensor.buffer(tensor.plain(gpu))[: len(rates)] = rates
        tensor.written(tensor.plain(gpu))
        self._set = gpu, rates


class Update(Task):
    def __init__(self, state: UpdateState, op: ops.Update) -> None:
        self._state, self._op = state, op
        graph = state.graph
        gets_gradient = {v.diff for node in graph.nodes for v, learns in zip(node.params, node.learns) if learns}
        self._learnt = [
            (at, each)
            for at, each in enumerate(graph.parameters.distinct)
            if each.value.count and each.value.diff in gets_gradient
        ]

    def _arrays(self, io: Operands, at: int, parameter: Parameter, gpu: bool) -> list[Array]:
        value = parameter.value
        if value.data.arena is None or value.diff.arena is not self._state.graph.parameters.diff:
            raise ModelError(f"a parameter of layer {parameter.owner!r} has grown since the net was built")
        tensors = value.data, value.diff, *(history[at].data for history in self._state.histories)
        return [io.update(tensor, tensor.plain(gpu))[: value.count] for tensor in tensors]

    def bind(self, binding: Binding) -> Step:
        io, state, gpu = Operands(binding.workspace, "the update"), self._state, binding.gpu
        rates = io.read(state.rates.data, state.rates.data.plain(gpu))
        arrays = [self._arrays(io, at, parameter, gpu) for at, parameter in self._learnt]
        specs = [parameter.spec for _, parameter in self._learnt]
        all_plain = all((named := node.named_engine) and named.plain and not named.gpu for node in state.graph.nodes)
        if not (gpu or all_plain) and state.graph.parameters.data.element is FLOAT32:
            return Step(io, self._on_threads(rates, specs, arrays), False)
        if not gpu:
            return Step(
                io, [lambda: self._on_host(ops.Rates(*rates[: state.rates.count].tolist()), specs, arrays)], False
            )
        diffs, status = state.graph.parameters.diff, io.update(state.status.data, state.status.data.plain(gpu))
        narrow = Format(gpu, PRECISIONS[state.graph.precision])

        def copy(tensor: Tensor) -> Array | None:
            return io.mirror(tensor, narrow) if narrow != tensor.plain(gpu) and tensor.has_buffer(narrow) else None

        learnt = [
            kernels.Learnt(own[0], copy(each.value.data), diffs.offsets[at], each.spec.lr_mult, each.spec.decay_mult)
            for (at, each), own in zip(self._learnt, arrays)
        ]
        arenas = [diffs, *state.arenas]
        return Step(
            io, kernels.update(io, self._op, narrow.element, learnt, arenas, rates, status) if learnt else [], True
        )

    def _on_threads(self, rates: Array, specs: Sequence[Array], arrays: Sequence[Sequence[Array]]) -> list[Launch]:
        """By the NUMBA engine."""
        from ..engines.numba.update import update

        table, larc = np.zeros((len(specs), len(ops.Rates._fields))), self._op.larc  # a row for each parameter

        @np.errstate(all="ignore")
        def measure() -> None:
            given = ops.Rates(*rates[: table.shape[1]].tolist())
            factor = clipping_factor([own[1] for own in arrays], given.clip) if self._op.clips else 1
            table[...] = clipped = given._replace(share=given.share * factor)
            for row, spec, own in zip(table, specs, arrays) if larc else ():
                row[...] = clipped._replace(rate=larc_rate(clipped, spec.lr_mult, *own[:2]))

        updates = (
            update(self._op, row, 1 if larc else spec.lr_mult, spec.decay_mult, *own)
            for row, spec, own in zip(table, specs, arrays)
        )
        return [measure, *updates]

    def _on_host(self, rates: ops.Rates, specs: Sequence[Array], arrays: Sequence[Sequence[Array]]) -> None:
        with np.errstate(all="ignore"):
            share = rates.share * (clipping_factor([own[1] for own in arrays], rates.clip) if self._op.clips else 1)
            rates = rates._replace(share=share)
            for spec, own in zip(specs, arrays):
                rate = larc_rate(rates, spec.lr_mult, *own[:2]) if self._op.larc else rates.rate * spec.lr_mult
                apply_rule(self._op, rates._replace(rate=rate, decay=rates.decay * spec.decay_mult), *own)


class ScaleLosses(Task):
    """For float16 on the GPU: multiply the loss weights by the loss scale before a backward pass, or undo that."""

    def __init__(self, state: UpdateState, undo: bool) -> None:
        self._state, self._undo = state, undo

    def reshape(self) -> tuple[int, ...]:
        return tuple(value.count for value, _ in self._state.graph.losses)

    def bind(self, binding: Binding) -> Step:
        io, tensor = Operands(binding.workspace, "loss scaling"), self._state.status.data
        status = io.read(tensor, tensor.plain(gpu=True))
        diffs = [value.diff for value, _ in self._state.graph.losses if value.count]
        for node in self._state.graph.nodes:
            if node.runs_backward and not self._undo:  # each forward pass writes these anew
                diffs += [value.data for value in getattr(node.array_layer, "scaled_with_losses", ())]
        launches = [
            kernels.scale_loss_weights(
                io.update(diff, diff.plain(True))[: diff.count], diff.element, status, self._undo
            )
            for diff in diffs
        ]
        return Step(io, launches, True)
