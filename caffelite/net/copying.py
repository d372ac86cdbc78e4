"""A net as plain data, for `pickle` and `copy.deepcopy`. A copy is built anew, and then given the first one's state."""

import io
import pickle
from typing import Any

import numpy as np

from ..blob import Blob, Value
from ..devices.tensor import is_leased
from ..engines import find_engine
from ..errors import ModelError
from ..layer import Layer
from ..layers.data.base import DataSource
from ..plan.node import Node
from ..plan.plan import Plan
from ..process import randomness

VERSION = 1
_SET_BY_THE_NET = {"layer_param", "type", "phase", "_Layer__blobs", "settings"}


class _Probe(pickle.Pickler):
    """Fails on whatever cannot be pickled, or is a part of a net."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Blob | Layer) or isinstance(getattr(value, "plan", None), Plan):
            raise TypeError
        if isinstance(value, np.ndarray) and is_leased(value):
            raise TypeError
        return NotImplemented


def _travels(value: object) -> bool:
    try:
        _Probe(io.BytesIO(), pickle.HIGHEST_PROTOCOL, buffer_callback=lambda _: False).dump(value)
    except Exception:
        return False
    return True


def _own_state(node: Node) -> Any:
    """Of a user's layer, its attributes. For a file, a thread or a view of a blob, the copy has what `setup` makes."""
    if isinstance(node.layer, DataSource):
        return node.layer.progress(), getattr(node.layer, "arrays", ())
    own = {} if node.array_layer else vars(node.layer)
    return {name: value for name, value in own.items() if name not in _SET_BY_THE_NET and _travels(value)}


def _carried(node: Node) -> list[Value]:
    return [value for value in node.carried if value is not randomness.mask_count()]


def capture(plan: Plan) -> dict[str, Any]:
    graph = plan.graph
    first: dict[object, tuple[int, int]] = {}

    def parameter(node: Node, at: int, value: Value) -> dict[str, Any]:
        place = first.setdefault(value.diff, (node.index, at))
        return {"contents": value.contents()} if place == (node.index, at) else {"same as": place}

    shown = set(graph.named.values()) - graph.dropped

    def top(value: Value) -> tuple[Any, ...]:
        # A Split's top shares its numbers with an input that may have been reshaped since the last pass.
        stale = value.count != value.data.count
        return ((value.data.count,), None, None) if stale else value.contents(value in shown)

    layers = [
        {
            "tops": [top(value) for value in node.top],
            "engine": (node.engine, node.strict),
            "precision": node.precision,
            "parameters": [parameter(node, *each) for each in enumerate(node.params)],
            "carried": [value.contents() for value in _carried(node)],
            "own": _own_state(node),
        }
        for node in graph.nodes
    ]
    return {"version": VERSION, "layers": layers}


def check_version(state: dict[str, Any]) -> None:
    if state["version"] != VERSION:
        raise ModelError(f"this Net was pickled in version {state['version']!r}; is it from a later caffelite?")


def restore(plan: Plan, state: dict[str, Any]) -> None:
    graph = plan.graph
    for node, saved in zip(graph.nodes, state["layers"]):
        node.engine, node.strict = saved["engine"]
        find_engine(node.engine, graph.allow_python)
        if saved["precision"] != node.precision:
            plan.set_precision([node], saved["precision"])
        _restore_parameters(plan, node, saved["parameters"])
        for value, contents in zip(node.top + _carried(node), saved["tops"] + saved["carried"]):
            value.restore(*contents)
        if isinstance(node.layer, DataSource):
            progress, arrays = saved["own"]
            if arrays:
                node.layer.set_arrays(*arrays)  # type: ignore[attr-defined]
            node.layer.resume(progress)
        else:
            vars(node.layer).update(saved["own"])
    plan.require_forward()
    plan.hiding.holds_values()


def _restore_parameters(plan: Plan, node: Node, saved: list[dict[str, Any]]) -> None:
    blobs = node.layer.blobs
    if len(blobs) > len(saved):
        del blobs[len(saved) :]
    for at, entry in enumerate(saved):
        if at == len(blobs):
            blobs.add_blob(0)
        if "same as" in entry:
            index, position = entry["same as"]
            if (other := plan.graph.nodes[index]).params[position].diff is not node.params[at].diff:
                blobs[at] = other.layer.blobs[position]
            continue
        if not plan.graph.parameters.owned(node)[at]:  # an assignment has ended the sharing that the prototxt asks for
            blobs[at] = Blob(node.params[at].shape, node.params[at].data.element.name)
        node.params[at].restore(*entry["contents"])
