"""Scoring a net over some batches, and Caffe's log lines for its outputs."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ..devices.formats import Array
from ..errors import ModelError
from ..layers.forks.detection_evaluate import VERDICT_COLUMNS
from ..net import Net
from .average_precision import average_precisions


class TestResult(NamedTuple):
    iteration: int
    net: int  # its index in `test_nets`
    loss: float
    scores: dict[str, Array]  # the mean of each output, or for DetectionEvaluate's its mAP


def outputs(net: Net) -> dict[str, Array]:
    named = net.graph.named
    return {name: named[name].data.peek().reshape(named[name].shape) for name in net.outputs}


class Scores(NamedTuple):
    loss: float
    values: dict[str, Array]
    classes: dict[str, dict[int, float]]  # for each mAP, the average precision of the classes that were detected


def verdict_outputs(net: Net) -> list[str]:
    """Those that DetectionEvaluate writes."""
    graph = net.graph
    return [name for name in net.outputs if graph.producer[graph.named[name]].type == "DetectionEvaluate"]


def score(
    net: Net, batches: int, after_batch: Callable[[int], object] | None = None, ap_version: str = "Integral"
) -> Scores:
    """The mean loss, and the mean of each output. DetectionEvaluate's rows are pooled, and give a mAP."""
    loss, sums = 0.0, dict[str, Array]()
    pooled = {name: [np.empty((0, VERDICT_COLUMNS), np.float32)] for name in verdict_outputs(net)}
    for batch in range(batches):
        net.forward_pass()
        loss += net.graph.loss() / batches
        for name, values in outputs(net).items():
            if name in pooled:
                pooled[name].append(values.reshape(-1, VERDICT_COLUMNS).copy())
                continue
            if name in sums and sums[name].shape != values.shape:
                raise ModelError(
                    f"output {name!r} went from shape {sums[name].shape} to {values.shape}, so it has no mean"
                )
            with np.errstate(all="ignore"):
                sums[name] = sums.get(name, 0) + values.astype(float) / batches
        if after_batch:
            after_batch(batch)
    classes = {}
    for name, tables in pooled.items():
        mean, classes[name] = average_precisions(np.concatenate(tables), ap_version)
        sums[name] = np.array(mean)
    return Scores(loss, dict(sorted(sums.items())), classes)


def class_lines(scores: Scores) -> Iterator[str]:
    return (f"class{label}: {value:g}" for classes in scores.classes.values() for label, value in classes.items())


def output_lines(net: Net, values: Mapping[str, Array]) -> Iterator[str]:
    for name, array in values.items():
        weight = net.blob_loss_weights[name]
        for value in np.ravel(array).tolist():
            yield f"{name} = {value:g}" + f" (* {weight:g} = {weight * value:g} loss)" * bool(weight)
