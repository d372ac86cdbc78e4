"""Net's methods beyond single passes."""

import logging
import re

import numpy as np
import pytest

import caffelite
from caffelite import ModelError

from .nets import assert_close, build, dense, inputs, layer, noise


def affine(net, x, name="fc"):
    return x @ net.params[name][0].data.T + net.params[name][1].data


def squashed(*more, **options):
    return build(inputs(x=(4, 3)), dense("fc", "x", 2), layer("act", "TanH", "fc", "y"), *more, **options)


@pytest.mark.parametrize("count", [1, 4, 10])
def test_forward_all_takes_any_number_of_samples_and_returns_copies(mode, count):
    net, x = squashed(), noise(count, 3)
    results = net.forward_all(blobs=iter(["fc"]), x=x)
    net.forward(x=noise(4, 3, seed=1))
    assert_close(results["fc"], affine(net, x))
    assert_close(results["y"], np.tanh(affine(net, x)))


def test_forward_all_gives_a_loss_for_each_batch(mode):
    net = build(inputs(x=(2, 1)), layer("sum", "Reduction", "x", "total"))
    assert net.forward_all(x=[[1], [2], [3], [4], [5]])["total"].tolist() == [3, 7, 5]


def test_forward_backward_all_pads_with_no_gradient(mode):
    net, x, dy = squashed(), noise(10, 3), noise(10, 2, seed=1)
    outputs, gradients = net.forward_backward_all(blobs=["fc"], diffs=["fc"], x=x, y=dy)
    inner = dy * (1 - np.tanh(affine(net, x)) ** 2)
    assert sorted(outputs) == ["fc", "y"] and sorted(gradients) == ["fc", "x"]
    assert_close(gradients["fc"], inner)
    assert_close(gradients["x"], inner @ net.params["fc"][0].data)
    assert_close(net.params["fc"][1].diff, inner.sum(axis=0))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({}, "at least one"),
        ({"x": noise(0, 3)}, "at least one"),
        ({"xx": noise(2, 3)}, "no blob 'xx'; did you mean 'x'"),
        ({"x": noise(2, 5)}, r"does not fit blob 'x' of shape \(4, 3\)"),
        ({"x": noise(2, 3), "y": noise(3, 2)}, "equally many samples"),
    ],
)
def test_samples_that_do_not_fit(arrays, message):
    with pytest.raises(ModelError, match=message):
        squashed().forward_backward_all(**arrays)


def test_share_with_shares_values_but_not_gradients(mode):
    owner, net, x = squashed(), squashed(dense("own", "y", 2)), noise(4, 3)
    own = net.params["own"][0].data.copy()
    net.forward(x=x)
    net.share_with(owner)
    for _ in range(3):
        owner.params["fc"][0].data[...] += 0.25
        assert_close(net.forward(blobs=["fc"])["fc"], affine(owner, x))
    net.backward(own=np.ones((4, 2)))
    assert net.params["fc"][0].diff.any() and not owner.params["fc"][0].diff.any()
    assert np.array_equal(net.params["own"][0].data, own)


def test_share_with_refuses_other_shapes():
    with pytest.raises(ModelError, match=r"'fc'.*\(2, 3\).*\(5, 3\)"):
        squashed().share_with(build(inputs(x=(1, 3)), dense("fc", "x", 5)))


def test_callbacks_surround_each_layer_and_may_edit_its_blobs(mode):
    net, seen, x = squashed(), [], noise(4, 3)
    for when in "before_forward", "after_forward", "before_backward", "after_backward":
        getattr(net, when)(lambda index, when=when: seen.append(f"{when[0]}{when.split('_')[1][0]}{index}"))
    net.after_forward(lambda index: index == 1 and net.blobs["fc"].data.__imul__(2))
    assert_close(net.forward(x=x)["y"], np.tanh(2 * affine(net, x)))
    net.backward(end="fc")
    assert " ".join(seen) == "bf0 af0 bf1 af1 bf2 af2 bb2 ab2 bb1 ab1"


def test_debug_info_logs_mean_magnitudes(mode, caplog):
    net = squashed("debug_info: true", keep=[])
    with caplog.at_level(logging.INFO, "caffelite"):
        net.forward(x=noise(4, 3))
        net.backward(y=noise(4, 2))
    for words, values in {
        r"\[Forward\] Layer fc, top blob fc data": net.blobs["fc"].data,
        r"\[Forward\] Layer fc, param blob 0 data": net.params["fc"][0].data,
        r"\[Backward\] Layer act, bottom blob fc diff": net.blobs["fc"].diff,
        r"\[Backward\] Layer fc, param blob 1 diff": net.params["fc"][1].diff,
    }.items():
        assert float(re.search(rf"{words}: (\S+)", caplog.text)[1]) == pytest.approx(np.abs(values).mean(), 1e-4)


def test_a_weight_file_in_the_place_of_the_level_is_not_ignored(tmp_path):
    (tmp_path / "net").write_text(inputs(x=(1,)))
    with pytest.raises(ModelError, match=r"level is 'net\.caffemodel'.*weights="):
        caffelite.Net(tmp_path / "net", caffelite.TEST, "net.caffemodel")
