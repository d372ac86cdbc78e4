"""The net as a single-assignment graph: every top is a new value, whatever its name."""

from collections.abc import Sequence

from ..blob import Value
from ..devices.formats import Element
from ..errors import ModelError
from . import analysis
from .node import AUTOMATIC_TOP, Node, blame
from .parameters import Parameters
from .rewrite import LayerSpec, insert_splits


class Graph:
    def __init__(self, specs: Sequence[LayerSpec], phase: int, element: Element, force_backward: bool) -> None:
        self.nodes: list[Node] = []
        self.named: dict[str, Value] = {}  # what users see under each name: its last value
        self.name_of: dict[Value, str] = {}
        self.producer: dict[Value, Node] = {}
        self.parameters = Parameters()
        for spec in insert_splits(specs):
            with blame(spec.place):
                self._add(Node(len(self.nodes), spec, phase, element), spec)
        self.parameters.gather(element)
        analysis.find_gradients(self.nodes, force_backward)
        analysis.find_labels(self.nodes)
        analysis.share_memory(self.nodes, self.producer)

        consumed = {value for node in self.nodes for value in node.bottom}
        self.inputs = [name for node in self.nodes if node.traits.role == "input" for name in node.top_names]
        self.outputs = sorted(n for n, value in self.named.items() if value not in consumed and n != AUTOMATIC_TOP)

    def _add(self, node: Node, spec: LayerSpec) -> None:
        node.bottom = [self.named[name] for name in node.bottom_names]
        for position, (name, value) in enumerate(zip(node.top_names, node.top)):
            if name in self.named and name != AUTOMATIC_TOP:
                earlier = self.producer[self.named[name]]
                if name not in spec.in_place or earlier is node:
                    raise ModelError(f"its top {name!r} is already a top of layer {earlier.name!r}")
                node.replaces[position] = self.named[name]
            self.named[name], self.name_of[value], self.producer[value] = value, name, node
        node.setup()
        self.parameters.add(node)
        self.nodes.append(node)
