"""`keep`: the blobs that the user will read. The plan may do as it likes with the others."""

from collections.abc import Iterable, Sequence
from typing import NoReturn

from ..blob import Blob, Value
from ..devices.tensor import Tensor
from ..errors import ModelError, did_you_mean
from .node import Node


def dropped_values(nodes: Sequence[Node], always_kept: Iterable[str], keep: Sequence[str] | None) -> set[Value]:
    """Losses are kept too, and so are the tops of a Split whose bottom is."""
    if keep is None:
        return set()
    names = {name for node in nodes for name in node.top_names}
    for name in keep:
        if name not in names:
            raise ModelError(f"`keep` names {name!r}, which is not a blob{did_you_mean(str(name), names)}")
    kept, dropped = {*keep, *always_kept}, set()
    for node in nodes:
        if node.traits.role != "fork" or node.bottom[0] in dropped:
            tops = zip(node.top, node.top_names, node.loss_weights)
            dropped |= {value for value, name, weight in tops if name not in kept and not weight}
    return dropped


def refuse(name: str, action: str) -> NoReturn:
    raise ModelError(f"cannot {action} blob {name!r}, which is not in `keep`: add it there when you build the net")


class DroppedBlob(Blob):
    """Has a shape, but no values to rely on."""

    def __init__(self, value: Value, name: str) -> None:
        self._value, self._name = value, name

    def _view(self, tensor: Tensor, gpu: bool) -> NoReturn:
        refuse(self._name, "read or write")
