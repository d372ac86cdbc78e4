"""Every method that timing may choose for a convolution or a product is right, and so is the cache of timings."""

import itertools
import json

import numpy as np
import pytest

import caffelite
from caffelite.engines import tuning
from caffelite.engines.caffe import winograd
from caffelite.engines.caffe.head import HeadKernel
from caffelite.engines.cudnn import forms

from ..layers.case import Case
from ..layers.cases import convolution, deconvolution
from ..layers.support import each_runnable, net_on
from ..layers.test_cases import results
from ..nets import TOLERANCE, assert_close, build, conv, inputs, layer, noise, on_numpy
from ..plan.blocks import BLOCKS
from ..plan.test_fusion import assert_same, both_passes

CASES = [
    convolution("stem", (3, 3, 23, 20), "num_output: 16 kernel_size: 7 stride: 2 pad: 3"),
    convolution("wide-stride", (2, 3, 27, 31), "num_output: 8 kernel_size: 11 stride: 4"),
    convolution("grey", (2, 1, 9, 8), "num_output: 20 kernel_size: 3 pad_h: 1 pad_w: 0"),
    convolution("pointwise", (3, 40, 7, 5), "num_output: 24 kernel_size: 1"),
    convolution("halves", (2, 16, 9, 7), "num_output: 32 kernel_size: 5 pad: 2 group: 2"),
    convolution("dense", (2, 16, 9, 7), "num_output: 32 kernel_size: 3 pad: 1"),
    convolution("unpadded", (3, 24, 6, 13), "num_output: 40 kernel_size: 3 pad_h: 0 pad_w: 2 group: 2"),
    convolution("many-tiles", (5, 9, 47, 50), "num_output: 11 kernel_size: 3 pad: 1"),
    *(
        convolution(f"depthwise-{size}-{step}-{pad}", (2, depth, 17, 10), f"num_output: {depth} group: {depth} {own}")
        for depth, size, step, pad in [(136, 3, 1, 1), (24, 3, 2, 1), (6, 3, 2, 0), (5, 5, 2, 2), (8, 5, 1, 4)]
        for own in [f"kernel_size: {size} stride: {step} pad: {pad}"]
    ),
    deconvolution("doubling", (2, 16, 5, 4), "num_output: 8 kernel_size: 4 stride: 2 pad: 1"),
    Case("InnerProduct", "tall", {"x": (300, 72)}, "inner_product_param { num_output: 40 }"),
]


def each_method(monkeypatch):
    """In round n, every kernel takes its nth method."""
    longest = 1

    def choose(self, direction):
        nonlocal longest
        methods = list(self._built(direction))
        if not methods:
            raise caffelite.engines.Unsupported("it has no method")
        longest = max(longest, len(methods))
        return *methods[number % len(methods)], None

    monkeypatch.setattr(HeadKernel, "_choose", choose)
    for number in itertools.takewhile(lambda number: number < longest, itertools.count()):
        yield number


@each_runnable(CASES, ["CUDNN", "CAFFE"], ["fp32", "tf32", "bf16"])
def test_every_method_matches_float64(case, engine, precision, monkeypatch):
    check_every_method(case, engine, precision, monkeypatch)


@each_runnable(CASES, ["CUDNN", "CAFFE"], ["fp32"])
def test_every_method_matches_float64_in_pieces(case, engine, precision, monkeypatch):
    monkeypatch.setattr(forms, "_PIECE_BYTES", 1)
    monkeypatch.setattr(winograd, "_PIECE_BYTES", 1500000 if "many" in str(case) else 45000)
    check_every_method(case, engine, precision, monkeypatch)


def check_every_method(case, engine, precision, monkeypatch):
    monkeypatch.setattr(winograd, "_SHORTEST_SPLIT", 7)
    want = results(case, on_numpy(case.net("fp64")))
    for number in each_method(monkeypatch):
        net = net_on(case, engine, precision)
        for name, values in results(case, net, passes=2).items():
            assert_close(values, want[name], 2 * TOLERANCE[precision], f"{name} with method {number}")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("engine", ["CUDNN", "CAFFE"])
@pytest.mark.parametrize("name", ["basic", "depthwise", "inception"])
def test_every_method_folds_and_keeps_nan(gpu, name, engine, precision, monkeypatch):
    monkeypatch.setattr(forms, "_PIECE_BYTES", 15000)
    twin = BLOCKS[name].twin(caffelite.TEST)
    twin.blobs["x"].data[1, 0, 6, 5] = np.nan
    want = twin.forward()["scores"]
    assert np.isnan(want[1]).all() and np.isfinite(want[0]).all()
    for number in each_method(monkeypatch):
        net = BLOCKS[name].net(caffelite.TEST, precision=precision)
        for each, made in net.layer_dict.items():
            if made.type == "Convolution":
                net.set_engine(each, engine)
        net.blobs["x"].data[1, 0, 6, 5] = np.nan
        assert_close(net.forward()["scores"], want, 4 * TOLERANCE[precision], f"method {number}")


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16"])
@pytest.mark.parametrize("engine", ["CUDNN", "CAFFE"])
@pytest.mark.parametrize("phase", [caffelite.TRAIN, caffelite.TEST])
def test_every_method_works_inside_a_concat_and_a_slice(gpu, phase, engine, precision, monkeypatch):
    monkeypatch.setattr(forms, "_PIECE_BYTES", 15000)  # some layers go whole, and some an image at a time
    both_passes(twin := BLOCKS["joined"].twin(phase), phase)
    for _ in each_method(monkeypatch):
        net = BLOCKS["joined"].net(phase, precision=precision)
        for name in "point", "halves", "normal", "bare":
            net.set_engine(name, engine)
        both_passes(net, phase)
        assert_same(net, twin, 1e-4 if precision == "fp32" else 0.05)


@pytest.fixture
def timed(gpu, monkeypatch, tmp_path):
    calls, measure = [], tuning.trial
    monkeypatch.setenv("CAFFELITE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tuning, "trial", lambda *given: calls.append(1) or measure(*given))

    def run(size=32, **options):
        """As a new process would. Returns how many methods were timed."""
        tuning._known.cache_clear()
        calls.clear()
        layers = inputs(x=(4, 16, size, size)), conv("c", "x", 32), layer("act", "ReLU", "c", "c")
        caffelite.set_random_seed(0)
        net = build(*layers, phase=caffelite.TEST, force_backward=False, precision="bf16", **options)
        twin = on_numpy(build(*layers, precision="fp64"))
        twin.params["c"][0].data[...], x = net.params["c"][0].data, noise(4, 16, size, size)
        assert_close(net.forward(x=x)["c"], twin.forward(x=x)["c"], TOLERANCE["bf16"])
        return len(calls)

    tuning._shapes_met.clear()
    yield run
    tuning._known.cache_clear()


def test_timings_are_kept_and_a_damaged_cache_is_harmless(timed):
    assert timed(deterministic=True) == 0
    assert timed() > 1 and timed() == 0
    jobs = json.loads(tuning.cache_path().read_text())
    for damage in "{", "[1]", json.dumps(dict.fromkeys(jobs, ("gone #3", 1.0))), json.dumps(dict.fromkeys(jobs, 7)):
        tuning.cache_path().write_text(damage)
        assert timed() > 1 and timed() == 0


def test_a_cache_that_cannot_be_written_is_harmless(timed, tmp_path):
    (tmp_path / "cache").write_text("a file in the folder's place")
    assert timed() > 1


def test_a_layer_that_meets_ever_new_shapes_stops_timing(timed):
    assert [bool(timed(size)) for size in range(20, 31)] == [True] * 8 + [False] * 3


def test_deterministic_runs_give_the_same_bits(gpu):
    def train():
        caffelite.set_random_seed(0)
        net = BLOCKS["inception"].net(caffelite.TRAIN, precision="bf16", deterministic=True)
        BLOCKS["inception"].feed(net, (32, 3, 48, 48))
        sgd = caffelite.SGD(net, 0.1, 0.9)
        for _ in range(6):
            sgd.step()
        return b"".join(blob.data.tobytes() for blobs in net.params.values() for blob in blobs)

    assert train() == train()


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_layer_whose_best_engines_want_gigabytes_stays_on_cudnn(gpu, deterministic):
    layers = inputs(x=(128, 512, 28, 28)), conv("c", "x", 512, "engine: CUDNN")
    net = build(*layers, phase=caffelite.TEST, force_backward=False, deterministic=deterministic)
    twin = on_numpy(build(inputs(x=(1, 512, 28, 28)), layers[1], precision="fp64"))
    twin.params["c"][0].data[...] = net.params["c"][0].data
    net.blobs["x"].data[-1] = x = noise(1, 512, 28, 28)
    assert net.engines["c"] == "CUDNN"
    assert_close(net.forward()["c"][-1:], twin.forward(x=x)["c"], 5e-5)
