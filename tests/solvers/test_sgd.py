import numpy as np
import pytest

import caffelite
from caffelite.devices import cuda
from caffelite.engines import tuning

from ..nets import ROOT, assert_close, build, copy_params, dense, inputs, layer, noise, on_numpy

RESIDUAL = ROOT / "models/residual_block/train.prototxt"


def classifier(multipliers="", **options):
    loss = layer("loss", "SoftmaxWithLoss", "fc label", "loss")
    return build(
        inputs(x=(4, 300), label=(4,)), dense("fc", "x", 3, multipliers), loss, force_backward=False, **options
    )


@pytest.mark.parametrize("precision", ["fp32", "fp64"])
def test_steps_follow_caffes_rule(mode, precision):
    net = classifier("param { decay_mult: 2 } param { lr_mult: 3 decay_mult: 0 }", precision=precision)
    twin = on_numpy(classifier(precision="fp64"))
    copy_params(net, twin)
    sgd, velocities = caffelite.SGD(net, 0.01, momentum=0.9, weight_decay=0.1), [0, 0]
    for step, rate in enumerate([0.01, 0.01, 0.01, 0.002, 0.002]):
        sgd.learning_rate = rate
        for each in net, twin:
            each.blobs["x"].data[...], each.blobs["label"].data[...] = noise(4, 300, seed=step), [0, 2, 1, 2]
        sgd.step()
        twin.clear_param_diffs()
        assert sgd.loss == pytest.approx(twin.forward()["loss"], rel=1e-5)
        twin.backward()
        for at, (blob, lr_mult, decay_mult) in enumerate(zip(twin.params["fc"], (1, 3), (2, 0))):
            velocities[at] = 0.9 * velocities[at] + rate * lr_mult * (blob.diff + 0.1 * decay_mult * blob.data)
            blob.data[...] -= velocities[at]
    for ours, expected, velocity in zip(net.params["fc"], twin.params["fc"], velocities):
        assert_close(ours.data, expected.data)
        assert_close(ours.diff, velocity)


def test_frozen_parameters_do_not_move(mode):
    net = classifier("param { lr_mult: 0 }")
    before = [blob.data.copy() for blob in net.params["fc"]]
    net.blobs["x"].data[...] = noise(4, 300)
    caffelite.SGD(net, 0.1, weight_decay=0.5).step()
    assert [np.array_equal(blob.data, old) for blob, old in zip(net.params["fc"], before)] == [True, False]


def test_nothing_to_train_and_bad_rates_are_refused():
    with pytest.raises(caffelite.ModelError, match="nothing to train"):
        caffelite.SGD(classifier("param { lr_mult: 0 } param { lr_mult: 0 }"), 0.1)
    with pytest.raises(caffelite.ModelError, match="nan"):
        caffelite.SGD(classifier(), float("nan")).step()


def load_batch(net, seed, batch=16):
    """The label is the channel that is a little brighter."""
    labels = np.random.default_rng(seed).integers(8, size=batch)
    images = noise(batch, 8, 12, 12, seed=seed)
    images[np.arange(batch), labels] += 1
    for name, values in ("data", images), ("label", labels):
        net.blobs[name].reshape(values.shape)
        net.blobs[name].data[...] = values


def train(net, steps):
    sgd, losses = caffelite.SGD(net, 0.02, momentum=0.9), []
    for step in range(steps):
        load_batch(net, step)
        sgd.step()
        losses.append(sgd.loss)
    return losses


def test_residual_block_trains_on_the_cpu():
    losses = train(caffelite.Net(RESIDUAL, caffelite.TRAIN), 100)
    assert losses[0] > 2 and np.mean(losses[-10:]) < 0.3


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.03), ("fp16", 0.01), ("tf32", 0.01), ("fp32", 1e-3)])
def test_residual_block_trains_on_cudnn_as_one_graph(gpu, monkeypatch, precision, tolerance):
    monkeypatch.setattr(tuning, "SMALLEST_TIMED", np.inf)  # timing captures graphs of its own
    net, twin = (caffelite.Net(RESIDUAL, caffelite.TRAIN, precision=each) for each in (precision, "fp64"))
    copy_params(net, twin)
    replays, capture = [], cuda.capture

    def counting_capture(work):
        graph = capture(work)
        return lambda: replays.append(graph) or graph()

    with monkeypatch.context() as patch:
        patch.setattr(cuda, "capture", counting_capture)
        losses = train(net, 100)
    assert len(replays) == 99 and len(set(replays)) == 1
    convolutions = [line for line in net.explain().splitlines() if "Convolution" in line]
    assert len(convolutions) == 3 and all("CUDNN" in line for line in convolutions)
    assert precision != "bf16" or all("bfloat16 channels-last" in line for line in convolutions)
    assert "CuPy" not in net.explain()
    caffelite.set_mode_cpu()
    assert_close(losses[:10], train(twin, 10), tolerance)
    assert np.mean(losses[-10:]) < 0.3
