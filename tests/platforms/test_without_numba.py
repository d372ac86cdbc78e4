"""Where Numba or llvmlite is absent or broken, NUMPY runs what the cache cannot."""

import sys
from pathlib import Path

import numpy as np
import pytest

import caffelite
from caffelite.data import detection
from caffelite.data.detection import augment
from caffelite.engines import Registry, tuning
from caffelite.engines.numba import native, threads

from ..data.scenes import annotated, resizing, write_scenes
from ..nets import assert_close, build, conv, copy_params, dense, inputs, layer, noise, on_numpy
from ..solvers.runs import finish

NOTICE = "will run on NUMPY"
TRAINING = """
import caffelite, pytest
from caffelite.cli import main
from tests.nets import build, conv, dense, inputs, layer, noise
loss = layer("loss", "SoftmaxWithLoss", "fc label", "loss", "softmax_param { engine: NUMBA }")
net = build(inputs(x=(4, 3, 5, 5), label=(4,)), conv("c", "x", 4), dense("fc", "c", 3), loss)
assert set(net.engines.values()) == {"NUMPY"}, net.engines
first, sgd = float(net.forward(x=noise(4, 3, 5, 5), label=[0, 1, 2, 0])["loss"]), caffelite.SGD(net, 0.05)
for _ in range(20):
    sgd.step()
assert sgd.loss < first / 2
with pytest.raises(caffelite.EngineError, match="NUMBA cannot run it.*cannot be loaded"):
    net.set_engine("c", "NUMBA")
assert main(["device_query"]) == 0
"""


@pytest.mark.parametrize(("package", "error"), [("numba", "ImportError"), ("llvmlite", "OSError")])
def test_a_net_trains_on_numpy_after_one_notice(package, error):
    Path(f"{package}.py").write_text(f"raise {error}('it is broken\\nin several lines')")
    done = finish(sys.executable, "-c", f"import os; os.environ['NUMBA_CACHE_DIR'] = 'empty'\n{TRAINING}")
    [told] = done.stderr.splitlines()
    assert NOTICE in told and "(it is broken)" in told and package in told.lower()
    assert "NUMPY" in done.stdout and "NUMBA" not in done.stdout


@pytest.fixture
def cache_ends_after(monkeypatch):
    """As if Numba were absent, and the cache held only the first so many kernels that are asked for."""
    real = native.address_of

    def limit(count):
        def address_of(arguments, signature):
            if signature not in asked and len(asked) == count:
                raise native._lost("the cache lacks a kernel")
            asked.add(signature)
            return real(arguments, signature)

        asked = set()
        threads._load_teams_kernel.cache_clear()
        monkeypatch.setattr(native, "_why_absent", "")
        monkeypatch.setattr(native, "address_of", address_of)
        return asked

    return limit


def trained(net):
    """Everything that a script may see of both passes and of a step."""
    net.forward(x=noise(2, 3, 40, 40), label=[0, 2])
    seen = [net.blobs["c"].data.copy(), net.backward()["x"].copy()]
    caffelite.SGD(net, 0.01).step()
    return [*seen, *(blobs[0].data for blobs in net.params.values())]


def classifier(fused_head):
    pool = layer("p", "Pooling", "c", "p", "pooling_param { kernel_size: 8 stride: 8 }")
    own = 'inner_product_param { num_output: 3 weight_filler { type: "xavier" } }'
    head = [dense("fc", "p", 3), layer("loss", "SoftmaxWithLoss", "fc label", "loss")]
    head = [layer("loss", "InnerProductSoftmaxLoss", "p label", "loss", own)] if fused_head else head
    body = inputs(x=(2, 3, 40, 40), label=(2,)), conv("b", "x", 8), layer("relu", "ReLU", "b", "c")
    return build(*body, pool, *head, keep=["x", "c"])


@pytest.mark.parametrize("fused_head", [False, True])
def test_wherever_the_cache_runs_out_numpy_takes_over(cache_ends_after, caplog, fused_head):
    start, reference = classifier(fused_head), on_numpy(classifier(fused_head))
    copy_params(start, reference)
    wanted, asked = trained(reference), cache_ends_after(None)
    trained(classifier(fused_head))
    assert len(asked) > 8
    for count in range(len(asked)):
        cache_ends_after(count)
        caplog.clear()
        copy_params(start, net := classifier(fused_head))
        for got, want in zip(trained(net), wanted):
            assert_close(got, want, 2e-5, f"after {count} kernels")
        assert set(net.engines.values()) == {"NUMPY"} and [NOTICE in each for each in caplog.messages] == [True]


def test_a_layer_that_runs_itself_goes_on_too(cache_ends_after):
    own = "detection_output_param { num_classes: 2 nms_param { nms_threshold: 0.5 } code_type: CENTER_SIZE }"
    net = build(inputs(a=(1, 4), b=(1, 2), c=(1, 2, 4)), layer("y", "DetectionOutput", "a b c", "y", own))
    cache_ends_after(0)
    assert net.engines["y"] == "NUMBA"
    found = net.forward(a=np.zeros((1, 4)), b=[[0.25, 0.75]], c=[[[0, 0, 0.5, 0.5], [0.1] * 4]])["y"]
    assert found.ravel().tolist() == [0, 1, 0.75, 0, 0, 0.5, 0.5] and net.engines["y"] == "NUMPY"


def test_annotated_data_says_that_it_needs_numba(monkeypatch):
    write_scenes()
    monkeypatch.delattr(detection, "compiled", raising=False)
    monkeypatch.setitem(sys.modules, f"{detection.__name__}.compiled", None)
    monkeypatch.setattr(augment, "_compiled", augment._compiled.__wrapped__)
    with pytest.raises(caffelite.EngineError, match=r"AnnotatedData.*needs Numba"):
        annotated(1, resizing(8, 8)).forward()


def test_a_net_on_the_gpu_does_not_ask_for_numba(dry_gpu, monkeypatch):
    monkeypatch.setattr(tuning, "SMALLEST_TIMED", 0)
    monkeypatch.setattr(tuning, "recall", lambda _: None)
    monkeypatch.setattr(tuning, "remember", lambda *_: None)
    monkeypatch.setattr(tuning, "may_time", lambda *_: True)
    monkeypatch.setattr(tuning, "trial", lambda *_: lambda: 1.0)
    monkeypatch.setattr(Registry.engines["NUMBA"], "why_absent", pytest.fail)
    assert build(inputs(x=(2, 8)), dense("fc", "x", 8)).engines["fc"] == "CAFFE"
