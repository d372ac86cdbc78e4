"""NVCaffe's and MyCaffe's solver settings."""

import logging
from pathlib import Path

import numpy as np
import pytest

import caffelite
from caffelite import ModelError

from ..nets import TOLERANCE, assert_close, dense, layer, on_numpy
from .runs import parameters, regression

# The middle layer's weights span hundreds of the arena's pages, and the last bias starts at 0.
DEEP = (
    dense("a", "x", 300, "param { lr_mult: 3 } param { lr_mult: 0 }")
    + dense("b", "a", 301, "param { decay_mult: 2 }")
    + layer("fit", "InnerProduct", "b", "fit", 'inner_product_param { num_output: 1 weight_filler { type: "msra" } }')
)
FROZEN, DOUBLE_DECAY = 1, 2
LARC = {"larc": True, "larc_eta": 0.125, "momentum": 0.75, "weight_decay": 0.03125, "base_lr": 2**-7}


def blobs(solver):
    return [blob for each in solver.net.params.values() for blob in each]


def check_larc(solver, policy, passes=1, limit=np.inf, tolerance=1e-5):
    """Each step against the formula in float64, from the gradients that the solver had."""
    gradients, velocities, capped = [], [0] * 6, set()
    solver.add_callback(lambda: None, lambda: gradients.append([blob.diff.astype(float) for blob in blobs(solver)]))
    for _ in range(4):
        before = [blob.data.astype(float) for blob in blobs(solver)]
        solver.step(1)
        share = min(1, limit / np.sqrt(sum((g**2).sum() for g in gradients[-1]))) / passes
        for at, (w, g, blob) in enumerate(zip(before, gradients[-1], blobs(solver))):
            size, slope = np.linalg.norm(w), np.linalg.norm(g * share)
            local = 0 if at == FROZEN else 0.25 * 0.125 * size / slope if size and slope else 1
            rate = min(2**-7, local) if policy == "clip" else 2**-7 * local
            capped |= {local > 2**-7} if local else set()
            velocities[at] = 0.75 * velocities[at] + rate * (g * share + 0.03125 * (1 + (at == DOUBLE_DECAY)) * w)
            assert_close(blob.data, w - velocities[at], tolerance)
            assert_close(blob.diff, velocities[at] + 0 * w, tolerance)
    return capped


@pytest.mark.parametrize("policy", ["scale", "clip"])
@pytest.mark.parametrize("precision", ["fp32", "fp64"])
def test_larc(mode, policy, precision):
    solver = regression("", DEEP, {"precision": precision}, larc_policy=policy, **LARC)
    assert check_larc(solver, policy, tolerance=10 * TOLERANCE[precision]) == {False, True}


@pytest.mark.parametrize("policy", ["scale", "clip"])
def test_larc_sees_the_gradient_after_clipping_and_averaging(mode, policy):
    check_larc(regression("", DEEP, larc_policy=policy, iter_size=2, clip_gradients=0.5, **LARC), policy, 2, 0.5)


def test_larc_on_numpy():
    solver = regression("", DEEP, larc_policy="clip", **LARC)
    on_numpy(solver.net)
    check_larc(solver, "clip")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_larc_in_a_replayed_step_matches_the_cpu(gpu, precision):
    """Also when the settings change between steps, and with float16's loss scale."""

    def moves(precision):
        solver = regression("", DEEP, {"precision": precision}, **LARC)
        start = parameters(solver.net)
        solver.step(5)
        solver.param.larc_policy, solver.param.larc_eta = "clip", 2**-9
        solver.step(5)
        return parameters(solver.net) - start, solver._trainer.state.loss_scale[1]

    got, clean_steps = moves(precision)
    assert precision != "fp16" or clean_steps == 10
    caffelite.set_mode_cpu()
    want = moves("fp32")[0]  # in fp64 the same seed fills other weights
    assert np.linalg.norm(got - want) < {"fp32": 1e-3, "fp16": 5e-2}[precision] * np.linalg.norm(want)


def test_larc_is_inside_the_replayed_graph(dry_gpu):
    solver = regression("", DEEP, **LARC)
    solver.step(4)
    assert {"page_squares", "larc_rates"} <= dry_gpu.kernels
    dry_gpu.launched.clear()
    solver.step(2)
    assert not {"page_squares", "larc_rates", "update"} & {*dry_gpu.launched}


def test_larc_may_start_between_steps(mode):
    solver = regression("", DEEP, larc_policy="clip", **LARC | {"larc": False, "base_lr": 0})
    solver.step(3)
    solver.param.larc, solver.param.base_lr = True, 2**-7
    check_larc(solver, "clip")


@pytest.mark.parametrize(
    ("settings", "sixteenths"),
    [
        ({"rampup_interval": 4}, [0, 1 / 16, 1 / 4, 9 / 16, 1, 1]),
        ({"rampup_interval": 2, "rampup_lr": 1 / 32}, [1 / 2, 5 / 8, 1, 1, 1, 1]),
        ({"rampup_interval": 2, "lr_policy": "step", "gamma": 0.5, "stepsize": 2}, [0, 1 / 4, 1 / 2, 1 / 2, 1 / 4]),
        (
            {"rampup_interval": 2, "min_lr": 1 / 128, "lr_policy": "exp", "gamma": 0.5},
            [1 / 8, 1 / 4, 1 / 4] + [1 / 8] * 2,
        ),
        ({"min_lr": 1 / 32, "lr_policy": "poly", "power": 1, "max_iter": 4}, [1, 7 / 8, 3 / 4, 5 / 8, 1 / 2, 1 / 2]),
    ],
)
def test_warm_up_and_floor(settings, sixteenths):
    solver = regression(display=1, **settings)
    solver.step(len(sixteenths))
    assert [16 * shown.lr for shown in solver.displays] == sixteenths


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"larc": True, "type": "Adam"}, "larc needs type SGD .* not Adam"),
        ({"larc": True, "momentum": 1}, "momentum below 1"),
        ({"larc_policy": "clipp"}, "did you mean 'clip'"),
        ({"larc_eta": -1}, "larc_eta is -1"),
        ({"rampup_lr": float("nan")}, "rampup_lr is nan"),
        ({"min_lr": 1, "lr_policy": "poly", "max_iter": 5}, "to min_lr 1"),
        ({"momentum_policy": "poly"}, "NVCaffe"),
        ({"eval_type": "detect"}, "eval_type is 'detect'.*did you mean 'detection'"),
        ({"more": "train_state { phase: RUN }"}, "phase RUN"),
    ],
)
def test_settings_that_cannot_be_honoured(settings, message):
    with pytest.raises(ModelError, match=f"solver.prototxt.*{message}"):
        regression(**settings)


@pytest.mark.parametrize("written", ["", "\ufeff\r\n", "# nothing yet\n"])
def test_an_empty_file_is_called_empty(written):
    Path("solver.prototxt").write_text(written, encoding="utf-8")
    with pytest.raises(ModelError, match=r"solver\.prototxt: is empty"):
        caffelite.get_solver("solver.prototxt")


def test_a_file_as_mycaffe_writes_it():
    own = "lr_policy: fixed type: RMSPROP eval_type: classification ap_version: integral show_per_class_result: False"
    solvers = regression(own, lr_policy=None), regression(type="RMSProp")
    for solver in solvers:
        solver.step(3)
    assert type(solvers[0]) is caffelite.RMSPropSolver
    assert (parameters(solvers[0].net) == parameters(solvers[1].net)).all()


@pytest.mark.parametrize(
    ("weights", "state", "written"),
    [(True, False, {".caffemodel"}), (False, True, {".caffemodel", ".solverstate"}), (False, False, set())],
)
def test_a_snapshot_has_the_files_asked_for_and_no_state_without_weights(caplog, weights, state, written):
    caplog.set_level(logging.WARNING, "caffelite")
    regression(snapshot_include_weights=weights, snapshot_include_state=state).snapshot()
    assert {path.suffix for path in Path().glob("s_iter_0.*")} == written
    assert ("No snapshot" in caplog.text) == (not written)
