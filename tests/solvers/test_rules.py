"""Solvers against least squares worked in float64, with Caffe's formulas."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ..nets import assert_close, dense
from .runs import ROWS, TARGETS, parameters, regression

LAYER = dense("fit", "x", 1, "param { decay_mult: 2 } param { lr_mult: 3 decay_mult: 0 }")
LR_MULT, DECAY_MULT = np.array([1] * 5 + [3]), np.array([2] * 5 + [0])
# Binary fractions, which the file's float32 holds exactly.
TYPES = {
    "SGD": {"momentum": 0.875},
    "Nesterov": {"momentum": 0.75},
    "AdaGrad": {"delta": 2**-10},
    "RMSProp": {"rms_decay": 0.875, "delta": 2**-10},
    "AdaDelta": {"momentum": 0.875, "delta": 2**-10},
    "Adam": {"momentum": 0.75, "momentum2": 0.9375, "delta": 2**-10},
    "AdamW": {"momentum": 0.75, "momentum2": 0.9375, "delta": 2**-10},
}
POLICIES = {
    "fixed": ({}, lambda at: 1),
    "step": ({"gamma": 0.5, "stepsize": 3}, lambda at: 0.5 ** (at // 3)),
    "multistep": ({"gamma": 0.25, "stepvalue": [2, 5]}, lambda at: [1, 1, 0.25, 0.25, 0.25, 0.0625, 0.0625][at]),
    "exp": ({"gamma": 0.75}, lambda at: 0.75**at),
    "inv": ({"gamma": 0.5, "power": 0.75}, lambda at: (1 + at / 2) ** -0.75),
    "poly": ({"power": 1.5, "max_iter": 7}, lambda at: (1 - at / 7) ** 1.5),
    "sigmoid": ({"gamma": -0.5, "stepsize": 3}, lambda at: 1 / (1 + math.exp((at - 3) / 2))),
    "cosine": ({"max_iter": 5}, lambda at: math.cos(min(at, 5) * math.pi / 10) ** 2),
}


def reference(w, rates, kind, settings):
    """The weights, the last step and each iteration's loss."""
    mu, delta, passes = settings.get("momentum", 0), settings.get("delta"), settings.get("iter_size", 1)
    rho, limit = settings.get("momentum2", settings.get("rms_decay")), settings.get("clip_gradients", math.inf)
    x, h, v, losses = np.c_[ROWS.reshape(12, 5), np.ones(12)], 0, 0, []
    for at, rate in enumerate(rates):
        rows = np.arange(4 * passes * at, 4 * passes * (at + 1)) % 12
        errors = x[rows] @ w - TARGETS[rows]
        losses.append((errors**2).mean() / 2)
        g = errors @ x[rows] / 4
        g *= min(1, limit / np.linalg.norm(g)) / passes
        decay = settings.get("weight_decay", 0) * DECAY_MULT * (np.sign(w) if "L1" in settings.values() else w)
        g += decay * (kind != "AdamW")
        rate = rate * LR_MULT
        if kind in ("SGD", "Nesterov"):
            h = mu * h + rate * g
            step = h if kind == "SGD" else mu * h + rate * g
        elif kind in ("AdaGrad", "RMSProp"):
            h = h + g**2 if kind == "AdaGrad" else rho * h + (1 - rho) * g**2
            step = rate * g / (h**0.5 + delta)
        elif kind == "AdaDelta":
            h = mu * h + (1 - mu) * g**2
            move = g * ((v + delta) / (h + delta)) ** 0.5
            v, step = mu * v + (1 - mu) * move**2, rate * move
        else:
            h, v = mu * h + (1 - mu) * g, rho * v + (1 - rho) * g**2
            step = rate * (1 - rho ** (at + 1)) ** 0.5 / (1 - mu ** (at + 1)) * h / (v**0.5 + delta)
            if kind == "AdamW":
                step = rate * (h / (1 - mu ** (at + 1)) / ((v / (1 - rho ** (at + 1))) ** 0.5 + delta) + decay)
        w = w - step
    return w, step, losses


def check(kind, settings, policy="fixed", precision="fp64"):
    shape, factor = POLICIES[policy]
    settings, rates = TYPES[kind] | settings, [0.0625 * factor(at) for at in range(7)]
    options = {"precision": precision}
    solver = regression("", LAYER, options, type=kind, lr_policy=policy, display=1, **shape, **settings)
    weights, step, losses = reference(parameters(solver.net).astype(float), rates, kind, settings)
    solver.step(7)
    tolerance, kept = 1e-10 if precision == "fp64" else 5e-5, settings.get("average_loss", 1)
    assert_close(parameters(solver.net), weights, tolerance)
    assert_close(np.concatenate([blob.diff.ravel() for blob in solver.net.params["fit"]]), step, tolerance)
    means = [np.mean(losses[: at + 1][-kept:]) for at in range(7)]
    assert_close(np.array(solver.displays), np.c_[range(7), means, rates], tolerance)


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("precision", ["fp32", "fp64"])
@pytest.mark.parametrize(
    "settings",
    [
        {"weight_decay": 0.125},
        {"weight_decay": 0.125, "regularization_type": "L1", "iter_size": 2, "clip_gradients": 1.5, "average_loss": 3},
    ],
    ids=["plain", "everything"],
)
def test_each_type(mode, kind, precision, settings):
    check(kind, settings, precision=precision)


@pytest.mark.parametrize("policy", POLICIES)
def test_each_policy(mode, policy):
    check("SGD", {}, policy)


@given(
    st.sampled_from(list(TYPES)),
    st.sampled_from(list(POLICIES)),
    st.fixed_dictionaries(
        {},
        optional={
            "weight_decay": st.sampled_from([0.03125, 0.5]),
            "regularization_type": st.sampled_from(["L1", "L2"]),
            "iter_size": st.integers(1, 4),
            "clip_gradients": st.sampled_from([0.25, 2, 1000]),
            "average_loss": st.integers(1, 9),
        },
    ),
)
def test_settings_combine(kind, policy, settings):
    check(kind, settings, policy)
