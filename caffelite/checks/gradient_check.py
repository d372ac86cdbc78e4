"""Checking a net's backward pass against finite differences."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..blob import Blob, blob_of
from ..devices.formats import FLOAT64, Array
from ..errors import GradientError, ModelError
from ..net import Net
from ..net.arrays import assign, known
from ..process import randomness


class _Variable(NamedTuple):
    name: str
    blob: Blob
    start: Array
    checked: bool


def check_gradients(
    net: Net,
    inputs: Mapping[str, Array] | None = None,
    *,
    step: float = 1e-6,
    tolerance: float = 1e-6,
    samples: int = 32,
    seed: int = 0,
) -> float:
    """Compare backward with central differences of a random weighting of the outputs; return the largest error.

    Build the net with `precision="fp64"`, and with `force_backward: true` to check its inputs too. `inputs` sets
    input blobs; the others keep their values. Up to `samples` values of each input and parameter are tried, on the
    engines that the net uses. An error is relative to the larger of 1 and the gradient; one above `tolerance`
    raises a GradientError. Inputs, parameters and loss weights are left as they were; other diffs are not.
    """
    graph = net.graph
    if graph.parameters.data.element is not FLOAT64:
        raise ModelError('finite differences need float64: build the net with precision="fp64"')
    for name, values in (inputs or {}).items():
        assign(net.blobs, "data", {name: values}, known(net.blobs, [name]), "inputs")
    variables = _variables(net)
    if not any(variable.checked for variable in variables):
        raise ModelError("nothing in this net gets a gradient: give it a loss, or `force_backward: true`")

    random_state = randomness.state()
    memories = [(blob, blob.data.copy()) for node in graph.nodes for blob in map(blob_of, node.carried)]

    def forward(changed: _Variable | None = None, at: int = 0, by: float = 0.0) -> None:
        for variable in variables:  # in-place layers and running statistics change them
            variable.blob.data[...] = variable.start
        for blob, start in memories:
            blob.data[...] = start
        randomness.restore(random_state)
        if changed:
            changed.blob.data.flat[at] += by
        net.forward()

    random = np.random.default_rng(seed)
    forward()
    # Losses keep their weights. Other outputs get random ones, if their layer passes gradients back.
    weights: list[tuple[Blob, Array]] = []
    for node in graph.nodes:
        for position, (value, name, weight) in enumerate(zip(node.top, node.top_names, node.loss_weights)):
            is_output = name in net.outputs and graph.named[name] is value
            if node.runs_backward and (weight or (is_output and position < node.traits.tops_with_gradient)):
                blob = blob_of(value)
                weights.append((blob, blob.diff.copy() if weight else random.standard_normal(blob.shape)))
                blob.diff[...] = weights[-1][1]
    net.clear_param_diffs()
    net.backward()
    gradients = [variable.blob.diff.copy() for variable in variables]

    def objective(variable: _Variable, at: int, by: float) -> float:
        forward(variable, at, by)
        return sum(float((blob.data * weight).sum()) for blob, weight in weights)

    worst = 0.0
    try:
        for variable, gradient in zip(variables, gradients):
            for at in random.choice(gradient.size, min(samples, gradient.size) * variable.checked, replace=False):
                expected = (objective(variable, at, step) - objective(variable, at, -step)) / (2 * step)
                error = abs(gradient.flat[at] - expected) / max(1.0, abs(expected))
                if not error <= tolerance:
                    index = [int(i) for i in np.unravel_index(at, gradient.shape)]
                    raise GradientError(
                        f"{variable.name} at {index}: backward gives {gradient.flat[at]:.9g}, "
                        f"finite differences give {expected:.9g}"
                    )
                worst = max(worst, error)
    finally:
        for variable in variables:
            variable.blob.data[...] = variable.start
    return float(worst)


def _variables(net: Net) -> list[_Variable]:
    nodes = net.graph.nodes
    consumers = {value: (node, at) for node in nodes for at, value in enumerate(node.bottom)}
    found = []
    for node in nodes:
        for name, value in zip(node.top_names, node.top) if node.traits.role == "input" else ():
            user, at = consumers.get(value, (None, 0))
            checked = user is not None and user.runs_backward and user.propagate_down[at] and not user.exact
            found.append((f"input {name!r}", net.blobs[name], checked))
        for index, (blob, learns) in enumerate(zip(node.layer.blobs, node.learns)):
            found.append((f"parameter {index} of layer {node.name!r}", blob, learns and node.runs_backward))
    return [_Variable(name, blob, blob.data.copy(), checked) for name, blob, checked in found]
