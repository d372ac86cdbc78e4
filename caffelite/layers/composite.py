"""Layers that a net replaces with simpler ones, so that engines, fusion and export need not know them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..layer import Layer
from ..proto import blocks, caffe_pb2
from .base import Traits


class Part(NamedTuple):
    param: Any  # a LayerParameter
    parameters: int  # how many it will have
    leads: bool  # it does the work that the composite is named for, so its engine is the composite's


class Parts:
    """Collects a composite's layers. Their names, which their tops have too, start with the composite's."""

    def __init__(self, prefix: str, made: list[Part]) -> None:
        self._prefix, self._made = prefix, made

    def within(self, name: str) -> "Parts":
        return Parts(f"{self._prefix}/{name}", self._made)

    def add(self, name: str, kind: str, *bottom: str, parameters: int = 0, leads: bool = False, **fields: Any) -> str:
        """`fields` are the LayerParameter's, with blocks as dicts. Returns the top."""
        name = f"{self._prefix}/{name}"
        wide = blocks.wide_class(caffe_pb2.LayerParameter)(name=name, type=kind, bottom=bottom, top=[name], **fields)
        self._made.append(Part(blocks.converted(wide, caffe_pb2.LayerParameter), parameters, leads))
        return name

    def split(self, name: str, bottom: str, axis: int, tops: Sequence[str]) -> list[str]:
        """Into equal slices."""
        self.add(name, "Slice", bottom, slice_param={"axis": axis})
        self._made[-1].param.top[:] = names = [f"{self._prefix}/{top}" for top in tops]
        return names


class CompositeLayer(Layer):
    """It has one top, and never runs itself. Its parameters are those of its parts, in their order."""

    traits: Traits  # only the number of bottoms counts

    def expand(self, parts: Parts, bottom: Sequence[str]) -> None:
        """Add the parts, of which at least one leads. The last one's top becomes the composite's."""
        raise NotImplementedError
