"""A net's parameters: sharing by name, multipliers, loading, and the arenas that hold them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..blob import Blob, Value
from ..devices.formats import Element
from ..devices.tensor import Arena
from ..errors import ModelError
from ..proto import caffe_pb2
from ..proto.blobs import StoredBlob, read_blob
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
        self._borrowed: set[Value] = set()

    def owned(self, node: Node) -> list[bool]:
        """For each of its parameters, whether no earlier one shares it."""
        return [value not in self._borrowed for value in node.params]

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
                self._borrowed.add(value)
                continue
            self.distinct.append(Parameter(value, node.name, spec))
            if spec.name:
                self._by_name[spec.name] = self.distinct[-1]

    def gather(self, element: Element) -> None:
        self.data = Arena([parameter.value.data for parameter in self.distinct], element)
        self.diff = Arena([parameter.value.diff for parameter in self.distinct], element)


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


def check_fit(node: Node, stored: Sequence[StoredBlob | None], source: str, owned: Sequence[bool]) -> None:
    wanted = [value.shape for value in node.params]
    given = [*stored, *[None] * (len(wanted) - len(stored))]
    fits = (blob.fits(shape) if blob else not own for blob, shape, own in zip(given, wanted, owned))
    if len(given) != len(wanted) or not all(fits):
        raise ModelError(
            f"its parameters have shapes {wanted}, but {source} holds {[blob and blob.shape for blob in stored]}; "
            "to start this layer afresh, rename it"
        )


def assign(node: Node, stored: Sequence[StoredBlob | None]) -> None:
    for value, blob in zip(node.params, stored):
        if blob:
            with np.errstate(all="ignore"):
                Blob._of(value).data[...] = blob.read().reshape(value.shape)
