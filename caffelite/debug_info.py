"""`debug_info: true`: log the mean magnitude of everything that each layer writes."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from .devices.tensor import Tensor
from .errors import logger

if TYPE_CHECKING:
    from .net import Net


def _magnitude(tensor: Tensor) -> float:
    return float(abs(tensor.peek()).sum(dtype=float) / max(tensor.count, 1))


def log_magnitudes(net: "Net", wanted: Callable[[], bool] = lambda: True) -> None:
    graph = net._plan.graph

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

    net.after_forward(after_forward)
    net.after_backward(after_backward)
