"""Moving parameters between a net and a weight file, or another net, by layer name."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from ..errors import ModelError, logger
from ..proto.weights import SavedLayer, StoredLayer
from .composites import Holder
from .graph import Graph
from .node import blame
from .parameters import assign, check_fit
from .rewrite import LayerSpec

_NAMES_SHOWN = 8

Source = TypeVar("Source", StoredLayer, Holder)


class CopyReport(NamedTuple):
    """Names of layers with parameters."""

    loaded: list[str]
    skipped: list[str]  # in the file, but not in the net
    initial: list[str]  # in the net, but not in the file: they keep the values that they had


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + f" and {more} more" * (more > 0)


def _matches(graph: Graph, sources: Sequence[Source]) -> list[tuple[Holder, Source]]:
    """Layers that share a name pair up in order, if both sides have equally many. Otherwise the last source wins."""
    by_name: dict[str, list[Source]] = defaultdict(list)
    for source in sources:
        by_name[source.name].append(source)
    learners = Counter(node.name for node in graph.holders() if node.params)
    nodes = [node for node in graph.holders() if node.name in by_name and (node.params or not learners[node.name])]
    queues = {name: iter(found) for name, found in by_name.items() if len(found) == learners[name]}
    return [(node, next(queues[node.name]) if node.name in queues else by_name[node.name][-1]) for node in nodes]


def without_fillers(specs: Sequence[LayerSpec], stored: Sequence[StoredLayer]) -> list[LayerSpec]:
    """For a net that `load` will fill: drawing the numbers that it overwrites would take longer than loading."""
    names = {layer.name for layer in stored}
    return [spec._replace(fills=spec.param.name not in names) for spec in specs]


def _adopted(node: Holder, stored: StoredLayer) -> StoredLayer:
    """For a layer that forks store in other ways."""
    adopt = getattr(node.array_layer, "adopt", None)
    return stored._replace(blobs=adopt(stored.blobs)) if adopt else stored


def load(graph: Graph, stored: Sequence[StoredLayer], path: str) -> CopyReport:
    matches, learners = _matches(graph, stored), [node for node in graph.holders() if node.params]
    if learners and not matches:
        found = f"only for {_listed([layer.name for layer in stored])}" if stored else "nor for any other"
        raise ModelError(
            f"{path}: has no weights for this net's layers ({_listed([n.name for n in learners])}), {found}"
        )
    matches = [(node, _adopted(node, layer)) for node, layer in matches]
    for node, layer in matches:
        with blame(node.place):
            check_fit(node, layer.blobs, path, graph.parameters.owned(node))
            for blob in filter(None, layer.blobs):
                blob.read()  # damage in an HDF5 file shows only now, and must find the net unchanged
    for node, layer in matches:
        with blame(node.place):
            assign(node, layer.blobs)

    written = {value.data for node, layer in matches for value, blob in zip(node.params, layer.blobs) if blob}
    reached = {node: any(value.data in written for value in node.params) for node in learners}
    matched = {node.name for node, _ in matches}
    report = CopyReport(
        loaded=[node.name for node in learners if reached[node]],
        skipped=[layer.name for layer in stored if layer.name not in matched],
        initial=[node.name for node in learners if not reached[node]],
    )
    logger.info("Loaded %d layers from %s: %s", len(report.loaded), path, _listed(report.loaded))
    for name in report.skipped:
        logger.info("Ignoring source layer %s", name)
    if report.initial:
        logger.info("Not in %s, so left at their initial values: %s", path, ", ".join(report.initial))
    return report


def share(graph: Graph, other: Graph) -> bool:
    """Give `graph` the other's parameter memory, and tell whether it lacked any. The gradients stay its own."""
    matches = _matches(graph, [node for node in other.holders() if node.params])
    for node, source in matches:
        ours, theirs = ([(value.shape, value.data.element.name) for value in n.params] for n in (node, source))
        if ours != theirs:
            raise ModelError(f"{node.place}: cannot share its parameters {ours} with the other net's {theirs}")
    shared = {own.data: value.data for node, source in matches for own, value in zip(node.params, source.params)}
    for value in (value for node in graph.nodes for value in node.params):
        value.data = shared.get(value.data, value.data)
    return any(own is not theirs for own, theirs in shared.items())


def saved_layers(graph: Graph, with_diffs: bool = False) -> list[SavedLayer]:
    return [
        SavedLayer(
            node.param,
            [value.data.peek().reshape(value.shape) for value in node.params],
            [value.diff.peek().reshape(value.shape) if with_diffs else None for value in node.params],
            graph.parameters.owned(node),
        )
        for node in graph.holders()
    ]
