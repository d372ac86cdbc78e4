"""One iteration of training, in as few passes as the hooks around it allow."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from .. import ops
from ..devices.mode import gpu_mode
from ..net import Net
from ..plan.tasks import ClearGradients, Task
from .update import ScaleLosses, Update, UpdateState
from .watch import LossWatch


class Trainer:
    """An iteration adds up the gradients of `passes` batches. With `losses_kept`, a bad loss stops it."""

    def __init__(self, net: Net, op: ops.Update, passes: int = 1, losses_kept: int = 0) -> None:
        self._net, self._op, self._passes = net, op, passes
        self.state = UpdateState(net.graph, op.histories)
        self.watch = LossWatch(self.state, net.plan, passes, losses_kept) if losses_kept else None

    def step(self, rates: ops.Rates, on_gradients: Sequence[Callable[[], object]] = ()) -> None:
        self._prepare(rates)
        op = self._op_for(rates, scaled=gpu_mode() and self._net.graph.has_fp16)
        joined = not (on_gradients or self._net.plan.callbacks)
        for number in range(self._passes):
            self._gradients(op, clears=number == 0, updates=joined and number == self._passes - 1)
        if not joined:
            for callback in on_gradients:
                callback()
            self._update(op)

    def apply_update(self, rates: ops.Rates) -> None:
        """From gradients that the user has computed."""
        self._prepare(rates)
        self._update(self._op_for(rates))

    def _prepare(self, rates: ops.Rates) -> None:
        self._net.graph.parameters.prepare_update()
        self.state.set_rates(rates)

    def _op_for(self, rates: ops.Rates, scaled: bool = False) -> ops.Update:
        return replace(self._op, clips=rates.clip >= 0, larc=rates.trust >= 0, scaled=scaled)

    def _update(self, op: ops.Update) -> None:
        self._net.plan.run((self.state, op), lambda: [Update(self.state, op)])

    def _gradients(self, op: ops.Update, clears: bool, updates: bool) -> None:
        net, plan = self._net, self._net.plan

        def between_passes() -> list[Task]:
            clear, scale = ClearGradients(plan.graph.parameters), ScaleLosses(self.state, False)
            return [*[clear] * clears, *filter(None, [self.watch]), *[scale] * op.scaled]

        def afterwards() -> list[Task]:
            return [*[ScaleLosses(self.state, True)] * op.scaled, *[Update(self.state, op)] * updates]

        if net.plan.callbacks:
            net.forward_pass()
            plan.run((self.state, op, "between", clears), between_passes)
            net.backward_pass()
            plan.run((self.state, op, "afterwards"), afterwards)
        else:
            plan.train(
                (self.state, op, clears, updates),
                lambda: [*plan.forward_tasks(), *between_passes(), *plan.backward_tasks(refill=False), *afterwards()],
            )
