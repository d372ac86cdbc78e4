"""Many kernels as one native call."""

import _thread
import signal
import threading
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import caffelite
from caffelite.engines.numba import threads
from caffelite.engines.numba.base import floats
from caffelite.engines.numba.epilogue import affine, table
from caffelite.engines.numba.kernels.arguments import LANES, Finish

from ..nets import assert_close, build, conv, copy_params, dense, inputs, layer, noise, on_numpy
from .test_numba_runtime import default_threads  # noqa: F401


def adding_one(x, y, units):
    """Each unit is one vector."""
    whole = affine(LANES, x, y, Finish(table(LANES, 1), table(LANES, 1))).call.arguments
    return threads.launch(whole._replace(size=units * LANES, unit_size=LANES), units)


@pytest.fixture
def native_calls(monkeypatch):
    tables, lead = [], threads._lead
    monkeypatch.setattr(threads, "_lead", lambda table: (tables.append(table), lead(table)))
    return tables


@pytest.mark.parametrize("seats", [1, 2, 9])
@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 9) | st.integers(0, 5000), min_size=1, max_size=30))
def test_each_unit_runs_once_and_after_the_call_before(seats, counts):
    caffelite.set_num_threads(seats)
    x, expected, launches = floats(5000 * LANES), np.zeros(5000 * LANES), []
    for units in counts:
        launches.append(adding_one(x, x, units))
        expected[: units * LANES] += 20
    series = launches[0].join(launches)
    for _ in range(20):
        series()
    np.testing.assert_array_equal(x, expected)


def test_ctrl_c_is_heard_within_a_long_series(monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    caffelite.set_num_threads(2)
    monkeypatch.setattr(threads, "_LONGEST_DEAF", 1e-4)
    x = floats(20_000 * LANES)
    step = adding_one(x, x, 20_000)
    series = step.join([step] * 500)
    series()

    def interrupt():
        while x[0] % 500 not in range(1, 100):
            time.sleep(0)
        _thread.interrupt_main()

    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt, daemon=True).start()
        for _ in range(100):
            series()
    assert x[0] % 500 and (x == x[0]).all()


def small_net():
    middle = layer("r", "ReLU", "a", "a"), layer("p", "Pooling", "a", "p", "pooling_param { kernel_size: 2 }")
    layers = inputs(x=(2, 8, 9, 9)), conv("a", "x", 8), *middle, conv("b", "p", 8), dense("c", "b", 5)
    return build(*layers, layer("y", "Softmax", "c", "y"), phase=caffelite.TEST, force_backward=False)


def test_a_whole_pass_is_one_call(native_calls, monkeypatch):
    monkeypatch.setattr(threads, "_LONGEST_DEAF", 1e3)
    net = small_net()
    for _ in range(3):
        native_calls.clear()
        net.forward(x=noise(2, 8, 9, 9))
    assert len(native_calls) == 1


def test_edits_and_inner_blobs_are_right_in_every_pass():
    net, plain = small_net(), on_numpy(small_net())
    for turn in range(1, 7):
        if turn % 2:
            net.params["b"][0].data[...] = noise(8, 8, 3, 3, seed=turn) / 8
            copy_params(net, plain)
        for each in net, plain:
            each.forward(x=noise(2, 8, 9, 9, seed=turn))
        for name in net.blobs:
            assert_close(net.blobs[name].data, plain.blobs[name].data, 2e-5, name)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([5, 9, 14]), min_size=6, max_size=12))
def test_going_back_to_earlier_shapes(sides):
    def made():
        pool = layer("p", "Pooling", "a", "p", "pooling_param { kernel_size: 2 stride: 2 }")
        layers = inputs(x=(1, 3, 14, 14)), conv("a", "x", 6), pool, conv("b", "p", 2), layer("y", "Softmax", "b", "y")
        return build(*layers, phase=caffelite.TEST, force_backward=False)

    net, plain = made(), on_numpy(made())
    copy_params(net, plain)
    for side in *sides, *sides:
        for each in net, plain:
            each.blobs["x"].reshape(1, 3, side, side)
            each.forward(x=noise(1, 3, side, side))
        assert_close(net.blobs["y"].data, plain.blobs["y"].data)
        assert [blob.shape for blob in net.blobs.values()] == [blob.shape for blob in plain.blobs.values()]
    assert str(net.summary()).replace("NUMBA", "NUMPY") == str(plain.summary())
    assert_close(on_numpy(net).forward()["y"], plain.blobs["y"].data)
