import numpy as np
import pytest

import caffelite

from .nets import assert_close, build, inputs, layer


def filled(filler, kernel=5):
    """Weights of shape (60, 40, kernel, kernel): the fan-in is 1000 and the fan-out 1500."""
    settings = f"convolution_param {{ num_output: 60 kernel_size: {kernel} weight_filler {{ {filler} }} }}"
    return build(inputs(x=(1, 40, 5, 5)), layer("conv", "Convolution", "x", "y", settings)).params["conv"][0].data


@pytest.mark.parametrize(
    ("filler", "mean", "variance"),
    [
        ("value: 3", 3, 0),
        ('type: "uniform" min: 1 max: 4', 2.5, 0.75),
        ('type: "gaussian" mean: 2 std: 3', 2, 9),
        ('type: "gaussian" sparse: 15', 0, 0.25),
        ('type: "xavier"', 0, 1 / 1000),
        ('type: "xavier" variance_norm: FAN_OUT', 0, 1 / 1500),
        ('type: "msra" variance_norm: AVERAGE', 0, 2 / 1250),
    ],
)
def test_moments(filler, mean, variance):
    weights = filled(filler)
    assert weights.mean() == pytest.approx(mean, abs=0.02 * variance**0.5)
    assert weights.var() == pytest.approx(variance, rel=0.05)


def test_unit_ball_and_bilinear():
    assert_close(filled('type: "positive_unitball"').sum(axis=(1, 2, 3)), np.ones(60))
    assert_close(filled('type: "bilinear"', 4)[7, 3], np.outer(*[[0.25, 0.75, 0.75, 0.25]] * 2))
    assert_close(filled('type: "bilinear"', 3)[0, 0, 1], [0.5, 1, 0.5])


def test_a_seed_repeats_the_weights():
    drawn = []
    for seed in 1, 1, 2:
        caffelite.set_random_seed(seed)
        drawn.append(filled('type: "msra"'))
    assert np.array_equal(drawn[0], drawn[1]) and not np.array_equal(drawn[0], drawn[2])
