"""A net's parameters: sharing by name, multipliers, loading, and the arenas that hold them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..blob import Value, blob_of
from ..devices.formats import Element
from ..devices.tensor import Arena, Tensor
from ..errors import ModelError, logger
from ..proto import caffe_pb2
from ..proto.blobs import StoredBlob, read_blob
from .composites import Composite, Holder
from .node import Node


@dataclass
class Parameter:
    value: Value
    owner: str  # the first layer that has it
    spec: Any  # a ParamSpec, with what every sharer has set


class Parameters:
    data: Arena
    diff: Arena

    def __init__(self) -> None:
        self.distinct: list[Parameter] = []
        self._by_name: dict[str, Parameter] = {}
        self._lenders: dict[tuple[Node, int], tuple[Node, int]] = {}  # for each that is shared by name
        self._first_by_name: dict[str, tuple[Node, int]] = {}
        self._slotless: dict[tuple[Node, int], Value] = {}  # assigned, with no slot in `distinct` to spare
        self._seated_for: object = None

    def owned(self, node: Holder) -> list[bool]:
        """For each of its parameters, whether no earlier one shares it."""
        if isinstance(node, Composite):
            return [own for part in node.nodes for own in self.owned(part)]
        lenders = (self._lenders.get((node, at)) for at in range(len(node.params)))
        return [not by or value.data not in _data(by[0].params[by[1] :][:1]) for value, by in zip(node.params, lenders)]

    def add(self, node: Node) -> None:
        specs = list(node.param.param)
        if len(specs) > len(node.params):
            raise ModelError(f"has {len(specs)} `param` blocks but {len(node.params)} parameters")
        if node.param.blobs:
            stored = [read_blob(blob.SerializeToString(), "its `blobs`") for blob in node.param.blobs]
            check_fit(node, stored, "the prototxt", self.owned(node))
            assign(node, stored)
        specs += [caffe_pb2.ParamSpec()] * (len(node.params) - len(specs))
        for at, (value, given) in enumerate(zip(node.params, specs)):
            spec = caffe_pb2.ParamSpec()
            spec.CopyFrom(given)
            if node.traits.is_statistic(at):  # old prototxts give these a learning rate, which Caffe drops
                spec.lr_mult = 0
            node.learns.append(spec.lr_mult != 0)
            if spec.name in self._by_name:
                _share(self._by_name[spec.name], value, spec)
                self._lenders[node, at] = self._first_by_name[spec.name]
                continue
            self.distinct.append(Parameter(value, node.name, spec))
            if spec.name:
                self._by_name[spec.name], self._first_by_name[spec.name] = self.distinct[-1], (node, at)

    def gather(self, element: Element) -> None:
        self.data = Arena([parameter.value.data for parameter in self.distinct], element, scattered=True)
        self.diff = Arena([parameter.value.diff for parameter in self.distinct], element)

    def replace(self, node: Node, values: Sequence[Value], nodes: Sequence[Node]) -> None:
        """Give a layer other parameters. One from outside takes over the slot, and so the history, of one unused."""
        ours, theirs = ([value.shape for value in side] for side in (node.params, values))
        if node.array_layer and ours != theirs:
            raise ModelError(f"its parameters must keep the shapes {ours}, and cannot take blobs of shapes {theirs}")
        if others := {value.data.element.name for value in values} - {self.data.element.name}:
            raise ModelError(f"its parameters are {self.data.element.name}, so they cannot take a {others.pop()} blob")
        if len(values) > len(node.params) and node.runs_backward:
            logger.warning("%s: a parameter added after its first reshape is saved, but not learnt", node.place)
        replaced, node.params = node.params, list(values)
        node.learns = [*node.learns, *[False] * len(values)][: len(values)]
        used = {value.diff for each in nodes for value in each.params}
        for at, value in enumerate(values):
            for tensor in value.data, value.diff:
                if tensor.arena is None:  # which is how a pass tells weights from blobs
                    Arena([tensor], tensor.element)
            self._slotless.pop((node, at), None)
            if not node.learns[at] or any(each.value.diff is value.diff for each in self.distinct):
                continue
            free = [each for each in self.distinct if each.value.diff not in used and each.value.shape == value.shape]
            if slot := next((each for each in free if each.value.diff is replaced[at].diff), free and free[0]):
                Arena([slot.value.diff], value.diff.element)
                slot.value = value
            else:
                self._slotless[node, at] = value

    def prepare_update(self) -> None:
        """An update wants all gradients in one arena, and one that is shared with another net may be in that net's."""
        for node, at in self._slotless:
            raise ModelError(
                f"{node.place}: the blob assigned to its parameter {at} cannot be learnt, because the one that it "
                "replaced is still another layer's; give the two layers `param` blocks with different names"
            )
        for each, offset in () if self._seated_for is Tensor.epoch else zip(self.distinct, self.diff.offsets):
            if each.value.diff.arena not in (None, self.diff):
                each.value.diff.expose(gpu=False)  # so that even zeros move
                each.value.diff.move_into(self.diff, offset)
        self._seated_for = Tensor.epoch


def _data(values: Sequence[Value]) -> list[Tensor]:
    return [value.data for value in values]


def _share(parameter: Parameter, value: Value, spec: Any) -> None:
    owned, prefix = parameter.value, f"shares {spec.name!r} with layer {parameter.owner!r}"
    if owned.count != value.count if spec.share_mode == spec.PERMISSIVE else owned.shape != value.shape:
        raise ModelError(f"{prefix}, whose shape is {owned.shape}, but needs shape {value.shape}")
    for field in filter(spec.HasField, ("lr_mult", "decay_mult")):
        ours, theirs = getattr(spec, field), getattr(parameter.spec, field)
        if parameter.spec.HasField(field) and ours != theirs:
            raise ModelError(f"{prefix}, whose {field} is {theirs:g}, but sets {ours:g}")
        setattr(parameter.spec, field, ours)
    value.data, value.diff = owned.data, owned.diff


def check_fit(node: Holder, stored: Sequence[StoredBlob | None], source: str, owned: Sequence[bool]) -> None:
    wanted = [value.shape for value in node.params]
    given = [*stored, *[None] * (len(wanted) - len(stored))]
    fits = (blob.fits(shape) if blob else not own for blob, shape, own in zip(given, wanted, owned))
    if len(given) != len(wanted) or not all(fits):
        raise ModelError(
            f"its parameters have shapes {wanted}, but {source} holds {[blob and blob.shape for blob in stored]}; "
            "to start this layer afresh, rename it"
        )


def assign(node: Holder, stored: Sequence[StoredBlob | None]) -> None:
    for value, blob in zip(node.params, stored):
        if blob:
            with np.errstate(all="ignore"):
                blob_of(value).data[...] = blob.read().reshape(value.shape)
