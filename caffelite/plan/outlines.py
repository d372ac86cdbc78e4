"""Going back to shapes that a stage has had, without asking its layers: an image pyramid does so in every pass."""

from collections.abc import Hashable, Sequence

from ..devices.formats import Shape
from ..process.recent import Recent
from .tasks import LayerTask, Task


class Outlines:
    """The layers are left with their old shapes until something asks them to reshape.

    So it serves only programs that call no layer's own code, in stages that no backward pass follows.
    """

    def __init__(self, tasks: Sequence[Task], most: int) -> None:
        nodes = [task.node for task in tasks if type(task) is LayerTask and not task.backward]
        self._serves = len(nodes) == len(tasks) and not any(n.runs_backward or any(n.loss_weights) for n in nodes)
        inner = [node for node in nodes if self._serves and node.traits.role != "input"]
        self._made = dict.fromkeys(value for node in inner for value in (*node.top, *node.saved, *node.carried))
        self._given = [value for node in inner for value in (*node.bottom, *node.params) if value not in self._made]
        self._known = Recent[tuple[Hashable, list[Shape]]](most)

    def _key(self, gpu: bool) -> Hashable:
        return gpu, *[value.shape for value in self._given]

    def remember(self, gpu: bool, program: Hashable) -> None:
        if self._serves:
            self._known.get(self._key(gpu), lambda: (program, [value.shape for value in self._made]))

    def restore(self, gpu: bool) -> Hashable:
        """What was remembered for the shapes that the stage is given now, or None."""
        program, shapes = self._known.find(self._key(gpu)) or (None, [])
        for value, shape in zip(self._made, shapes):
            value.reshape(shape)
        return program
