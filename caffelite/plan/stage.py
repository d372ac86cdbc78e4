"""A part of a pass, with its programs for the shapes that it has lately met."""

import contextlib
from collections.abc import Sequence

from ..devices import cuda
from ..devices.lost import again_if_lost
from ..devices.memory import Tables
from ..devices.tensor import Tensor
from ..engines.operands import Workspace
from ..process.recent import Recent
from .outlines import Outlines
from .program import Program, Timer
from .select import Selector
from .tasks import Binding, Task

_SHAPES_KEPT = 32  # enough for an image pyramid
_TABLE_BYTES_A_TASK = 8 << 20  # a stage may always keep so much
_HEAVIEST_KEPT = 2.5  # and so many times its heaviest program's tables: a pyramid's add up to about twice that
_MOST_OUTGROWN = 16 << 20


def holding_device(gpu: bool) -> contextlib.AbstractContextManager[object]:
    if not gpu:
        return contextlib.nullcontext()
    cuda.activate()
    return cuda.launch_lock


class Stage:
    """Consecutive tasks whose shapes are all known before the first one runs."""

    def __init__(self, tasks: Sequence[Task], selector: Selector, workspace: Workspace) -> None:
        self._tasks, self._selector, self._workspace = tasks, selector, workspace
        self._programs = Recent[Program](min(len(tasks), 8) * _TABLE_BYTES_A_TASK, lambda program: program.weight)
        self._program, self._outlines = Program([]), Outlines(tasks, _SHAPES_KEPT)
        self._checked_for: tuple[object, bool] | None = None

    def run(self, gpu: bool, timer: Timer | None) -> None:
        with holding_device(gpu):
            if self._checked_for != (now := (Tensor.epoch, gpu)):
                key = self._outlines.restore(gpu)
                if not ((known := self._programs.find(key)) and known.is_bound() and known.is_native):
                    key = gpu, tuple([task.reshape() for task in self._tasks])
                    if not ((known := self._programs.find(key)) and known.is_bound()):
                        self._programs.keep_only(Program.is_bound)
                    elif known.is_native:
                        self._outlines.remember(gpu, key)
                self._program = self._programs.get(key, lambda: again_if_lost(lambda: self._bind(gpu)))
                self._checked_for = now
            self._program.run(timer)

    def _bind(self, gpu: bool) -> Program:
        nodes = sorted({task.node for task in self._tasks if task.node}, key=lambda node: node.index)
        backward = all(task.backward for task in self._tasks if task.node)
        binding = Binding(gpu, self._workspace, self._selector, self._selector.choose(nodes, gpu, backward))
        outgrown, tables = self._workspace.outgrown, Tables.bytes_made
        steps = [task.bind(binding) for task in self._tasks]
        if self._workspace.outgrown - outgrown > _MOST_OUTGROWN:  # the earlier steps would keep those blocks
            steps = [task.bind(binding) for task in self._tasks]
        written = (tensor for step in steps for part in step.parts() for tensor, _ in part.io.writes)
        for tensor in (tensor for tensor in written if tensor.arena):
            tensor.announce_change()
            tensor.changes_in_passes = True
        tables = Tables.bytes_made - tables
        self._programs.most = max(self._programs.most, _HEAVIEST_KEPT * tables)
        return Program(steps, gpu, max(tables, self._programs.most // _SHAPES_KEPT))
