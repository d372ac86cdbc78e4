"""How a kernel gets its memory. It binds its launches to buffers once; a launch then only launches."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from ..blob import Value
from ..devices import cuda
from ..devices.formats import BYTE, Array, Format
from ..devices.launch import Launch
from ..devices.memory import allocate
from ..devices.reuse import SharedMemory
from ..devices.tensor import Tensor

_LARGEST_DOUBLED = 4 << 20
SMALLEST_BORROWED = 1 << 20

Made = TypeVar("Made")


class Workspace:
    """Memory that all of a net's steps share, since they run one after another. It starts as zeros and only grows."""

    def __init__(self) -> None:
        self._blocks: dict[Hashable, Array] = {}
        self.tables: dict[tuple[float, ...], Tensor] = {}
        self.derived: dict[Hashable, Derived] = {}
        self.lender: SharedMemory | None = None
        self.outgrown = 0  # bytes in the blocks that larger ones have replaced

    def block(self, name: Hashable, count: int, dtype: str, gpu: bool = True) -> Array:
        size, old = max(count, 1) * np.dtype(dtype).itemsize, self._blocks.get((name, gpu))
        if old is None or old.size < size:
            # Steps that are already bound keep the old block; doubling bounds what the small ones add up to.
            doubled = 0 if old is None else min(2 * old.size, _LARGEST_DOUBLED)
            self._blocks[name, gpu] = allocate(max(size, doubled), Format(gpu, BYTE))
            self.outgrown += 0 if old is None else old.size
        return self._blocks[name, gpu].view(dtype)


class Derived:
    """Arrays that follow from parameters alone, such as folded or packed weights, and what recomputes them."""

    def __init__(self, io: "Operands", result: Any, launches: Sequence[Launch]) -> None:
        self.io, self.result, self._launches = io, result, launches
        self._sources = [*(tensor for tensor, _ in io.reads), *io.followed]
        self._generations = [tensor.generation for tensor in self._sources]
        self._versions: list[int] | None = None

    def is_bound(self) -> bool:
        return self._generations == [tensor.generation for tensor in self._sources]

    def refresh(self) -> None:
        if (versions := [tensor.version for tensor in self._sources]) != self._versions:
            if any(format.gpu for tensor in self._sources for format in tensor.current[:1]):
                for tensor in self.io.followed:  # passes write its sources, so this may soon run in a CUDA graph
                    tensor.read(tensor.plain(gpu=True))
            self.io.run(self._launches)
            self._versions = versions


class Part(NamedTuple):
    """One of the layers in a fused run."""

    params: Sequence[Value]
    saved: Sequence[Value]
    learns: Sequence[bool]
    top: Value


@dataclass
class Operands:
    """Hands a kernel its flat buffers, and notes which it reads and writes. Their values come later.

    For a fused run, `bottom` and `top` are the whole run's, and `parts` has each layer by its role.
    """

    LANES: ClassVar[int] = 4  # for branches that may overlap on a GPU; one more is for work set aside

    workspace: Workspace
    place: str = ""
    bottom: Sequence[Value] = ()
    top: Sequence[Value] = ()
    params: Sequence[Value] = ()
    saved: Sequence[Value] = ()
    propagate_down: Sequence[bool] = ()
    learns: Sequence[bool] = ()
    carried: Sequence[Value] = ()
    parts: Mapping[str, Part] = field(default_factory=dict)
    lane: int = 0
    barrier: bool = False  # nothing may overlap this step
    gpu: bool = True  # where its kernel runs
    trimmed: bool = False  # the kernel gets arrays of exactly the values, not the whole buffers
    moment: int | None = None  # when it runs, in the time of the workspace's lender
    reads: list[tuple[Tensor, Format]] = field(default_factory=list, init=False)
    writes: list[tuple[Tensor, Format]] = field(default_factory=list, init=False)
    skipped: list[Tensor] = field(default_factory=list, init=False)  # what the unfused layers would have written
    mirrored: list[tuple[Tensor, Format]] = field(default_factory=list, init=False)
    followed: list[Tensor] = field(default_factory=list, init=False)  # read in no format that is bound
    derived_arrays: list[Derived] = field(default_factory=list, init=False)
    later: list["Operands"] = field(default_factory=list, init=False)
    launches: list[Launch] = field(default_factory=list, init=False)  # of a step made by `then`
    owned: list[Any] = field(default_factory=list, init=False)  # what the launches point to, and nothing else keeps
    borrowed: list[Array] = field(default_factory=list, init=False)  # scratch in the place of blobs that are idle
    _scratch_used: int = field(default=0, init=False)

    def read(self, tensor: Tensor, format: Format) -> Array:
        self.reads.append((tensor, format))
        return self._trim(tensor.buffer(format), tensor.count)

    def follow(self, tensor: Tensor) -> Callable[[], Array]:
        """For a `derived` array: what a launch calls for a weight's plain values, which need not stay on the GPU."""
        self.followed.append(tensor)
        return tensor.in_passing

    def write(self, tensor: Tensor, format: Format) -> Array:
        """The kernel must overwrite every value."""
        self.writes.append((tensor, format))
        return self._trim(tensor.buffer(format), tensor.count)

    def _trim(self, buffer: Array, count: int) -> Array:
        return buffer[:count] if self.trimmed else buffer

    def update(self, tensor: Tensor, format: Format) -> Array:
        self.read(tensor, format)
        return self.write(tensor, format)

    def mirror(self, tensor: Tensor, format: Format) -> Array:
        """A second copy of an updated tensor, which the kernel keeps up to date too."""
        self.mirrored.append((tensor, format))
        return self.read(tensor, format)

    def gradient(self, index: int, format: Format, part: Part | None = None) -> Array | None:
        """A parameter's diff to add to, or None if it is absent or needs no gradient."""
        params, learns = (part or self).params, (part or self).learns
        return self.update(params[index].diff, format) if index < len(params) and learns[index] else None

    def constant(self, values: tuple[float, ...], format: Format) -> Array | None:
        """A table of settings, or None if it is empty."""
        if not values:
            return None
        if values not in self.workspace.tables:
            table = self.workspace.tables[values] = Value(format.element, (len(values),)).data
            table.expose(gpu=False)[: len(values)] = values
        return self.read(self.workspace.tables[values], format)

    def derived(self, name: Hashable, make: Callable[["Operands"], tuple[Made, Sequence[Launch]]]) -> Made:
        """Arrays that this layer keeps under `name`, for all shapes and passes.

        `make` allocates them, reads parameters through the Operands that it is given, and returns the arrays with
        the launches that fill them. Those run before this step whenever one of the parameters has been written.
        """
        key = name, *(value for part in self.parts.values() or [self] for value in part.params)
        if key not in self.workspace.derived or not self.workspace.derived[key].is_bound():
            io = replace(self, moment=None)
            self.workspace.derived[key] = Derived(io, *make(io))
        self.derived_arrays.append(self.workspace.derived[key])
        return self.derived_arrays[-1].result

    def then(self, aside: bool = False) -> "Operands":
        """A further step, which runs after this one; add to its `launches`. One set aside may overlap later layers."""
        self.later.append(replace(self, lane=self.LANES if aside else self.lane))
        return self.later[-1]

    def scratch(self, count: int, dtype: str = "uint8", gpu: bool | None = None) -> Array:
        """At least `count` values of junk, which are this step's until it ends."""
        gpu = self.gpu if gpu is None else gpu
        size, lender = count * np.dtype(dtype).itemsize, self.workspace.lender
        if gpu and lender and self.moment is not None and size >= SMALLEST_BORROWED:
            # Work set aside takes from the other end, so that it can still overlap.
            loan = lender.lend(size, self.moment, self.borrowed, from_top=self.lane == self.LANES)
            if loan is not None:
                self.borrowed.append(loan)
                return self._trim(loan.view(dtype), count)
        self._scratch_used += 1
        self.owned.append(self.workspace.block((self._scratch_used, self.lane if gpu else 0), count, dtype, gpu))
        return self._trim(self.owned[-1], count)

    def fault(self, describe: Callable[[float], str]) -> int:
        """The address at which a GPU kernel may `report` a bad value."""
        place = self.place
        self.owned.append(cuda.new_fault(lambda value: f"{place}: {describe(value)}"))
        return self.owned[-1].address

    def tensors(self) -> Iterator[Tensor]:
        for io in self, *(derived.io for derived in self.derived_arrays):
            yield from io.followed
            for tensor, format in io.reads + io.writes:
                yield from (tensor, format.within.whole) if format.within else (tensor,)

    def run(self, launches: Sequence[Launch]) -> None:
        for derived in self.derived_arrays:
            derived.refresh()
        for tensor, format in self.reads:
            if format not in tensor.current:
                tensor.read(format)
        for tensor, format in self.writes:
            tensor.written(format)
        for tensor, format in self.mirrored:
            tensor.current += (format,)
        for tensor in self.skipped:
            tensor.current = ()
        for launch in launches:
            launch()
