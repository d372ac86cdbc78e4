"""What needs a real GPU, apart from the kernels' maths."""

import gc
import threading

import numpy as np
import pytest

import caffelite
from caffelite.devices import cuda

from ..nets import assert_close, build, conv, dense, inputs, layer, log_softmax, noise


def test_gpu_views_are_writable_and_stay_live(gpu):
    cupy = cuda.cupy()
    net = build(inputs(x=(2, 8, 4, 4)), conv("c", "x", 8), precision="bf16")
    held, outputs = net.blobs["x"].gpu_data.reshape(-1), []
    for scale in 1, 2, 1, 0:
        held[...] = cupy.asarray(noise(256) * scale)
        net.forward_pass()
        result = net.blobs["c"].gpu_data
        assert isinstance(result, cupy.ndarray) and result.flags.c_contiguous and result.dtype == np.float32
        outputs.append(result.get())
    assert np.array_equal(outputs[0], outputs[2]) and not np.array_equal(outputs[0], outputs[1])
    assert_close(outputs[3], np.full((2, 8, 4, 4), 0.1), 1e-2)


def test_gpu_data_reaches_pytorch_without_a_copy(gpu):
    torch = pytest.importorskip("torch")
    net = build(inputs(x=(2, 5)), layer("op", "Softmax", "x", "y"))
    torch.from_dlpack(net.blobs["x"].gpu_data).copy_(torch.from_numpy(noise(2, 5)))
    assert_close(net.forward()["y"], np.exp(log_softmax(noise(2, 5))))


def test_a_held_host_view_is_seen_by_later_passes(gpu):
    net = build(inputs(x=(2, 3)), dense("fc", "x", 4), precision="bf16")
    x, weights = net.blobs["x"].data, net.params["fc"][0].data
    for step in range(4):
        x[...], weights[...] = noise(2, 3, seed=step), noise(4, 3, seed=9 + step)
        assert_close(net.forward()["fc"], x @ weights.T + net.params["fc"][1].data, 2e-2)


def test_labels_never_narrow(gpu):
    net = build(
        inputs(x=(1000, 1000), label=(1000, 1)),
        layer("pass_on", "ReLU", "label", "passed"),
        layer("loss", "SoftmaxWithLoss", "x passed", "loss"),
        precision="bf16",
    )
    assert net.forward(x=np.eye(1000) * 32, label=np.arange(1000)[:, None])["loss"] < 1e-6


def test_a_bad_label_in_a_replayed_pass_raises_at_the_next_wait(gpu):
    net = build(inputs(x=(4, 5), label=(4,)), layer("head", "SoftmaxWithLoss", "x label", "loss"))
    for _ in range(3):
        net.forward()
    net.blobs["label"].data[2] = 17
    net.forward_pass()
    with pytest.raises(caffelite.DataError, match=r"'head'.*label 17 "):
        caffelite.synchronize()
    net.blobs["label"].data[2] = 1
    assert net.forward()["loss"] == pytest.approx(np.log(5))


def test_passes_run_on_the_users_stream_and_from_several_threads(gpu):
    worst = []

    def work(seed):
        net = build(inputs(x=(8, 3)), dense("fc", "x", 30), layer("op", "Softmax", "fc", "y", "engine: CUDNN"))
        weights, bias = (blob.data.copy() for blob in net.params["fc"])
        with cuda.cupy().cuda.Stream(non_blocking=True):
            for step in range(20):
                x = noise(8, 3, seed=seed + step)
                worst.append(np.abs(net.forward(x=x)["y"] - np.exp(log_softmax(x @ weights.T + bias))).max())

    threads = [threading.Thread(target=work, args=(100 * number,)) for number in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(worst) == 60 and max(worst) < 1e-6


def test_one_threads_waits_do_not_break_anothers_captures(gpu):
    done, captured = threading.Event(), []

    def capture():
        for _ in range(30):
            net = build(inputs(x=(2, 8)), dense("fc", "x", 8), layer("op", "Softmax", "fc", "y"))
            captured.append([net.forward()["y"].sum() for _ in range(3)][-1])
        done.set()

    thread, waiting = threading.Thread(target=capture), build(inputs(x=(2, 8)), layer("op", "TanH", "x", "y"))
    thread.start()
    while thread.is_alive():
        waiting.forward()
        caffelite.synchronize()
    assert done.is_set() and np.allclose(captured, 2)


def test_memory_stays_flat_over_reshapes_and_returns_with_the_net(gpu):
    pool = cuda.cupy().get_default_memory_pool()
    gc.collect()
    empty, used = pool.used_bytes(), []
    net = build(inputs(x=(1, 8, 40, 40)), conv("c", "x", 8), layer("op", "Softmax", "c", "y"))
    for _ in range(4):
        for size in 40, 31, 22, 13:
            net.blobs["x"].reshape(1, 8, size, size)
            net.forward()
        used.append(pool.used_bytes())
    assert len(set(used[1:])) == 1
    del net
    gc.collect()
    assert pool.used_bytes() <= empty


def test_an_unknown_gpu_is_refused(gpu):
    with pytest.raises(caffelite.EngineError, match="no GPU 99"):
        caffelite.set_device(99)
