"""The settings that forks add to others' layers."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from caffelite import DataError, ModelError

from ...nets import assert_close, build, layer, noise
from ..cases import scored
from ..support import each_runnable, net_on
from .running import one_layer, output, zeros

sizes = st.integers(1, 3)


@given(sizes, sizes, sizes, sizes)
def test_pixel_shuffle(side, depth, height, width):
    x = noise(2, depth * side**2, height, width)
    y = output("Reshape", f"reshape_param {{ pixelshuffler: {side} shape {{ dim: {list(x.shape)} }} }}", x=x)
    for row, column in itertools.product(range(side), repeat=2):
        assert (y[:, :, row::side, column::side] == x[:, row * side + column :: side**2]).all()


@pytest.mark.parametrize("scale", ["", "scale_h: 2 scale_w: 3"])
def test_upsample_to_a_size(scale):
    x = noise(1, 2, 3, 4)
    y = output("Upsample", f"upsample_param {{ {scale} upsample_h: 6 upsample_w: 12 }}", x=x)
    assert (y == x.repeat(2, 2).repeat(3, 3)).all()


def test_continuation_indicator(mode):
    marks = layer("op", "ContinuationIndicator", "", "y", "continuation_indicator_param { time_step: 3 batch_size: 2 }")
    assert build(marks).forward()["y"].tolist() == [[0, 0], [1, 1], [1, 1]]
    with pytest.raises(ModelError, match="batch_size must be set"):
        build(marks.replace("batch_size: 2", ""))


@given(
    st.lists(st.tuples(st.integers(4, 70), st.integers(1, 4)), min_size=1, max_size=3),
    st.sampled_from([("", [1]), ("fixed_ratio: [4, 1]", [4, 1]), ("aspect_ratio: 4", [1, 4, 0.25])]),
)
def test_dense_priors_match_plain_loops(pairs, ratios):
    settings = "".join(f"fixed_size: {side} density: {density} " for side, density in pairs) + ratios[0]
    got = output("PriorBox", f"prior_box_param {{ {settings} }}", **zeros(x=(1, 1, 2, 3), image=(1, 3, 32, 48)))
    want = []
    for y, x, (side, density), ratio in itertools.product([8, 24], [8, 24, 40], pairs, ratios[1]):
        for row, column in itertools.product(range(density), repeat=2):
            across, down = (at - side // 2 + side // density * (step + 0.5) for at, step in [(x, column), (y, row)])
            half_width, half_height = side * ratio**0.5 / 2, side / ratio**0.5 / 2
            want += [max(across - half_width, 0) / 48, max(down - half_height, 0) / 32]
            want += [min(across + half_width, 48) / 48, min(down + half_height, 32) / 32]
    assert_close(got[0, 0], np.array(want))


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("PriorBox", "fixed_size: [8, 16] density: 2", "one density above 0 for each"),
        ("PriorBox", "fixed_size: 8 density: 0", "one density above 0 for each"),
        ("PriorBox", "min_size: 8 density: 2", "not both"),
        ("PriorBox", "fixed_size: 8 density: 1 fixed_ratio: 1 aspect_ratio: 2", "not both"),
        ("PriorBox", "fixed_size: 8 density: 2000000000", "'op'"),
        ("Reshape", "pixelshuffler: 3", "pixelshuffler 3 must divide"),
        ("Reshape", "pixelshuffler: 0", "pixelshuffler must be"),
    ],
)
def test_bad_settings(kind, settings, message):
    block, names = {"PriorBox": ("prior_box_param", "xz"), "Reshape": ("reshape_param", "x")}[kind]
    with pytest.raises(ModelError, match=message):
        one_layer(kind, f"{block} {{ {settings} }}", **dict.fromkeys(names, noise(1, 4, 2, 2)))


@pytest.mark.parametrize(("boxes", "named"), [(4 * 21 + 2, True), (4 * 4 + 2, False)])
def test_the_faceboxes_authors_priors_are_recognised(boxes, named):
    arrays = zeros(x=(1, 4 * boxes), scores=(1, 2 * boxes), priors=(1, 2, 4 * (4 * 3 + 2)))
    with pytest.raises(ModelError, match="14 priors") as caught:
        one_layer("DetectionOutput", "detection_output_param { num_classes: 2 }", **arrays)
    assert ("FaceBoxes" in str(caught.value)) == named


@each_runnable([scored(kind, "void", (2, 3)) for kind in ("Accuracy", "SoftmaxWithLoss")], precisions=["fp32"])
def test_a_void_label_suggests_ignore_label(case, engine, precision):
    block = "accuracy_param" if case.kind == "Accuracy" else "loss_param"

    def score(settings):
        net = net_on(replace(case, settings=settings), engine, precision)
        return float(net.forward(x=noise(2, 3), label=np.array([1, 255]))["y"])

    advice = f"{block} {{ ignore_label: 255 }}"
    with pytest.raises(DataError, match=f"label 255 .* add {advice}"):
        score("")
    assert np.isfinite(score(advice))
