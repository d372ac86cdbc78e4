"""All that a net is built from."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import ModelError
from ..plan import transfer
from ..plan.analysis import Ends
from ..plan.graph import Graph
from ..plan.plan import Plan, check_precision
from ..plan.rewrite import select_layers
from ..proto import caffe_pb2
from ..proto.schema import enum_name
from ..proto.text import Prototxt
from ..proto.weights import StoredLayer


def names(given: Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


class Options(NamedTuple):
    phase: int
    level: int | None = None
    stages: Sequence[str] | None = None
    precision: str | None = None
    keep: Sequence[str] | None = None
    allow_python: bool = True
    deterministic: bool = False
    ends: Ends | None = None

    def checked(self, net: Any) -> "Options":
        """With the NetParameter's own defaults filled in."""
        precision = self.precision or enum_name(net, "precision").lower()
        check_precision(precision)
        if self.phase not in (caffe_pb2.TRAIN, caffe_pb2.TEST):
            raise ModelError(f"phase is {self.phase!r}; it must be caffelite.TRAIN or caffelite.TEST")
        if not isinstance(self.level, int | np.integer | None):
            raise ModelError(
                f"level is {self.level!r}; it must be a whole number. For a weight file, write weights=..."
            )
        keep = None if self.keep is None or net.debug_info else names(self.keep)
        where = int(self.phase), int(self.level or 0), names(self.stages or ())
        return Options(*where, precision, keep, self.allow_python, self.deterministic or net.deterministic, self.ends)


def make_plan(prototxt: Prototxt, options: Options, stored: Sequence[StoredLayer] = (), fills: bool = True) -> Plan:
    """The prototxt is used up. Layers that `stored` holds skip their fillers, as do all without `fills`."""
    specs = select_layers(prototxt, options.phase, options.level or 0, options.stages or ())
    if not specs:
        raise ModelError(f"{prototxt.source}: has no layers for this phase, level and stage")
    specs = transfer.without_fillers(specs, stored) if fills else [spec._replace(fills=False) for spec in specs]
    net, precision = prototxt.net, options.precision or "fp32"
    graph = Graph(
        specs, net.name, options.phase, precision, net.force_backward, options.keep, options.allow_python, options.ends
    )
    return Plan(graph, options.deterministic, may_hide=options.keep is None)
