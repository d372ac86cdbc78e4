"""The net as a single-assignment graph: every top is a new value, whatever its name."""

import logging
from collections.abc import Sequence

import numpy as np

from ..blob import Blob, Value, blob_of
from ..devices.formats import PRECISIONS
from ..devices.turns import Turns
from ..errors import ModelError, logger
from . import analysis, transformers
from .alignment import warn_of_shifted_crops
from .composites import Composite, Holder, is_composite
from .compositions import gated, ungated
from .fusion import Wiring, chain, find_fusions, loss
from .gates import gate
from .joins import find_joints
from .keep import DroppedBlob, dropped_values, refuse
from .node import AUTOMATIC_TOP, Node, blame
from .parameters import Parameters
from .relays import find_relays
from .rewrite import LayerSpec, insert_splits


class Graph:
    """`net.graph`. Users may read `name`, `phase`, `precision` and `nodes`."""

    def __init__(
        self,
        specs: Sequence[LayerSpec],
        name: str,
        phase: int,
        precision: str,
        force_backward: bool,
        keep: Sequence[str] | None,
        allow_python: bool,
        ends: analysis.Ends | None = None,
    ) -> None:
        self.force_backward = force_backward
        self.name, self.phase, self.precision, self.allow_python = name, phase, precision, allow_python
        self.has_fp16 = precision == "fp16"  # in any layer
        self.nodes: list[Node] = []
        self.named: dict[str, Value] = {}  # what users see under each name: its last value
        self.name_of: dict[Value, str] = {}
        self.producer: dict[Value, Node] = {}
        self.parameters = Parameters()
        self.composites: list[Composite] = []
        self.composite_of: dict[Node, Composite] = {}
        simple = [part for spec in specs for part in self._expanded(spec)]
        owners = {id(spec): composite for composite in self.composites for spec in composite.specs}
        for spec in insert_splits(simple):
            with blame(spec.place):
                self._add(Node(len(self.nodes), spec, phase, precision, allow_python), spec)
            if composite := owners.get(id(spec)):
                composite.nodes.append(self.nodes[-1])
                self.composite_of[self.nodes[-1]] = composite
        self._log_shapes()
        warn_of_shifted_crops(self.nodes)
        self.parameters.gather(PRECISIONS[precision].wide)
        analysis.find_gradients(self.nodes, force_backward, ends)
        # Only a layer that runs backward can leave a gradient in a value.
        backward = (pair for node in self.nodes if node.runs_backward for pair in zip(node.bottom, node.propagate_down))
        self.fed = {value for value, wanted in backward if wanted}
        analysis.find_labels(self.nodes)
        analysis.find_lanes(self.nodes)

        consumed = {value: node for node in self.nodes for value in node.bottom}
        for value in (value for node in self.nodes if node.has_prelude for value in node.top):
            value.data.planned = value.diff.planned = value in consumed  # the number of rows changes with each picture
        self.losses = [pair for node in self.nodes for pair in zip(node.top, node.loss_weights) if pair[1]]
        self.inputs = [name for node in self.nodes if node.traits.role == "input" for name in node.top_names]
        self.outputs = sorted(n for n, value in self.named.items() if value not in consumed and n != AUTOMATIC_TOP)
        self._consumer = consumed
        self.arrange(keep)

    def dropped_without(self, keep: Sequence[str] | None) -> set[Value]:
        return dropped_values(self.nodes, self.inputs + self.outputs, keep)

    def arrange(self, keep: Sequence[str] | None) -> None:
        """Only a graph with no backward pass may do this twice: in others, which blobs share a tensor would change."""
        self.dropped = self.dropped_without(keep)
        renamed = {value for value, name in self.name_of.items() if self.named[name] is not value}
        wiring = Wiring(self.nodes, self.producer, self._consumer, self.name_of, self.dropped, renamed)
        self.fusions = find_fusions(wiring, gated, gate, *transformers.FINDERS, chain, loss, ungated)
        analysis.share_memory(self.nodes, self.producer, self.fusions, self.dropped)
        self.joints = find_joints(wiring, self.fusions)
        self.relays = find_relays(wiring, self.fusions)
        self.handed_on = {step[-1].top[0] for run in self.relays for step in run[:-1]}

    def loss(self) -> float:
        """The weighted sum of the losses in the last forward pass. This waits for the GPU."""
        with np.errstate(all="ignore"):
            return float(sum(weight * value.data.peek().sum(dtype=float) for value, weight in self.losses))

    def is_automatic(self, node: Node) -> bool:
        """Whether this is a Split that the prototxt does not have."""
        if node.layer.type != "Split":
            return False
        producer = self.producer[node.bottom[0]]
        return node.name == f"{node.bottom_names[0]}_{producer.name}_{producer.top.index(node.bottom[0])}_split"

    def origin(self, value: Value) -> Value:
        """The top that the prototxt means, before any automatic Split."""
        producer = self.producer[value]
        return producer.bottom[0] if self.is_automatic(producer) else value

    def written_nodes(self) -> list[Node]:
        return [node for node in self.nodes if not self.is_automatic(node)]

    def holders(self) -> list[Holder]:
        """The nodes, with each composite in the place of its parts and of the Splits among them."""
        inner = {at for each in self.composites for at in range(each.nodes[0].index, each.nodes[-1].index)}
        return [self.composite_of.get(node, node) for node in self.nodes if node.index not in inner]

    def public_blob(self, name: str, turns: Turns) -> Blob:
        value = self.named[name]
        return DroppedBlob(value, name) if value in self.dropped else blob_of(value, turns)

    def check_cut(self, first: int, last: int) -> None:
        """A pass over some of the layers exchanges blobs with the rest, so those must be kept."""
        for node in self.nodes if self.dropped else ():
            for value in self.dropped.intersection(node.bottom):
                if (first <= node.index <= last) != (first <= self.producer[value].index <= last):
                    refuse(self.name_of[value], "start or end a pass at")

    def _log_shapes(self) -> None:
        size = 0
        for node in self.nodes if logger.isEnabledFor(logging.DEBUG) else ():
            logger.debug("Setting up %s", node.name)
            for value in node.top:
                size += value.count * value.data.element.size
                logger.debug("Top shape: %s(%d)", "".join(f"{axis} " for axis in value.shape), value.count)
            logger.debug("Memory required for data: %d", size)

    def _expanded(self, spec: LayerSpec) -> list[LayerSpec]:
        if not is_composite(spec):
            return [spec]
        with blame(spec.place):
            if any(each.name == spec.param.name for each in self.composites):
                raise ModelError("its parts are named after it, so it needs a name that no earlier layer has")
            self.composites.append(Composite(spec, self.phase))
        return self.composites[-1].specs

    def _add(self, node: Node, spec: LayerSpec) -> None:
        node.bottom = [self.named[name] for name in node.bottom_names]
        for position, (name, value) in enumerate(zip(node.top_names, node.top)):
            if name in self.named and name != AUTOMATIC_TOP:
                earlier = self.producer[self.named[name]]
                if name not in spec.in_place or earlier is node:
                    raise ModelError(f"its top {name!r} is already a top of layer {earlier.name!r}")
                node.replaces[position] = self.named[name]
            self.named[name], self.name_of[value], self.producer[value] = value, name, node
        try:
            node.setup()
        except ModelError as error:
            if len(node.bottom) > 1 and str(node.bottom[0].shape) in str(error):
                error.args = (f"{error}; the bottoms come from layers {', '.join(map(self._maker, node.bottom))}",)
            raise
        self.parameters.add(node)
        self.nodes.append(node)

    def _maker(self, value: Value) -> str:
        while (node := self.producer[value]).param.type == "Split":
            value = node.bottom[0]
        return repr(node.name)
