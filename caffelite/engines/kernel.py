"""What an engine implements. A kernel binds its launches to buffers once; a launch then only launches."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..blob import Value
from ..devices import cuda
from ..devices.formats import Array, Element, Extent, Format
from ..devices.launch import Launch
from ..devices.tensor import Tensor, allocate
from ..ops import AxisOp

_BYTE = Element("byte", "uint8", "unsigned char", 1)


class Unsupported(Exception):
    """An engine cannot run an op. The message is the reason, which users see."""


@dataclass(frozen=True)
class Setting:
    element: Element  # what the GPU stores activations in
    tf32: bool  # matrix products may round float32 inputs
    channels_last: bool  # how the first bottom arrives
    backward: bool  # a backward pass may follow


class Workspace:
    """Memory that all of a net's steps share, since they run one after another. It starts as zeros and only grows."""

    def __init__(self) -> None:
        self._blocks: dict[Hashable, Array] = {}
        self.tables: dict[tuple[float, ...], Tensor] = {}

    def block(self, name: Hashable, count: int, dtype: str, gpu: bool = True) -> Array:
        size, old = max(count, 1) * np.dtype(dtype).itemsize, self._blocks.get((name, gpu))
        if old is None or old.size < size:
            # Steps that are already bound keep the old block; doubling bounds what those add up to.
            self._blocks[name, gpu] = allocate(
                max(size + -size % 16, 0 if old is None else 2 * old.size), Format(gpu, _BYTE)
            )
        return self._blocks[name, gpu].view(dtype)


@dataclass
class Operands:
    """Hands a kernel its flat buffers, and notes which it reads and writes. Their values come later."""

    workspace: Workspace
    place: str = ""
    bottom: Sequence[Value] = ()
    top: Sequence[Value] = ()
    params: Sequence[Value] = ()
    saved: Sequence[Value] = ()
    propagate_down: Sequence[bool] = ()
    learns: Sequence[bool] = ()
    carried: Sequence[Value] = ()
    reads: list[tuple[Tensor, Format]] = field(default_factory=list)
    writes: list[tuple[Tensor, Format]] = field(default_factory=list)
    owned: list[Any] = field(default_factory=list)  # what the launches point to, and nothing else keeps alive
    _scratch_used: int = 0

    def read(self, tensor: Tensor, format: Format) -> Array:
        self.reads.append((tensor, format))
        return tensor.buffer(format)

    def write(self, tensor: Tensor, format: Format) -> Array:
        """The kernel must overwrite every value."""
        self.writes.append((tensor, format))
        return tensor.buffer(format)

    def update(self, tensor: Tensor, format: Format) -> Array:
        self.read(tensor, format)
        return self.write(tensor, format)

    def gradient(self, index: int, format: Format) -> Array | None:
        """A parameter's diff to add to, or None if it is absent or needs no gradient."""
        return self.update(self.params[index].diff, format) if index < len(self.params) and self.learns[index] else None

    def constant(self, values: tuple[float, ...], format: Format) -> Array | None:
        """A table of settings, or None if it is empty."""
        if not values:
            return None
        if values not in self.workspace.tables:
            table = self.workspace.tables[values] = Value(format.element, (len(values),)).data
            table.expose(gpu=False)[: len(values)] = values
        return self.read(self.workspace.tables[values], format)

    def scratch(self, count: int, dtype: str = "uint8", gpu: bool = True) -> Array:
        """At least `count` values of junk, which are this step's until it ends."""
        self._scratch_used += 1
        self.owned.append(self.workspace.block(self._scratch_used, count, dtype, gpu))
        return self.owned[-1]

    def fault(self, describe: Callable[[float], str]) -> int:
        """The address at which a GPU kernel may `report` a bad value."""
        place = self.place
        self.owned.append(cuda.new_fault(lambda value: f"{place}: {describe(value)}"))
        return self.owned[-1].address


class Kernel:
    """One way to run one op at one shape. The constructor raises Unsupported if it cannot."""

    gpu = True
    replayable = True  # its launches neither allocate nor synchronise, so a CUDA graph can hold them
    by_default = True  # otherwise it runs only where its engine is named
    note = ""

    def __init__(self, op: Any, setting: Setting) -> None:
        self.op = op
        self.setting = setting
        self.channels_last = setting.channels_last and self.gpu
        self.element = setting.element if self.gpu else setting.element.wide
        self.plain = Format(self.gpu, self.element)
        self.wide = Format(self.gpu, self.element.wide)

    def activation(self, value: Value) -> Format:
        return self.plain.with_channels_last(value.shape) if self.channels_last else self.plain

    def forward(self, io: Operands) -> list[Launch]:
        raise NotImplementedError

    def backward(self, io: Operands) -> list[Launch]:
        raise NotImplementedError


class AxisKernel(Kernel):
    """A kernel over (outer, channels, inner). To it, channels-last data is simply more rows."""

    def __init__(self, op: AxisOp, setting: Setting) -> None:
        super().__init__(op, setting)
        self.channels_last = self.channels_last and op.axis == 1
        self.format = self.plain.with_channels_last(op.shape) if self.channels_last else self.plain
        self.extent: Extent = op.extent.as_rows() if self.channels_last else op.extent
