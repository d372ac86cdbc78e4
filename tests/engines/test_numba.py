import multiprocessing
import warnings

import numpy as np
import pytest

from ..nets import assert_close, build, inputs, layer, log_softmax, noise


@pytest.mark.parametrize(("precision", "lowest", "tolerance"), [("fp32", -87, 6e-7), ("fp64", -700, 2e-15)])
def test_exp_and_log_are_accurate_for_every_value_not_just_the_largest(precision, lowest, tolerance):
    x = np.stack([np.zeros(5000), np.linspace(lowest, 0, 5000)], axis=1).astype(np.float32)
    net = build(
        inputs(x=x.shape),
        layer("p", "Softmax", "x", "p"),
        layer("log_p", "LogSoftmax", "x", "log_p"),
        precision=precision,
    )
    outputs, powers = net.forward(x=x), np.exp(x.astype(float))
    np.testing.assert_allclose(outputs["p"], powers / powers.sum(1, keepdims=True), rtol=tolerance)
    np.testing.assert_allclose(outputs["log_p"], log_softmax(x), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("shape", [(700, 1001), (40, 9001), (3, 21, 9001)], ids=str)
def test_streamed_stores_handle_every_alignment(monkeypatch, shape):
    monkeypatch.setattr("caffelite.engines.numba.walk._STREAMED_BYTES", 0)
    net = build(inputs(x=shape), layer("op", "Softmax", "x", "y"))
    p, dy = np.exp(log_softmax(noise(*shape))), noise(*shape, seed=1)
    assert_close(net.forward(x=noise(*shape))["y"], p)
    assert_close(net.backward(y=dy)["x"], p * (dy - (dy * p).sum(1, keepdims=True)))


def threaded_softmax():
    net = build(inputs(x=(1000, 1000)), layer("op", "Softmax", "x", "y"))
    return float(net.forward()["y"].sum())


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork here")
def test_threads_work_after_a_fork():
    assert threaded_softmax() == pytest.approx(1000)
    with warnings.catch_warnings(action="ignore"), multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(threaded_softmax).get(timeout=60) == pytest.approx(1000)
