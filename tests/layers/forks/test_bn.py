import numpy as np
import pytest

import caffelite
from caffelite.proto import caffe_pb2

from ...nets import assert_close, noise
from .running import assert_matches_pytorch, one_layer

X = noise(3, 4, 5, 2) + 1
PER_CHANNEL = (1, 4, 1, 1)


def bn(settings, tops="y", phase=caffelite.TRAIN):
    net = one_layer("BN", f"bn_param {{ {settings} }}", tops, phase, x=X)
    for seed, blob in enumerate(net.params["op"]):
        blob.data[...] = np.abs(noise(*blob.shape, seed=seed)) + 0.25
    return net


def normalised(torch, from_batch, eps):
    def function(x, scale, shift, *stored):
        statistics = (None, None) if from_batch else (values.detach().ravel() for values in stored)
        return torch.nn.functional.batch_norm(x, *statistics, scale.ravel(), shift.ravel(), from_batch, eps=eps)

    return function


@pytest.mark.parametrize("phase", [caffelite.TRAIN, caffelite.TEST])
def test_segnet_learns_from_the_batch_in_any_phase(mode, torch, phase):
    net = bn("bn_mode: LEARN", "y mean variance", phase)
    assert [blob.shape for blob in net.params["op"]] == [PER_CHANNEL] * 2
    assert_matches_pytorch(torch, net, normalised(torch, True, 1e-9))
    assert_close(net.blobs["mean"].data, X.mean((0, 2, 3), float, keepdims=True))
    assert_close(net.blobs["variance"].data, X.var((0, 2, 3), float, keepdims=True))


def test_segnet_inference_only_scales_and_shifts(mode, torch):
    assert_matches_pytorch(torch, bn("bn_mode: INFERENCE"), lambda x, scale, shift: x * scale + shift)


def test_training_keeps_averages_of_the_biased_statistics(mode, torch):
    net = bn("momentum: 0.75 eps: 0.125")
    before = [blob.data.copy() for blob in net.params["op"][2:]]
    assert_matches_pytorch(torch, net, normalised(torch, True, 0.125))
    for blob, old, statistic in zip(net.params["op"][2:], before, (np.mean, np.var)):
        assert_close(blob.data, 0.75 * old + 0.25 * statistic(X, (0, 2, 3), float, keepdims=True))


@pytest.mark.parametrize(("frozen", "phase", "learnt"), [(True, caffelite.TRAIN, 1), (False, caffelite.TEST, 3)])
def test_stored_statistics_stay_and_frozen_learns_nothing(mode, torch, frozen, phase, learnt):
    net = bn(f"frozen: {frozen}", phase=phase)
    before = [blob.data.copy() for blob in net.params["op"]]
    assert_matches_pytorch(torch, net, normalised(torch, False, 1e-5), learnt)
    assert np.array_equal([blob.data for blob in net.params["op"]], before)


@pytest.mark.parametrize(
    ("settings", "tops", "values"),
    [
        ("bn_param { scale_filler { value: 2 } shift_filler { value: 3 } }", "y", [2, 3]),
        ("bn_param { slope_filler { value: 2 } bias_filler { value: 3 } }", "y", [2, 3, 0, 0]),
        ("bn_param { frozen: true }", "y", [0, 0, 0, 1]),
        ("", "y", [0, 0, 0, 0]),
        ("", "y mean variance", [0, 0]),
        ("blobs { num: 1 channels: 4 height: 1 width: 1 data: [5, 5, 5, 5] }" * 2, "y", [5, 5]),
    ],
)
def test_the_dialect_follows_from_what_is_set(settings, tops, values):
    found = [blob.data for blob in one_layer("BN", settings, tops, x=X).params["op"]]
    assert np.array_equal(found, [np.full(PER_CHANNEL, value) for value in values])


def weight_file(folder, count, **dimensions):
    stored = caffe_pb2.NetParameter()
    stored.layer.add(name="op", blobs=[{"data": [at + 1] * 4, **dimensions} for at in range(count)])
    (folder / "bn.caffemodel").write_bytes(stored.SerializeToString())
    return folder / "bn.caffemodel"


@pytest.mark.parametrize(
    ("settings", "count", "dimensions"),
    [
        ("bn_mode: INFERENCE", 2, {"num": 1, "channels": 4, "height": 1, "width": 1}),
        ("bn_mode: INFERENCE", 2, {"shape": {"dim": PER_CHANNEL}}),
        ("frozen: true", 4, {"shape": {"dim": PER_CHANNEL}}),
        # Later versions of yjxiong's fork save this shape.
        ("frozen: true", 4, {"shape": {"dim": (1, 4)}}),
    ],
)
def test_the_forks_weights_load(tmp_path, settings, count, dimensions):
    net = bn(settings)
    net.copy_from(weight_file(tmp_path, count, **dimensions))
    assert [blob.data.mean() for blob in net.params["op"]] == list(range(1, count + 1))


@pytest.mark.parametrize(("settings", "count"), [("", 2), ("bn_mode: LEARN", 4)])
def test_the_other_dialects_weights_are_refused(tmp_path, settings, count):
    with pytest.raises(caffelite.ModelError, match="its parameters have shapes"):
        bn(settings).copy_from(weight_file(tmp_path, count, shape={"dim": PER_CHANNEL}))
