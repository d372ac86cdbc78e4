"""A net's parameters: sharing by name, multipliers, loading, and the arenas that hold them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..blob import Blob, Value
from ..devices.formats import Element
from ..devices.tensor import Arena
from ..errors import ModelError
from ..proto import caffe_pb2
from ..proto.weights import StoredBlob, read_blob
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

    def add(self, node: Node) -> None:
        specs = list(node.param.param)
        if len(specs) > len(node.params):
            raise ModelError(f"has {len(specs)} `param` blocks but {len(node.params)} parameters")
        if node.param.blobs:
            stored = [read_blob(blob.SerializeToString(), "its `blobs`") for blob in node.param.blobs]
            check_fit(node, stored, "the prototxt")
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


def check_fit(node: Node, stored: Sequence[StoredBlob], source: str) -> None:
    wanted = [value.shape for value in node.params]
    if len(stored) != len(wanted) or not all(blob.fits(shape) for blob, shape in zip(stored, wanted)):
        raise ModelError(
            f"its parameters have shapes {wanted}, but {source} holds {[blob.shape for blob in stored]}; "
            "to start this layer afresh, rename it"
        )


def assign(node: Node, stored: Sequence[StoredBlob]) -> None:
    for value, blob in zip(node.params, stored):
        Blob._of(value).data[...] = blob.values.reshape(value.shape)
