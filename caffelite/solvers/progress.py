"""What an exact resumption needs beside weights and histories, as plain data."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..blob import blob_of
from ..errors import logger
from ..layers.data.base import DataSource
from ..net import Net
from ..plan.node import Node
from ..process import randomness


class Progress(NamedTuple):
    ranks: list[dict[str, Any]]  # from `capture`
    lr: float | None  # if the user has set one
    loss_scale: tuple[float, float]


def _stateful(nets: Sequence[Net]) -> Iterator[tuple[str, Node]]:
    for number, net in enumerate(nets):
        for node in net.graph.nodes:
            if isinstance(node.layer, DataSource) or set(node.carried) - {randomness.mask_count()}:
                yield f"{number}/{node.name}/{','.join(node.top_names)}", node


def capture(nets: Sequence[Net]) -> dict[str, Any]:
    """One process's random state, data positions and recurrent states."""
    layers = {
        key: node.layer.progress()
        if isinstance(node.layer, DataSource)
        else [v.data.peek().tolist() for v in node.carried]
        for key, node in _stateful(nets)
    }
    return {"random": randomness.state(), "layers": layers}


def resume(nets: Sequence[Net], of_ranks: Sequence[dict[str, Any]], rank: int = 0) -> None:
    saved = of_ranks[rank % len(of_ranks)]
    randomness.restore(saved["random"])
    if rank >= len(of_ranks):  # a rank that has joined since
        randomness.set_random_seed(saved["random"]["masks"] + rank)
    for key, node in _stateful(nets):
        own = saved["layers"].get(key)
        if own is not None and isinstance(node.layer, DataSource):
            node.layer.resume(own)
        elif own is not None and list(map(len, own)) == [value.count for value in node.carried]:
            for value, numbers in zip(node.carried, own):
                blob_of(value).data.flat = numbers
        else:
            logger.warning("%s: the snapshot holds no state that fits it, so it starts afresh", node.place)
