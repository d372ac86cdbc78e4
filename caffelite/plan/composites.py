"""Replacing each CompositeLayer with its parts, which users still address, save and load as one layer."""

from typing import Any

from ..blob import Value
from ..errors import ModelError
from ..layer import Phase, create_layer, spelt_class
from ..layers.composite import CompositeLayer, Part, Parts
from ..proto import blocks
from ..proto.checks import check_settings
from ..proto.schema import optional
from .node import Node, check_counts
from .rewrite import LayerSpec


def is_composite(spec: LayerSpec) -> bool:
    found = spelt_class(spec.param.type)
    return found is not None and issubclass(found, CompositeLayer)


class Composite:
    """Has what a Node has for naming parameters. The graph is built from its `specs`, and fills in its `nodes`."""

    array_layer = None

    def __init__(self, spec: LayerSpec, phase: int) -> None:
        self.param: Any = spec.param
        self.name: str = spec.param.name
        self.place = spec.place
        self.layer = layer = create_layer(spec.param, allow_python=False)
        assert isinstance(layer, CompositeLayer)
        layer.layer_param, layer.type = spec.param, spec.param.type
        layer.phase, layer.settings = Phase(optional(spec.param, "phase", phase)), blocks.read_block(spec.param)
        check_counts(spec.param, layer.traits, len(spec.param.top))
        check_settings(blocks.widened(spec.param))

        # Each bottom enters through a Split, so that the gradient for it is whole within the composite's own nodes.
        self._parts: list[Part] = []
        parts, wanted = Parts(self.name, self._parts), spec.param.propagate_down
        entries = [
            parts.add(f"bottom{at}", "Split", name, propagate_down=wanted[at : at + 1])
            for at, name in enumerate(spec.param.bottom)
        ]
        layer.expand(parts, entries)
        self._hand_down()
        self.specs = [
            spec._replace(param=part.param, place=f"{spec.place}: its part {part.param.name!r}") for part in self._parts
        ]
        self.nodes: list[Node] = []

    def _hand_down(self) -> None:
        own, total = self.param, sum(part.parameters for part in self._parts)
        if len(own.param) > total:
            raise ModelError(f"has {len(own.param)} `param` blocks but {total} parameters")
        if len(own.blobs) not in (0, total):
            raise ModelError(f"has {len(own.blobs)} `blobs` but {total} parameters")
        first = 0
        for param, count, leads in self._parts:
            param.param.extend(own.param[first : first + count])
            param.blobs.extend(own.blobs[first : first + count])
            first += count
            if own.HasField("phase"):
                param.phase = own.phase
            if leads or count:
                param.engine = own.engine
        last = self._parts[-1].param
        last.top[:], last.loss_weight[:] = own.top, own.loss_weight

    @property
    def leaders(self) -> list[Node]:
        return [node for node, part in zip(self.nodes, self._parts) if part.leads]

    @property
    def params(self) -> list[Value]:
        return [value for node in self.nodes for value in node.params]

    @property
    def top_names(self) -> list[str]:
        return self.nodes[-1].top_names

    @property
    def bottom_names(self) -> list[str]:
        return [node.bottom_names[0] for node in self.nodes[: len(self.param.bottom)]]


Holder = Node | Composite  # a layer as the prototxt and weight files have it
