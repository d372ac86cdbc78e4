"""The NUMBA engine's ways around memory: bands through several layers, and parts that lie inside a Concat."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import caffelite
from caffelite.devices import cores
from caffelite.engines.numba import bands, threads, winograd

from ..nets import inputs, layer, noise
from .test_numba_layers import assert_same_outputs, fences, slide, twins  # noqa: F401


@pytest.fixture(autouse=True)
def default_threads(monkeypatch):
    monkeypatch.setattr(cores, "chosen", None)
    threads._own.array.fill(np.nan)


def normalised(name, bottom):
    return (
        layer(name, "BatchNorm", bottom, name)
        + layer(f"{name}/scale", "Scale", name, name, "scale_param { bias_term: true }")
        + layer(f"{name}/relu", "ReLU", name, name)
    )


@st.composite
def runs(draw):
    """Its layers, its input's shape, and how many steps it has."""

    def pick(*values):
        return draw(st.sampled_from(values))

    wide, stride, pad = pick(12, 24, 72), pick(1, 2), pick(0, 1)
    window = f"kernel_size: {pick(2, 3)} stride: {stride} pad: {pad}"
    first = pick("stem", "product", "strided", "norm", None)
    texts = {
        "stem": slide("a", "in", f"num_output: {wide} kernel_size: 3 stride: 2 pad: 1"),
        "product": slide("a", "in", f"num_output: {wide} kernel_size: 1 group: 3") + layer("r", "PReLU", "a", "a"),
        "strided": slide("a", "in", f"num_output: {wide} kernel_size: 1 stride: 2"),
        "norm": normalised("a", "in"),
        "shuffle": layer("b", "ShuffleChannel", "{}", "b", "shuffle_channel_param { group: 3 }"),
        "lrn": layer("b", "LRN", "{}", "b", "lrn_param { alpha: 2 }"),
        "depthwise": slide("c", "{}", f"num_output: {wide} group: {wide} {window}") + layer("s", "ReLU6", "c", "c"),
        "narrow": slide("c", "{}", f"num_output: {wide} group: {wide // 4} {window}"),
        "largest": layer("c", "Pooling", "{}", "c", f"pooling_param {{ {window} }}"),
        "average": layer("c", "Pooling", "{}", "c", f"pooling_param {{ pool: AVE {window} }}"),
        "project": slide("d", "{}", f"num_output: {pick(5, 16, 70)} kernel_size: 1"),
    }
    steps = (
        first,
        pick("shuffle", "lrn", None),
        pick("depthwise", "narrow", "largest", "average"),
        pick("project", None),
    )
    shape = pick(1, 3), 3 if first == "stem" else wide, draw(st.integers(5, 14)), draw(st.integers(5, 17))
    # A Split ends the step before, which only brings the channels last.
    layers = [
        layer("last", "Pooling", "x", "in", "pooling_param { kernel_size: 1 }"),
        layer("see", "Silence", "in", ""),
    ]
    top = "in"
    for name, step in zip("abcd", steps):
        if step:
            layers, top = [*layers, texts[step].replace('"{}"', f'"{top}"')], name
    return layers, shape, sum(map(bool, steps))


def forcing_sweeps(patch, rows):
    """Gives the lengths of the sweeps that are made."""
    lengths, sweep = [], bands.sweep
    patch.setattr(bands, "_BARRIER", 1e15)
    patch.setattr(bands, "_band_rows", lambda *_: {rows})
    patch.setattr(bands, "sweep", lambda stages: lengths.append(len(stages)) or sweep(stages))
    return lengths


@settings(max_examples=60)
@given(runs(), st.integers(1, 9))
def test_bands_of_any_height_give_the_bits_of_separate_layers(run, rows):
    layers, shape, steps = run
    (net, twin), x = twins(inputs(x=shape), *layers, keep=[]), noise(*shape)
    with pytest.MonkeyPatch.context() as patch:
        lengths = forcing_sweeps(patch, rows)
        assert_same_outputs(net, twin, 1e-5, x=x)
    assert lengths == [steps] * (steps > 1)
    apart, _ = twins(inputs(x=shape), *layers, keep=list(net.blobs))
    (name,) = net.outputs
    assert net.forward(x=x)[name].tobytes() == apart.forward(x=x)[name].tobytes()


def test_inverted_residuals_follow_edits_reshapes_and_a_change_of_engine(monkeypatch):
    lengths, layers = forcing_sweeps(monkeypatch, 3), [slide("0", "x", "num_output: 8 kernel_size: 1")]
    for n in range(3):
        layers += [
            slide(f"wide{n}", f"{n}", "num_output: 40 kernel_size: 1"),
            slide(f"slid{n}", f"wide{n}", "num_output: 40 kernel_size: 3 pad: 1 group: 40"),
            slide(f"thin{n}", f"slid{n}", "num_output: 8 kernel_size: 1"),
            layer(f"{n + 1}", "Eltwise", f"{n} thin{n}", f"{n + 1}"),
        ]
    net, twin = twins(inputs(x=(2, 8, 10, 9)), *layers, keep=[])
    for shape, edited in zip([(2, 8, 10, 9), (1, 8, 23, 5), (2, 8, 10, 9)], ["wide0", "slid1", "thin2"]):
        assert_same_outputs(net, twin, x=noise(*shape))
        for each in net, twin:
            each.params[edited][0].data[...] *= -0.5
    assert set(lengths) == {3}
    net.set_engine("slid1", "NUMPY")
    assert_same_outputs(net, twin, x=noise(2, 8, 10, 9))


@pytest.mark.parametrize("filters", [24, 170])
def test_winograd_gives_the_same_bits_whether_threads_share_its_steps_or_not(monkeypatch, filters):
    shape, found = (3, 20, 15, 18), set()
    net, twin = twins(
        inputs(x=shape, other=(3, filters, 15, 18)),
        slide("y", "x", f"num_output: {filters} kernel_size: 3 pad: 1"),
        layer("sum", "Eltwise", "other y", "sum"),
        layer("last", "PReLU", "sum", "sum"),
    )
    for count, tiles in enumerate([0, 1, 7, 60], 1):
        monkeypatch.setattr(winograd, "_tiles_apart", lambda *_, tiles=tiles: tiles)
        caffelite.set_num_threads(count)  # which binds the pass again
        assert_same_outputs(net, twin, 1e-5, x=noise(*shape), other=noise(3, filters, 15, 18, seed=1))
        found.add(net.blobs["sum"].data.tobytes())
    assert len(found) == 1


BRANCHES = {
    "product": slide("{}", "a", "num_output: 20 kernel_size: 1"),
    "Winograd": slide("{}", "a", "num_output: 16 kernel_size: 3 pad: 1"),
    "depthwise": slide("{}", "a", "num_output: 16 kernel_size: 3 pad: 1 group: 16"),
    "dilated": slide("{}", "a", "num_output: 16 kernel_size: 3 pad: 2 dilation: 2 group: 16"),
    "transposed": slide("{}", "a", "num_output: 4 kernel_size: 3 pad: 1", "Deconvolution"),
    "norm": normalised("{}", "a"),
    "pool": layer("{}", "Pooling", "a", "{}", "pooling_param { kernel_size: 3 pad: 1 }"),
}


@pytest.mark.parametrize("plain", [None, "product", "joined"])
def test_a_concat_takes_each_kind_of_part(plain):
    net, twin = twins(
        inputs(x=(2, 3, 12, 11)),
        slide("a", "x", "num_output: 16 kernel_size: 1"),
        *(text.replace('"{}', f'"{name}') for name, text in BRANCHES.items()),
        layer("joined", "Concat", " ".join(BRANCHES), "joined"),
        slide("y", "joined", "num_output: 3 kernel_size: 1"),
        keep=[],
    )
    assert "lie inside the whole" in net.explain()
    if plain:
        net.set_engine(plain, "NUMPY")
    for shape in (2, 3, 12, 11), (1, 3, 1, 1), (1, 3, 30, 20), (2, 3, 12, 11):
        assert_same_outputs(net, twin, 1e-5, x=noise(*shape))


def dense_block(growth, *more, **options):
    layers = [slide("0", "x", "num_output: 8 kernel_size: 1")]
    for n in range(4):
        layers += [
            normalised(f"norm{n}", f"{n}"),
            slide(f"wide{n}", f"norm{n}", "num_output: 16 kernel_size: 1"),
            slide(f"new{n}", f"wide{n}", f"num_output: {growth} kernel_size: 3 pad: 1"),
            layer(f"{n + 1}", "Concat", f"new{n} {n}" if n == 2 else f"{n} new{n}", f"{n + 1}"),
        ]
    ending = layer("relu", "ReLU", "4", "4"), slide("y", "4", "num_output: 3 kernel_size: 1")
    return twins(inputs(x=(2, 3, 12, 11)), *layers, *ending, *more, **options)


@pytest.mark.parametrize("growth", [3, 4, 16])
@pytest.mark.parametrize("plain", [None, "norm2", "2", "new1"])
def test_a_dense_block_grows_inside_its_last_concat(monkeypatch, growth, plain):
    forcing_sweeps(monkeypatch, 5)
    net, twin = dense_block(growth, keep=[])
    assert net.explain().count("2 of its 2 parts lie inside") == (0 if growth == 3 else 3)
    if plain:
        net.set_engine(plain, "NUMPY")
    for shape in (2, 3, 12, 11), (1, 3, 1, 1), (1, 3, 30, 20), (2, 3, 12, 11):
        assert_same_outputs(net, twin, 1e-5, x=noise(*shape))


def test_a_concat_that_is_kept_or_read_later_stays_outside_the_next():
    net, twin = dense_block(4, normalised("late", "2"), keep=["1"])
    assert_same_outputs(net, twin, 1e-5, x=noise(2, 3, 12, 11))
    np.testing.assert_allclose(net.blobs["1"].data, twin.blobs["1"].data, atol=1e-5)
    assert net.explain().count("2 of its 2 parts lie inside") == 1
