"""Arrays on their way into a net and out of it."""

import os
import signal
import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import caffelite
from caffelite.devices import cuda, workers
from caffelite.net import batches

from ..nets import assert_close, build, dense, inputs, layer, noise

DTYPES = "float32", "float64", "float16", "uint8", "int16", "int64", "bool", ">f4", ">i2"


def echo(*shape):
    """Its output is its input."""
    return build(inputs(x=shape))


@given(arrays.array_shapes(max_dims=4, max_side=7), st.sampled_from(DTYPES), st.data())
def test_any_array_arrives_as_an_assignment_would_leave_it(any_gpu, small_pieces, shape, dtype, data):
    order, step = data.draw(st.permutations(range(len(shape)))), data.draw(st.sampled_from([1, -1, 2]))
    given = [size if at == 0 or data.draw(st.booleans()) else 1 for at, size in enumerate(shape)]
    given[0] *= abs(step)
    x = (abs(noise(*np.take(given, order))) * 60).astype(dtype).transpose(np.argsort(order))[::step]
    net, want = echo(*shape), np.broadcast_to(x, shape).astype(np.float32)
    held = net.blobs["x"].data if data.draw(st.booleans()) else None
    got = net.forward(x=x)["x"]
    x[...] = 0
    assert np.array_equal(got, want) and (held is None or np.array_equal(held, want))


def test_a_blobs_own_values_may_come_back_in_another_order(any_gpu, small_pieces):
    net, x = echo(40, 50), noise(40, 50)
    assert np.array_equal(net.forward(x=net.forward(x=x)["x"][::-1])["x"], x[::-1])


def test_a_large_input_skips_the_hosts_copy(dry_gpu):
    net = build(inputs(x=(4, 10000)), layer("op", "ReLU", "x", "y"))
    net.forward(x=(x := noise(4, 10000)))
    tensor = net.graph.named["x"].data
    assert not tensor.has_buffer(tensor.plain(gpu=False)) and np.array_equal(net.blobs["x"].data, x)


@pytest.mark.parametrize("dtype", ["float32", "uint8", "float64"])
@pytest.mark.parametrize("count", [3, 8, 18])
def test_batches_sent_ahead_keep_their_order(any_gpu, small_pieces, monkeypatch, dtype, count):
    monkeypatch.setattr(batches, "_SMALLEST_SENT_AHEAD", 100)
    x, labels = (abs(noise(count, 90)) * 60).astype(dtype), np.arange(count)
    got = build(inputs(x=(4, 90), label=(4,))).forward_all(x=x, label=labels)
    assert np.array_equal(got["x"], x.astype(np.float32)) and np.array_equal(got["label"], labels)


def test_a_subclass_gets_numpy_batches_of_its_own(any_gpu, monkeypatch):
    class Centred(caffelite.Net):
        def forward(self, blobs=None, x=None):
            assert isinstance(x, np.ndarray)
            x -= 1
            return super().forward(blobs, x=x)

    monkeypatch.setattr(batches, "_SMALLEST_SENT_AHEAD", 1)
    x = noise(9, 5)
    assert np.array_equal(Centred.from_string(inputs(x=(4, 5))).forward_all(x=x)["x"], x - 1)


def test_more_than_the_shuttles_hold_goes_up_and_down_from_several_threads(gpu):
    agreed = []

    def work(seed):
        net = build(inputs(x=(9, 1 << 20)), layer("op", "AbsVal", "x", "y"))
        x = np.random.default_rng(seed).standard_normal((20, 1 << 20), np.float32)
        with cuda.cupy().cuda.Stream(non_blocking=True):
            agreed.extend(np.array_equal(net.forward(x=x[at : at + 9])["y"], abs(x[at : at + 9])) for at in range(3))
            agreed.append(np.array_equal(net.forward_all(x=x)["y"], abs(x)))

    threads = [threading.Thread(target=work, args=[seed]) for seed in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert agreed == [True] * 12


@pytest.mark.parametrize("kind", ["cupy", "cupy bytes", "torch", "torch bfloat16", "torch with a gradient"])
def test_arrays_on_the_gpu_stay_there(gpu, kind):
    net, x = build(inputs(x=(4, 6)), dense("fc", "x", 3)), np.arange(60, dtype=np.float32).reshape(6, 10)
    if "torch" in kind:
        torch = pytest.importorskip("torch")
        given = torch.tensor(x, device="cuda", requires_grad="gradient" in kind)
        given = given.bfloat16() if "bfloat16" in kind else given
    else:
        given = cuda.cupy().asarray(x, np.uint8 if "bytes" in kind else None)
    want = x.T @ net.params["fc"][0].data.T + net.params["fc"][1].data
    assert_close(net.forward_all(x=given.T)["fc"], want)
    assert_close(net.forward(x=given.T[:4])["fc"], want[:4])
    tensor = net.graph.named["x"].data
    assert not tensor.has_buffer(tensor.plain(gpu=False)) and np.array_equal(net.blobs["x"].data, x.T[:4])
    with pytest.raises(caffelite.ModelError, match=r"shape \(6, 10\) does not fit"):
        net.forward(x=given)


@pytest.mark.parametrize(("gpu_mode", "index"), [(False, 0), (True, 1)])
def test_an_array_on_a_gpu_that_is_not_in_use_may_convert_itself(request, gpu_mode, index):
    class AsInJax:
        def __dlpack_device__(self):
            return 2, index

        def __array__(self, dtype=None, copy=None):
            return noise(4, 6)

    if gpu_mode:
        request.getfixturevalue("dry_gpu")
    for run in echo(4, 6).forward, echo(3, 6).forward_all:
        assert np.array_equal(run(x=AsInJax())["x"], noise(4, 6))


@pytest.mark.parametrize("failure", [ZeroDivisionError, KeyboardInterrupt])
def test_no_thread_is_still_at_work_after_a_failure(small_pieces, failure):
    done = []

    def work(item):
        if item == 0 and failure is KeyboardInterrupt:
            signal.raise_signal(signal.SIGINT)
        elif item == 0:
            raise failure
        else:
            time.sleep(0.002)
            done.append(item)

    with pytest.raises(failure):
        workers.share_out(work, list(range(9)), 3)
    assert sorted(done) == list(range(1, 9))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_has_threads_of_its_own(small_pieces):
    meeting = threading.Barrier(3, timeout=20)
    workers.share_out(lambda _: meeting.wait(), [0, 1, 2], 3)
    if not (child := os.fork()):
        try:
            workers.share_out(lambda _: meeting.wait(), [0, 1, 2], 3)
        finally:
            os._exit(meeting.broken)
    assert os.waitpid(child, 0)[1] == 0
