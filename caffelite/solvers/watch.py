"""Keeping the recent losses, and stopping at one that is not finite.

On a GPU the host does not look at each loss. The pass that meets a bad one finds the layer at fault and freezes the
weights, and the host hears of it a few steps later.
"""

import functools
import math
from collections.abc import Iterator

import numpy as np

from ..blob import Value
from ..devices.formats import FLOAT64, Array
from ..devices.launch import Launch
from ..devices.tensor import Tensor
from ..engines.caffe import update as kernels
from ..engines.kernel import Operands
from ..errors import DataError
from ..ops import Status
from ..plan.plan import Plan
from ..plan.program import Step
from ..plan.tasks import Binding, Task
from .update import UpdateState


class LossWatch(Task):
    """Runs after each forward pass of a solver, which has `passes` of them an iteration."""

    def __init__(self, state: UpdateState, plan: Plan, passes: int, iterations_kept: int) -> None:
        self._state, self._plan, self._graph, self._passes = state, plan, state.graph, passes
        self._ring = Value(FLOAT64, (passes * iterations_kept,))
        self._first_iteration = 0
        self.failed_at: int | None = None  # the iteration of the last bad loss, until the solver has gone back to it

    def restart(self, iteration: int) -> None:
        self._first_iteration, self.failed_at = iteration, None
        self._state.write_status(self._state.read_status()._replace(halted=0, losses=0))

    def mean(self, latest: float | None = None) -> float:
        """Of the recent losses, or as if one more iteration had given `latest`. This waits for the GPU."""
        recorded, slots = int(self._state.read_status().losses), self._ring.count
        recent = np.roll(self._ring.data.peek(), -recorded)[slots - min(recorded, slots) :]
        if latest is not None:
            recent = np.append(recent, [latest] * self._passes)[-slots:]
        return float(recent.mean()) if len(recent) else math.nan if self._graph.losses else 0.0

    def latest(self) -> float:
        """The last iteration's loss. This waits for the GPU."""
        end = (int(self._state.read_status().losses) - 1) % self._ring.count + 1
        return float(self._ring.data.peek().take(range(end - self._passes, end)).mean())

    def reshape(self) -> tuple[int, ...]:
        return tuple(value.count for value, _ in self._graph.losses)

    def _suspects(self) -> Iterator[tuple[int, Tensor]]:
        """Each tensor that still holds what a layer wrote, with the first layer that wrote it."""
        seen = set(self._plan.transient)
        for node in self._graph.nodes:
            for tensor in (value.data for value in node.top):
                if tensor not in seen and tensor.current and tensor.count:
                    seen.add(tensor)
                    yield node.index, tensor

    def _complaint(self, loss: float) -> str:
        status = self._state.read_status()
        on_host = (
            at for at, tensor in self._suspects() if not tensor.current[0].gpu and not np.isfinite(tensor.peek()).all()
        )
        culprit = min(next(on_host, math.inf), status.culprit if status.halted else math.inf)
        self.failed_at = self._first_iteration + int(status.losses) // self._passes
        cause = "the sum of the losses overflowed"
        if culprit < math.inf:
            cause = f"the first to produce a NaN or an infinity was {self._graph.nodes[int(culprit)].place}"
        self._state.write_status(status._replace(halted=0))
        return f"the loss is {loss} at iteration {self.failed_at}, and {cause}. No update was made from it"

    def bind(self, binding: Binding) -> Step:
        io, gpu = Operands(binding.workspace, "training stopped", barrier=True), binding.gpu
        status, ring = (io.update(v.data, v.data.plain(gpu))[: v.count] for v in (self._state.status, self._ring))
        tops = [(io.read(v.data, v.data.plain(gpu))[: v.count], weight) for v, weight in self._graph.losses]
        if not tops:
            return Step(io, [], gpu)
        if gpu:
            fault = io.fault(self._complaint)
            find = functools.cache(lambda: self._finder(io, status))  # the formats are known once the layers have run
            records = kernels.record_losses(tops, self._graph.parameters.data.element, status, ring, fault)
            return Step(io, [*records, lambda: find()()], True)
        recorded = status[Status._fields.index("losses") :]

        def record() -> None:
            with np.errstate(all="ignore"):
                loss = float(sum(weight * values.sum(dtype=float) for values, weight in tops))
            if not math.isfinite(loss):
                raise DataError(self._complaint(loss))
            ring[int(recorded[0]) % len(ring)] = loss
            recorded[0] += 1

        return Step(io, [record], False)

    def _finder(self, io: Operands, status: Array) -> Launch:
        formats = ((at, tensor, tensor.current[0]) for at, tensor in self._suspects() if tensor.current[0].gpu)
        suspects = [kernels.Suspect(t.buffer(format), t.count, format, at) for at, t, format in formats]
        io.owned.append(suspects)
        return kernels.find_culprit(suspects, status) if suspects else lambda: None
