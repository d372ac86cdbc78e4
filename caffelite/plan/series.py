"""Consecutive steps on the host as one native call: the CPU's counterpart of a CUDA graph."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from ..devices.formats import FLOAT32, Format
from ..devices.joinable import Joinable
from ..devices.launch import Launch
from ..devices.tensor import Tensor
from ..engines.operands import Derived, Operands
from .node import blame


class _Step(Protocol):
    @property
    def io(self) -> Operands: ...
    @property
    def launches(self) -> Sequence[Launch]: ...


_AnyStep = TypeVar("_AnyStep", bound=_Step)


class Series:
    """What its steps need from outside is brought up to date first. What they write, they may transpose."""

    def __init__(self, kind: type[Joinable]) -> None:
        self._kind = kind
        self._launches: list[Launch] = []
        self._launch: Launch = int
        self._inputs: list[tuple[Tensor, Format, str]] = []  # each with the place that needs it
        self._weights: list[tuple[Tensor, Format, str]] = []
        self._derived: list[Derived] = []
        self._weights_checked: object = None
        self._read: dict[Tensor, list[Format]] = {}
        self._outcome: dict[Tensor, tuple[Format, ...]] = {}
        self._writes_weights = self._always_checks = False

    def accepts(self, step: _Step) -> bool:
        outcome = self._outcome
        if any(type(launch) is not self._kind for launch in step.launches):
            return False
        if any(tensor in outcome for derived in step.io.derived_arrays for tensor, _ in derived.io.reads):
            return False
        for tensor, format in step.io.reads:
            if tensor in outcome:
                if format not in outcome[tensor] and type(self._transposition(tensor, format)) is not self._kind:
                    return False
            elif format.channels_last and any(  # two such orders share a buffer, so both cannot be ready
                other.channels_last not in (None, format.channels_last) for other in self._read.get(tensor, ())
            ):
                return False
        return True

    def _transposition(self, tensor: Tensor, new: Format) -> Launch | None:
        if len(self._outcome[tensor]) != 1:
            return None
        (old,) = self._outcome[tensor]
        plain, other = (new, old) if old.channels_last else (old, new)
        if plain != tensor.plain(gpu=False) or other.element is not FLOAT32 or other.within:
            return None
        if not (other.transposer and other.channels_last):
            return None
        outer, *sides = other.channels_last
        return other.transposer(tensor.buffer(old), tensor.buffer(new), outer, *sides[:: -1 if other is old else 1])

    def add(self, step: _Step) -> None:
        io = step.io
        for tensor, format in io.reads:
            if format not in self._outcome.get(tensor, (format,)) and (launch := self._transposition(tensor, format)):
                self._launches.append(launch)
                self._outcome[tensor] += (format,)
        self._launches += step.launches
        self._derived += io.derived_arrays
        self._always_checks |= not all(tensor.arena for each in io.derived_arrays for tensor, _ in each.io.reads)
        for tensor, format in io.reads:
            if tensor not in self._outcome and format not in self._read.setdefault(tensor, []):
                self._read[tensor].append(format)
                (self._weights if tensor.arena else self._inputs).append((tensor, format, io.place))
        for tensor, format in io.writes:
            self._outcome[tensor] = (format,)
            self._writes_weights |= bool(tensor.arena)
        for tensor, format in io.mirrored:
            self._outcome[tensor] += (format,)
        self._outcome.update(dict.fromkeys(io.skipped, ()))

    def close(self) -> None:
        """While binding, since joining may need a kernel."""
        self._launch = self._kind.join(self._launches)

    def run(self) -> None:
        place, epoch = "", Tensor.parameter_epoch
        checks = self._weights_checked is not epoch or self._always_checks
        try:
            for derived in self._derived if checks else ():
                place = derived.io.place
                derived.refresh()
            for tensor, format, place in self._inputs + self._weights if checks else self._inputs:  # noqa: B007
                if format not in tensor.current:
                    tensor.read(format)
        except Exception:
            with blame(place):
                raise
        self._weights_checked = epoch
        for tensor, current in self._outcome.items():
            tensor.current = current
            tensor.version += 1
        if self._writes_weights:
            Tensor.parameter_epoch = object()
        self._launch()


def in_series(steps: Sequence[_AnyStep]) -> list[_AnyStep | Series]:
    """A step with any launch that cannot be joined stays as it is."""
    parts: list[_AnyStep | Series] = []
    for step in steps:
        if parts and isinstance(parts[-1], Series) and parts[-1].accepts(step):
            parts[-1].add(step)
        elif isinstance(first := step.launches[0], Joinable) and (series := Series(type(first))).accepts(step):
            series.add(step)
            parts.append(series)
        else:
            parts.append(step)
    for part in parts:
        if isinstance(part, Series):
            part.close()
    return parts
