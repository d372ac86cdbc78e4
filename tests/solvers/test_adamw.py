"""AdamW and the cosine policy. test_rules.py has them with clipping, multipliers and L1."""

import numpy as np
import pytest

import caffelite

from ..nets import assert_close, layer
from .runs import ROWS, TARGETS, parameters, regression, write_net, write_solver

ADAMW = {"type": "AdamW", "momentum": 0.75, "momentum2": 0.9375, "delta": 2**-4}
WARMED = {"lr_policy": "cosine", "rampup_interval": 2, "max_iter": 6, "min_lr": 2**-7}


@pytest.mark.parametrize("field", ["weight_decay", "adamw_decay"])
def test_it_steps_as_pytorch_does(mode, field):
    torch = pytest.importorskip("torch")
    solver = regression(options={"precision": "fp64"}, lr_policy="cosine", max_iter=6, **ADAMW, **{field: 0.5})
    w = torch.tensor(parameters(solver.net), requires_grad=True)
    optimizer = torch.optim.AdamW([w], 0.0625, (0.75, 0.9375), 2**-4, weight_decay=0.5)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)
    batches = zip(torch.tensor(ROWS).double().reshape(3, 4, 5), torch.tensor(TARGETS).reshape(3, 4))
    for x, y in list(batches) * 2:
        optimizer.zero_grad()
        ((x @ w[:5] + w[5] - y).square().mean() / 2).backward()
        optimizer.step()
        schedule.step()
    solver.step(6)
    assert_close(parameters(solver.net), w.detach().numpy(), 1e-10)


def test_cosine_falls_from_the_end_of_the_warm_up_to_min_lr():
    solver = regression(display=1, **WARMED)
    solver.step(8)
    falling = 2**-7 + (2**-4 - 2**-7) * np.cos(np.array([0, 1, 2, 3, 4, 4]) * np.pi / 8) ** 2
    assert_close(np.array(solver.displays)[:, 2], [2**-7, 2**-6, *falling], 1e-12)


def test_a_transformer_with_dropout_resumes_bit_for_bit():
    noisy = 'dummy_data_param { shape { dim: 2 dim: 5 dim: 8 } data_filler { type: "gaussian" } }'
    write_net(
        layer("feed", "DummyData", "", "x target", noisy),
        layer("block", "TransformerBlock", "x", "y", "transformer_block_param { heads: 2 embed: 8 }"),
        layer("loss", "EuclideanLoss", "y target", "loss"),
    )
    path = write_solver(**ADAMW, **WARMED, weight_decay=0.125, snapshot=1, random_seed=None)
    whole = caffelite.get_solver(path)
    whole.solve()
    for start in 1, 4:
        resumed = caffelite.get_solver(path)
        resumed.param.snapshot = 0
        resumed.solve(f"s_iter_{start}.solverstate")
        np.testing.assert_array_equal(parameters(resumed.net), parameters(whole.net))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (ADAMW | {"weight_decay": 0.1, "adamw_decay": 0.1}, "AdamW has one decay"),
        (ADAMW | {"adamw_decay": -1}, "adamw_decay is -1"),
        (ADAMW | {"momentum2": 1}, "momentum2 is 1; AdamW needs"),
        ({"lr_policy": "cosine"}, "needs a max_iter above 0"),
        (WARMED | {"min_lr": 1}, "'cosine' cannot fall"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(caffelite.ModelError, match=message):
        regression(**settings)
