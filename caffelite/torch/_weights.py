"""The net's parameters as PyTorch sees them: each once, under a name that an attribute can have."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..devices.formats import Shape
from ..devices.tensor import Tensor
from ..errors import ModelError
from ..net.subnet import Names
from ..plan.graph import Graph
from ..plan.node import Node
from ._memory import as_tensor, is_gpu


@dataclass
class Weight:
    name: str
    tensor: Tensor
    shape: Shape
    is_statistic: bool
    learns: bool
    uses: list[tuple[Node, int]] = field(default_factory=list)
    view: Any = None  # of the tensor's memory, on the module's device

    def pin(self, device: Any) -> None:
        self.view = as_tensor(self.tensor.pin(is_gpu(device)), self.shape, is_gpu(device))

    def is_shared_by(self, held: Any) -> bool:
        view = self.view
        same_kind = held.dtype == view.dtype and held.shape == view.shape and held.device == view.device
        return same_kind and held.data_ptr() == view.data_ptr() and held.is_contiguous()

    def check(self, device: Any) -> None:
        for node, at in self.uses:
            if at >= len(node.params) or node.params[at].data is not self.tensor:
                raise ModelError(f"{node.place}: has been given other blobs since the Module was made; make a new one")
        if not self.tensor.is_pinned(is_gpu(device)):
            raise ModelError(
                f"another Module has taken the net's weights off {device}; give each device its own copy of the net"
            )


def find_weights(graph: Graph, nodes: Sequence[Node]) -> list[Weight]:
    frozen = {each.value.data for each in graph.parameters.distinct if each.spec.lr_mult == 0}
    names, found = Names(), dict[Tensor, Weight]()
    for node in nodes:
        for at, value in enumerate(node.params):
            if value.data not in found:
                name, is_statistic = names.fresh(f"{node.name.replace('.', '_')}_{at}"), node.traits.is_statistic(at)
                found[value.data] = Weight(name, value.data, value.shape, is_statistic, value.data not in frozen)
            found[value.data].uses.append((node, at))
    return list(found.values())
