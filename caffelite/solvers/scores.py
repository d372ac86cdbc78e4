"""Scoring a net over some batches, and Caffe's log lines for its outputs."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ..devices.formats import Array
from ..errors import ModelError
from ..net import Net


class TestResult(NamedTuple):
    iteration: int
    net: int  # its index in `test_nets`
    loss: float
    scores: dict[str, Array]  # the mean of each output


def outputs(net: Net) -> dict[str, Array]:
    named = net.graph.named
    return {name: named[name].data.peek().reshape(named[name].shape) for name in net.outputs}


def score(net: Net, batches: int, after_batch: Callable[[int], object] | None = None) -> tuple[float, dict[str, Array]]:
    """The mean loss, and the mean of each output."""
    loss, sums = 0.0, dict[str, Array]()
    for batch in range(batches):
        net.forward_pass()
        loss += net.graph.loss() / batches
        for name, values in outputs(net).items():
            if name in sums and sums[name].shape != values.shape:
                raise ModelError(
                    f"output {name!r} went from shape {sums[name].shape} to {values.shape}, so it has no mean"
                )
            with np.errstate(all="ignore"):
                sums[name] = sums.get(name, 0) + values.astype(float) / batches
        if after_batch:
            after_batch(batch)
    return loss, sums


def output_lines(net: Net, values: Mapping[str, Array]) -> Iterator[str]:
    for name, array in values.items():
        weight = net.blob_loss_weights[name]
        for value in np.ravel(array).tolist():
            yield f"{name} = {value:g}" + f" (* {weight:g} = {weight * value:g} loss)" * bool(weight)
