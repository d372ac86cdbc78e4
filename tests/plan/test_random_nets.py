"""Random graphs give the same results fused, in shared memory and overlapped as layer by layer in NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import caffelite
from caffelite.devices import reuse
from caffelite.engines import operands

from ..faults.mutations import EFFORT
from ..nets import inputs, layer, noise, on_numpy
from .blocks import FROZEN, PRODUCT

CHANNELS = 8
KINDS = {
    "conv": ("Convolution", f"convolution_param {{ num_output: {CHANNELS} kernel_size: 3 pad: 1 }}"),
    "point": ("Convolution", f"convolution_param {{ num_output: {CHANNELS} kernel_size: 1 }}"),
    "frozen": ("Convolution", f"{FROZEN} convolution_param {{ num_output: {CHANNELS} kernel_size: 1 }}"),
    "norm": ("BatchNorm", ""),
    "stored": ("BatchNorm", "batch_norm_param { use_global_stats: true }"),
    "scale": ("Scale", "scale_param { bias_term: true }"),
    "fixed": ("Scale", f"{FROZEN} scale_param {{ bias_term: true }}"),
    "sum": ("Eltwise", ""),
    "half sum": ("Eltwise", "propagate_down: false propagate_down: true"),
    "relu": ("ReLU", "relu_param { negative_slope: 0.5 }"),
    "prelu": ("PReLU", ""),
    "tanh": ("TanH", ""),
    "drop": ("Dropout", ""),
    "view": ("Reshape", "reshape_param { shape { dim: [0, 0, 0, -1] } }"),
    "pool": ("Pooling", "pooling_param { pool: AVE kernel_size: 3 pad: 1 }"),
    "swish": ("Swish", ""),
    "shift": ("Power", "power_param { scale: 0.5 shift: 0.25 }"),
    "sigmoid": ("Sigmoid", ""),
    "product": ("Eltwise", PRODUCT),
    "own": ("Negated", ""),
}
# Single layers, and the runs that fuse.
RUNS = [[kind] for kind in KINDS] + [
    ["conv", "norm", "scale", "relu"],
    ["point", "stored", "fixed", "sum", "relu"],
    ["frozen", "stored", "scale", "prelu"],
    ["norm", "scale", "sum", "relu"],
    ["scale", "half sum", "relu"],
    ["point", "relu"],
    ["shift", "tanh", "swish", "relu"],
    ["conv", "shift", "sigmoid", "product"],
    ["sigmoid", "product"],
]
# These have twice the channels between a Concat and the next Convolution or Slice.
KINDS |= {"concat": ("Concat", ""), "slice": ("Slice", "")}
JOINS = [
    ["point", "relu", "concat", "conv"],
    ["norm", "scale", "relu", "concat", "drop", "point"],
    ["conv", "concat", "slice", "conv", "relu"],
    ["frozen", "concat", "view", "slice", "point"],
    ["conv", "relu", "concat", "own", "slice"],
]


@caffelite.register_layer("Negated")
class Negated(caffelite.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = -bottom[0].data

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = -top[0].diff


@st.composite
def graphs(draw, runs):
    """The text of a net, and its blobs."""
    layers, names = [inputs(x=(3, CHANNELS, 4, 5))], ["x"]
    for run in draw(st.lists(st.sampled_from(runs), min_size=1, max_size=5)):
        name, wide = draw(st.sampled_from(names[::-1])), False
        start, gates = name, run[-1] == "product"
        for kind in run:
            other = start if kind == "product" else draw(st.sampled_from(names))
            bottoms = draw(st.permutations([name, other])) if kind in ("product", "concat") else [name]
            bottoms += [other] * kind.endswith("sum")
            was_wide, wide = wide, kind == "concat" or (wide and KINDS[kind][0] not in ("Convolution", "Slice"))
            may_overwrite = name == bottoms[0] != "x" and wide == was_wide and not (gates and name == start)
            name = name if may_overwrite and draw(st.booleans()) else f"v{len(layers)}"
            tops = draw(st.permutations([name, f"rest{len(layers)}"])) if kind == "slice" else [name]
            layers.append(layer(f"l{len(layers)}", KINDS[kind][0], " ".join(bottoms), " ".join(tops), KINDS[kind][1]))
            names += [top for top in tops if top not in names and not wide]
    for at, name in enumerate({names[-1]: 0, draw(st.sampled_from(names)): 0}):
        squares = "reduction_param { operation: SUMSQ coeff: 0.01 } loss_weight: 1 include { phase: TRAIN }"
        layers.append(layer(f"loss{at}", "Reduction", name, f"loss{at}", squares))
    return "".join(layers), names


@settings(max_examples=60 * EFFORT)
@pytest.mark.parametrize("phase", [caffelite.TRAIN, caffelite.TEST])
@pytest.mark.parametrize("runs", [RUNS + JOINS, JOINS * 5 + RUNS], ids=["mixed", "joins"])
@given(data=st.data())
def test_random_nets_match_numpy(mode, phase, runs, monkeypatch, data):
    monkeypatch.setattr(reuse, "SMALLEST_ON_GPU", 1)
    monkeypatch.setattr(operands, "SMALLEST_BORROWED", 1)
    text, names = data.draw(graphs(runs))
    keep = data.draw(st.lists(st.sampled_from(names), max_size=2) | st.none())
    net = caffelite.Net.from_string(text, phase, keep=keep)
    twin = on_numpy(caffelite.Net.from_string(text, phase, precision="fp64"))
    trains = any(node.runs_backward and any(node.learns) for node in net.graph.nodes)
    stepping = trains and data.draw(st.booleans())
    for each in net, twin:
        for seed, (name, blobs) in enumerate(each.params.items()):
            for at, blob in enumerate(blobs):
                values = noise(*blob.shape, seed=3 * seed + at)
                blob.data[...] = values / 8 if each.layer_dict[name].type == "Convolution" else abs(values) / 4 + 0.5
        caffelite.set_random_seed(0)
        sgd = caffelite.SGD(each, 1e-4) if stepping else None
        for seed in range(3):
            each.blobs["x"].data[...] = noise(3, CHANNELS, 4, 5, seed=seed) + 0.001
            if sgd:
                sgd.step()
            else:
                each.forward_pass()
                each.backward_pass()

    def compare(got, want, what):
        assert np.linalg.norm(got - want) <= 2e-3 * max(np.linalg.norm(want), 0.05), f"{what} in\n{text}"

    for name in {*net.outputs, *(names if keep is None else keep)}:
        compare(net.blobs[name].data, twin.blobs[name].data, name)
        compare(net.blobs[name].diff, twin.blobs[name].diff, f"{name} diff")
    for name, blobs in twin.params.items():
        for ours, expected in zip(net.params[name], blobs):
            compare(ours.data, expected.data, f"{name} values")
            compare(ours.diff * (1e4 if stepping else 1), expected.diff * (1e4 if stepping else 1), f"{name} gradient")


@settings(max_examples=300 * EFFORT)
@given(graph=graphs(RUNS), data=st.data())
def test_no_fusion_skips_a_diff_that_users_see(graph, data):
    """A name shows the diff of its first value that gets one. This holds whichever engines are present."""
    text, names = graph
    keep = data.draw(st.none() | st.lists(st.sampled_from(names), max_size=2))
    graph = caffelite.Net.from_string(text, caffelite.TRAIN, keep=keep).plan.graph
    backward = [node for node in reversed(graph.nodes) if node.runs_backward]
    seen = {graph.name_of[v]: v for node in backward for v, wanted in zip(node.bottom, node.propagate_down) if wanted}
    skipped = {value for fusion in graph.fusions.values() if "head" not in fusion.parts for value in fusion.inner}
    assert not [name for name, value in seen.items() if value in skipped and value not in graph.dropped], text
