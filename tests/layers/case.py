"""A small net around one layer, and makers of its inputs."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

import caffelite

from ..nets import build, inputs, layer, noise


@dataclass(frozen=True)
class Case:
    kind: str
    name: str
    shapes: dict
    settings: str = ""
    tops: str = "y"
    phase: int = caffelite.TRAIN
    values: dict = field(default_factory=dict)  # makes an input from its shape, in place of noise
    differentiable: bool = True
    fixed: tuple = ()  # inputs that get no gradient

    def __str__(self):
        return f"{self.kind}-{self.name}"

    def net(self, precision):
        """The layer is named "op". Inputs and parameters are set."""
        tested = layer("op", self.kind, " ".join(self.shapes), self.tops, self.settings)
        feeds = [inputs(**self.shapes)] if self.shapes else []
        net = build(*feeds, tested, phase=self.phase, precision=precision)
        for seed, blob in enumerate(net.params.get("op", ()), 10):
            values = noise(*blob.shape, seed=seed)
            blob.data[...] = np.abs(values) + 0.5 if self.kind == "BatchNorm" else values
        for name, array in self.inputs().items():
            net.blobs[name].data[...] = array
        return net

    @cached_property
    def node(self):
        """Its op and traits tell which engines can run it."""
        return self.net("fp32").graph.nodes[-1]

    @cached_property
    def op_type(self):
        return type(self.node.op())

    def inputs(self):
        return {
            name: self.values[name](shape) if name in self.values else noise(*shape, seed=seed)
            for seed, (name, shape) in enumerate(self.shapes.items())
        }


def labels(classes):
    return lambda shape: np.random.default_rng(1).integers(classes, size=shape).astype(np.float32)


def distinct(shape):
    """No two values of a plane tie, and none is at a kink."""
    count = int(np.prod(shape))
    return ((np.arange(count) * 101 % 251 - 125.5) / 64).reshape(shape)


def probabilities(shape):
    values = np.abs(noise(*shape, seed=3)) + 0.25
    return np.round(values / values.sum(axis=min(1, len(shape) - 1), keepdims=True) * 256 + 1) / 256
