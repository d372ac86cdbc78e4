"""Blobs of more than 2**31 elements, checked on the GPU at their start, around that boundary, and at their end."""

import gc

import numpy as np
import pytest

from caffelite.devices import cuda

from ..nets import assert_close, build, inputs, layer, log_softmax

SHAPES = [(215_000_000, 10), (2_150_000, 1001), (43_000, 50_257), (420, 21, 250_001)]


@pytest.fixture
def cupy(gpu):
    pool = cuda.cupy().get_default_memory_pool()
    gc.collect()
    pool.free_all_blocks()
    if cuda.cupy().cuda.runtime.memGetInfo()[0] < 60 << 30:
        pytest.skip("needs 60 GiB of free GPU memory")
    yield cuda.cupy()
    gc.collect()
    pool.free_all_blocks()


def fill(cupy, array, seed):
    random, flat = cupy.random.default_rng(seed), array.reshape(-1)
    for start in range(0, flat.size, 1 << 28):
        part = flat[start : start + (1 << 28)]
        part[...] = random.standard_normal(part.size, cupy.float32)


def samples(shape):
    boundary = 2**31 // int(np.prod(shape[1:]))
    assert boundary < shape[0]
    return [slice(0, 1), slice(boundary - 1, boundary + 2), slice(shape[0] - 1, shape[0])]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_softmax(cupy, shape):
    net = build(inputs(x=shape), layer("op", "Softmax", "x", "y"))
    x, y = net.blobs.values()
    fill(cupy, x.gpu_data, 0)
    fill(cupy, y.gpu_diff, 1)
    for engine in "FUSED", "CUDNN", "CAFFE":
        net.set_engine("op", engine)
        y.gpu_data[...] = x.gpu_diff[...] = np.nan
        net.forward_pass()
        net.backward_pass()
        for rows in samples(shape):
            p, dy = np.exp(log_softmax(x.gpu_data[rows].get())), y.gpu_diff[rows].get()
            assert_close(y.gpu_data[rows].get(), p, what=engine)
            assert_close(x.gpu_diff[rows].get(), p * (dy - (dy * p).sum(1, keepdims=True)), what=engine)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_loss(cupy, shape):
    """Only the sampled distributions have a label, so the loss is theirs."""
    loss = layer("op", "SoftmaxWithLoss", "x label", "loss", "loss_param { ignore_label: -1 normalization: NONE }")
    net = build(inputs(x=shape, label=shape[:1] + shape[2:]), loss)
    x, label, expected = net.blobs["x"], net.blobs["label"], 0.0
    fill(cupy, x.gpu_data, 0)
    label.gpu_data[...] = -1
    for rows in samples(shape):
        label.gpu_data[rows] = 7
    net.forward_pass()
    net.backward_pass()
    for rows in samples(shape):
        log_p = log_softmax(x.gpu_data[rows].get())
        expected -= log_p[:, 7].sum()
        gradient = np.exp(log_p)
        gradient[:, 7] -= 1
        assert_close(x.gpu_diff[rows].get(), gradient)
    assert_close(net.blobs["loss"].data, expected)
