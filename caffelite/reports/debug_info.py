"""`debug_info: true`: log the mean magnitude of everything that each layer writes."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ..devices.tensor import Tensor
from ..errors import logger
from ..plan.plan import Plan


def _magnitude(tensor: Tensor) -> float:
    return _norms([tensor])[0] / max(tensor.count, 1)


def _norms(tensors: Sequence[Tensor]) -> tuple[float, float]:
    """L1 and L2."""
    with np.errstate(all="ignore"):
        sums = [(abs(x).sum(dtype=float), np.square(x, dtype=float).sum()) for x in (each.peek() for each in tensors)]
        return float(sum(l1 for l1, _ in sums)), math.sqrt(sum(squares for _, squares in sums))


def log_magnitudes(plan: Plan, wanted: Callable[[], bool] = lambda: True) -> None:
    graph = plan.graph

    def after_forward(index: int) -> None:
        node = graph.nodes[index]
        blobs = [(f"top blob {name}", value) for name, value in zip(node.top_names, node.top)]
        for name, value in blobs + [(f"param blob {at}", value) for at, value in enumerate(node.params)]:
            if wanted():
                logger.info("    [Forward] Layer %s, %s data: %g", node.name, name, _magnitude(value.data))

    def after_backward(index: int) -> None:
        node = graph.nodes[index]
        blobs = [(f"bottom blob {name}", value) for name, value in zip(node.bottom_names, node.bottom)]
        blobs += [(f"param blob {at}", value) for at, value in enumerate(node.params)]
        for (name, value), written in zip(blobs, node.propagate_down + node.learns):
            if written and node.runs_backward and wanted():
                logger.info("    [Backward] Layer %s, %s diff: %g", node.name, name, _magnitude(value.diff))
        if index == 0 and wanted():
            values = [parameter.value for parameter in graph.parameters.distinct]
            data, diff = _norms([value.data for value in values]), _norms([value.diff for value in values])
            line = "    [Backward] All net params (data, diff): L1 norm = (%g, %g); L2 norm = (%g, %g)"
            logger.info(line, data[0], diff[0], data[1], diff[1])

    plan.callbacks.setdefault("after_forward", []).append(after_forward)
    plan.callbacks.setdefault("after_backward", []).append(after_backward)
