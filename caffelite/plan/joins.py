"""Concat and Slice without copies: a part lies inside the whole, and the layer next to it works there.

Any other reader of a part gets a copy on demand, so this is right whichever engines run.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from .. import ops
from ..blob import Value
from ..devices.formats import FLOAT64, PRECISIONS, Within
from ..devices.tensor import Tensor
from ..engines.kernel import Portion
from .fusion import ChainFusion, Fusion, Wiring
from .node import Node

_MOST_NEIGHBOURS = 64  # parts, or users of the whole: each part is checked against them all


class Joint(NamedTuple):
    """A part that may lie inside the whole, if the shapes allow."""

    join: Node
    position: int
    whole: Value
    users: Sequence[Node]  # of the whole's memory, the part's own layer included
    is_whole: bool = False  # it is another Concat's top. Only the CPU's kernels let that lie inside a wider one.

    def portion(self) -> Portion | None:
        op, whole = self.join.op(), self.whole
        assert isinstance(op, ops.Join)
        element, named = PRECISIONS[self.join.precision], self.join.named_engine
        if (named and not named.joins_in_place) or element is FLOAT64:  # its convolutions keep Caffe's layout
            return None
        if any(node.precision != self.join.precision for node in self.users):
            return None
        if len(op.shape) != 4 or op.axis != 1 or op.extent.inner < 2 or not whole.count:
            return None
        if any(size % element.per_pack or not size for size in op.sizes) or any(map(self._reorders, self.users)):
            return None
        first = sum(op.sizes[: self.position])
        return Portion(*(Within(weakref.ref(tensor), op.extent.channels, first) for tensor in (whole.data, whole.diff)))

    def _reorders(self, node: Node) -> bool:
        """The parts lie in one channels-last order of the whole, and any other would take that memory."""
        op, shape = node.op(), self.whole.shape
        if isinstance(op, ops.Conv) and len(op.window.kernel) != len(shape) - 2:
            return True
        return any(value.shape != shape for value in node.bottom + node.top if value.data is self.whole.data)


def portion_of(value: Value, joints: Mapping[Value, Joint], nested: bool) -> Portion | None:
    """In the outermost whole."""
    found, first = None, 0
    while (joint := joints.get(value)) and (nested or not joint.is_whole) and (portion := joint.portion()):
        found, value, first = portion, joint.whole, first + portion.data.first
    return found and Portion(*(each._replace(first=first) for each in found))


def _is_read_inside(join: Node, part: Value, fusions: Mapping[Node, Fusion], users: Sequence[Node]) -> bool:
    """As in a DenseNet: an earlier Concat wrote it, and only fused BatchNorms read it meanwhile."""
    writer, *readers = users
    if not (isinstance(op := writer.op(), ops.Join) and not op.slices) or any(node.runs_backward for node in users):
        return False
    chains = [fusions.get(node) for node in readers if node is not join and node.op() != ops.Fork()]
    return sum(value.data is part.data for value in join.bottom) == 1 and all(
        isinstance(chain, ChainFusion)
        and chain.parts.keys() <= {"norm", "scale", "activation"}
        and chain.last.index < join.index
        and all(node.top[0].data is not part.data for node in chain.parts.values())
        for chain in chains
    )


def _works_inside(node: Node, fusion: Fusion | None, writes: bool) -> bool:
    """Whether its kernel can skip the other parts' channels."""
    if writes and isinstance(fusion, ChainFusion):
        return node is fusion.last and not {"add", "fork"} & fusion.parts.keys()
    return isinstance(node.op(), ops.Conv) and len(node.bottom) == 1


def _joints(
    join: Node, op: ops.Join, wiring: Wiring, fusions: Mapping[Node, Fusion], users: Mapping[Tensor, list[Node]]
) -> Iterator[tuple[Value, Joint]]:
    (whole,), parts = (join.bottom, join.top) if op.slices else (join.top, join.bottom)
    if max(len(parts), len(users[whole.data])) > _MOST_NEIGHBOURS:
        return
    if join.exact or whole not in wiring.dropped or not all(node.planned for node in users[whole.data]):
        return
    later = (node for node in users[whole.data] if node.index > join.index and node.traits.role != "fork")
    if join.runs_backward and any(value.data is whole.data for node in later for value in node.top):
        return  # a layer overwrites it in place
    for position, part in enumerate(parts):
        sharers = users[part.data]
        if not op.slices and len(sharers) <= _MOST_NEIGHBOURS and _is_read_inside(join, part, fusions, sharers):
            values = [value for node in sharers for value in node.top if value.data is part.data]
            if all(value in wiring.dropped for value in values) and wiring.planned_together(sharers[0], join):
                yield from (
                    (value, Joint(join, position, whole, sharers + users[whole.data], True)) for value in values
                )
            continue
        other = wiring.consumer.get(part) if op.slices else wiring.producer[part]
        if other is None or part not in wiring.dropped or not _works_inside(other, fusions.get(other), not op.slices):
            continue
        first, last = (join, other) if op.slices else (other, join)
        if wiring.run_alike(first, part, last):
            yield part, Joint(join, position, whole, [other, *users[whole.data]])


def find_joints(wiring: Wiring, fusions: Mapping[Node, Fusion]) -> dict[Value, Joint]:
    """By their parts. Layers must already share whatever memory they will."""
    users: dict[Tensor, list[Node]] = defaultdict(list)
    for node in wiring.nodes:
        for tensor in {value.data for value in node.bottom + node.top}:
            users[tensor].append(node)
    joins = ((node, op) for node in wiring.nodes if isinstance(op := node.op(), ops.Join))
    return {part: joint for node, op in joins for part, joint in _joints(node, op, wiring, fusions, users)}
