"""Softmax on every engine, against a float64 calculation written here."""

import dataclasses

import numpy as np
import pytest

import caffelite
from caffelite.devices import cuda
from caffelite.engines import ENGINES, GPU_ENGINES
from caffelite.engines.fused import regimes

from ..nets import TOLERANCE, assert_close, build, inputs, layer, log_softmax, noise
from .shapes import ODD_STRIPS, REGIME_SHAPES

ALGORITHMS = ["ACCURATE", "FAST", "LOG"]


def softmax_net(shape, engine, settings="", top="y", **options):
    net = build(inputs(x=shape), layer("op", "Softmax", "x", top, f"softmax_param {{ {settings} }}"), **options)
    net.set_engine("op", engine)
    return net


def check(net, x, log, axis=1, tolerance=TOLERANCE["fp32"]):
    top, dy, log_p = net.outputs[0], noise(*x.shape, seed=1), log_softmax(x, axis)
    p = np.exp(log_p)
    net.blobs["x"].reshape(x.shape)
    assert_close(net.forward(x=x)[top], log_p if log else p, tolerance, "forward")
    total = (dy if log else dy * p).sum(axis, keepdims=True, dtype=float)
    assert_close(net.backward(**{top: dy})["x"], dy - p * total if log else p * (dy - total), tolerance, "backward")


@pytest.mark.parametrize("precision", ["fp32", "fp64"])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("top", ["y", "x"], ids=["apart", "in-place"])
def test_every_axis_of_every_rank(engine, algorithm, precision, top):
    for shape in (70,), (6, 70), (3, 4, 5), (2, 5, 4, 3), (2, 3, 2, 4, 3):
        for axis in range(-len(shape), len(shape)):
            net = softmax_net(shape, engine, f"axis: {axis} algorithm: {algorithm}", top, precision=precision)
            check(net, noise(*shape) * 2, algorithm == "LOG", axis, TOLERANCE[precision])


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_reshape_from_rows_to_spatial_and_back(engine, algorithm):
    net = softmax_net((4, 10), engine, f"algorithm: {algorithm}")
    for shape in [(4, 10), (2, 10, 3, 5), (4, 10), (9, 130), (2, 10, 3, 5)] * 3:
        check(net, noise(*shape), algorithm == "LOG")
        if engine == "CUDNN":
            assert ("INSTANCE" if len(shape) == 2 else "CHANNEL") in net.explain()


@pytest.mark.parametrize("shape", REGIME_SHAPES, ids=str)
@pytest.mark.parametrize("algorithm", ["ACCURATE", "LOG"])
@pytest.mark.parametrize("engine", ["FUSED", "NUMBA", "CAFFE"], indirect=True)
def test_edges_between_regimes(engine, algorithm, shape):
    net = softmax_net(shape, engine, f"algorithm: {algorithm}", top="x" if shape[1] % 2 else "y")
    for seed in range(3 if engine == "FUSED" else 1):  # teams carry state from one launch to the next
        check(net, noise(*shape, seed=seed + 2) * 2, algorithm == "LOG")


@pytest.mark.parametrize(
    "shape",
    [(601, 7), (9, 17), (5, 1001), (3, 50257), (2, 40000), (2, 700, 20), (2, 21, 52), (2, 150, 67), *ODD_STRIPS],
    ids=str,
)
@pytest.mark.parametrize("precision", ["fp64", "bf16", "fp16"])
@pytest.mark.parametrize("engine", GPU_ENGINES, indirect=True)
def test_other_types_in_each_regime(engine, precision, shape):
    for algorithm in "ACCURATE", "LOG":
        net = softmax_net(shape, engine, f"algorithm: {algorithm}", precision=precision)
        # A narrow log p is off by up to half a unit in its last place, which exp(y) in the gradient magnifies.
        check(net, noise(*shape), algorithm == "LOG", tolerance=TOLERANCE[precision] * 2)


@pytest.mark.parametrize("shape", [(2, 160_004), (2, 1400, 196), (3, 2001, 67), (2, 1501, 301)], ids=str)
@pytest.mark.parametrize(("precision", "top"), [("fp32", "y"), ("bf16", "y"), ("fp32", "x")])
def test_a_small_old_gpu_needs_no_clusters_and_reads_twice(gpu, monkeypatch, shape, precision, top):
    chosen, choose = [], regimes.choose
    monkeypatch.setattr(regimes, "choose", lambda *arguments: chosen.append(choose(*arguments)) or chosen[-1])
    older = dataclasses.replace(cuda.chip(), capability=(8, 0), multiprocessors=2, shared_memory=48 << 10)
    monkeypatch.setattr(cuda, "chip", lambda: older)
    for algorithm in "ACCURATE", "LOG":
        net = softmax_net(shape, "FUSED", f"algorithm: {algorithm}", top, precision=precision)
        check(net, noise(*shape), algorithm == "LOG", tolerance=TOLERANCE[precision] * 2)
    assert {regime.kernel for regime in chosen} == {"strips"} and any(each.tiles > each.slots for each in chosen)


AWKWARD = [(6, 10), (6, 1001), (4, 40000), (4, 19, 7), (4, 300, 8), (4, 50001), (4, 900, 8)]
AWKWARD += [(4, 19, 1089), (4, 300, 36), (4, 900, 36), (4, 2100, 9), (4, 2100, 261)]


@pytest.mark.parametrize("shape", AWKWARD, ids=str)
@pytest.mark.parametrize("algorithm", ["ACCURATE", "LOG"])
def test_masks_and_nan_stay_in_their_own_distribution(engine, algorithm, shape):
    x = noise(*shape)
    x[0, :-2] = -np.inf
    x[1, 3] = np.nan
    x[2, 1::2] = -np.inf
    check(softmax_net(shape, engine, f"algorithm: {algorithm}"), x, algorithm == "LOG")


@pytest.mark.parametrize("shape", AWKWARD, ids=str)
@pytest.mark.parametrize("offset", [-1e7, 200])
def test_common_offset_costs_no_accuracy(engine, shape, offset):
    x = (noise(*shape) * 2 + offset).astype(np.float32)
    check(softmax_net(shape, engine), x, log=False)
    if engine != "CUDNN":  # its LOG adds the maximum back, as docs/softmax.md says
        check(softmax_net(shape, engine, "algorithm: LOG"), x, log=True)


def test_fast_is_right_across_its_documented_range(engine):
    x = noise(3, 100) + np.float32([[-67], [0], [61]])
    check(softmax_net(x.shape, engine, "algorithm: FAST"), x, log=False, tolerance=2e-5)


@pytest.mark.parametrize(("phase", "log"), [(caffelite.TRAIN, True), (caffelite.TEST, False)])
def test_algorithm_train_replaces_algorithm_in_training(engine, phase, log):
    check(softmax_net((3, 5), engine, "algorithm: DEFAULT algorithm_train: LOG", phase=phase), noise(3, 5), log)


def test_second_bottom_is_ignored(engine):
    net = build(inputs(x=(3, 5), label=(3,)), layer("op", "Softmax", "x label", "y"))
    net.set_engine("op", engine)
    assert_close(net.forward(x=noise(3, 5), label=np.arange(3))["y"], np.exp(log_softmax(noise(3, 5))))
    assert not net.backward(y=noise(3, 5, seed=1))["label"].any()


def test_any_engine_can_finish_what_another_began(gpu):
    x, dy = noise(4, 9, 3), noise(4, 9, 3, seed=1)
    p = np.exp(log_softmax(x))
    net = softmax_net(x.shape, "DEFAULT")
    assert net.engines["op"] == "FUSED"
    for first in ENGINES:
        for second in ENGINES:
            net.set_engine("op", first)
            net.forward(x=x)
            net.set_engine("op", second)
            assert_close(net.backward(y=dy)["x"], p * (dy - (dy * p).sum(1, keepdims=True)))


def test_cudnn_splits_what_one_descriptor_cannot_hold(gpu, monkeypatch):
    monkeypatch.setattr("caffelite.engines.cudnn.softmax.MOST_ELEMENTS", 1000)
    for shape in (333, 7), (9, 11, 13):
        check(softmax_net(shape, "CUDNN"), noise(*shape), log=False)
