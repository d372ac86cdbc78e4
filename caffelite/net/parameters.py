"""Hearing of the blobs that scripts and layers put among a net's parameters."""

import functools
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from ..blob import Blob, BlobVec, blob_of, value_of
from ..errors import ModelError, did_you_mean
from ..plan.node import blame
from ..plan.plan import Plan


class Params(OrderedDict[str, BlobVec]):
    """`net.params`. Assigning to a layer's name gives that layer the blobs."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._plan = plan
        for node in plan.graph.nodes:
            if node.array_layer:  # a user's own Layer may have threads that use them during its passes
                node.layer.blobs[:] = [blob_of(value, plan.turns) for value in node.params]
            # Weakly, so that a net's memory goes with it and does not wait for the garbage collector.
            node.layer.blobs.watcher = functools.partial(_changed, weakref.ref(self), node.index)
        for at, composite in enumerate(plan.graph.composites):
            composite.layer.blobs.element = plan.graph.parameters.data.element
            composite.layer.blobs.watcher = functools.partial(_parts_changed, weakref.ref(self), at)
            list.extend(composite.layer.blobs, (blob for node in composite.nodes for blob in node.layer.blobs))
        self._list_layers()

    def _list_layers(self) -> None:
        self.clear()
        for node in self._plan.graph.holders():
            if node.params:
                super().__setitem__(node.name, node.layer.blobs)

    def __setitem__(self, name: str, blobs: Sequence[Blob]) -> None:
        if name not in self:
            raise ModelError(f"the net has no layer {name!r} with parameters{did_you_mean(str(name), self)}")
        self[name][:] = blobs

    def replace(self, index: int, blobs: Sequence[Blob]) -> None:
        graph = self._plan.graph
        node = graph.nodes[index]
        with self._plan.turns.lock, blame(node.place):
            self._plan.hiding.settle()
            had_any = bool(node.params)
            graph.parameters.replace(node, [value_of(blob) for blob in blobs], graph.nodes)
            self._plan.forget()
            if had_any != bool(blobs):
                self._list_layers()
            if composite := graph.composite_of.get(node):
                held = (blobs if part is node else part.layer.blobs for part in composite.nodes)
                list.__setitem__(composite.layer.blobs, slice(None), [blob for each in held for blob in each])

    def replace_in_parts(self, index: int, blobs: Sequence[Blob]) -> None:
        composite, given = self._plan.graph.composites[index], iter(blobs)
        ours, theirs = ([each.shape for each in side] for side in (composite.params, blobs))
        if ours != theirs:
            raise ModelError(
                f"{composite.place}: its parameters must keep the shapes {ours}, "
                f"and cannot take blobs of shapes {theirs}"
            )
        for node in composite.nodes:
            node.layer.blobs[:] = [next(given) for _ in node.params]

    def copy(self) -> Any:
        return OrderedDict(self)

    def __or__(self, other: Any) -> Any:
        return OrderedDict(self) | other

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())


def _changed(params: "weakref.ref[Params]", index: int, blobs: Sequence[Blob]) -> None:
    if (alive := params()) is not None:
        alive.replace(index, blobs)


def _parts_changed(params: "weakref.ref[Params]", index: int, blobs: Sequence[Blob]) -> None:
    if (alive := params()) is not None:
        alive.replace_in_parts(index, blobs)
