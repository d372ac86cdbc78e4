import re
from pathlib import Path

import numpy as np
import pytest

import caffelite

from ..data.sets import feed
from ..nets import assert_close, copy_params, dense, inputs, layer, noise
from .runs import (
    MEMORY,
    ROWS,
    SCORES,
    SQUARES,
    TARGETS,
    parameters,
    regression,
    saved,
    snapshots,
    write_classifier,
    write_net,
    write_solver,
)


def test_get_solver_obeys_the_type_and_a_named_class_does_not():
    assert type(regression(type="Adam")) is caffelite.AdamSolver
    assert caffelite.NesterovSolver("solver.prototxt").param.type == "Nesterov"
    assert type(regression("solver_type: RMSPROP")) is caffelite.RMSPropSolver


def test_solve_follows_the_schedule(mode):
    solver = regression(max_iter=6, display=2, snapshot=4, test_iter=3, test_interval=3)
    solver.solve()
    assert (solver.iter, snapshots()) == (6, [4, 6])
    assert [each.iteration for each in solver.displays] == [0, 2, 4]
    assert [each.iteration for each in solver.test_results] == [0, 3, 6]
    *weights, bias = parameters(solver.net)
    loss = ((ROWS.reshape(12, 5) @ weights + bias - TARGETS) ** 2).mean() / 2
    for result in solver.test_results[-1], *solver.test():
        assert (result.loss, result.scores["loss"]) == pytest.approx((loss, loss), rel=1e-5)
    assert len(solver.test_results) == 4


def test_the_first_test_and_the_last_snapshot_can_be_left_out():
    solver = regression(max_iter=2, test_iter=1, test_interval=2, test_initialization=False, snapshot_after_train=False)
    solver.solve()
    assert [each.iteration for each in solver.test_results] == [2] and snapshots() == []


def test_test_nets_come_inline_then_from_files_then_from_the_general_net():
    def marker(name, rule=""):
        return layer(name, "DummyData", "", name, f"dummy_data_param {{ shape {{ dim: 1 }} }} {rule}")

    write_net(marker("a", 'include { stage: "a" }'), marker("high", "include { min_level: 2 }"), marker("any"))
    Path("test.prototxt").write_text(marker("file"))
    states = 'train_state { level: 2 } test_state {} test_state {} test_state { stage: "a" } test_state {}'
    more = f"test_net_param {{ {marker('inline')} }} {states}"
    solver = caffelite.get_solver(write_solver(more, test_net="test.prototxt", test_iter=[1] * 4, test_interval=1))
    assert solver.net.outputs == ["any", "high"]
    assert [net.outputs for net in solver.test_nets] == [["inline"], ["file"], ["a", "any"], ["any"]]
    assert [result.net for result in solver.test()] == [0, 1, 2, 3]


def test_callbacks_come_before_the_passes_and_before_the_update(mode):
    solver, seen = regression(iter_size=2), []
    before = parameters(solver.net)

    def replace_gradients():
        seen.append(("ready", solver.iter))
        for blob in solver.net.params["fit"]:
            assert blob.diff.any()
            blob.diff[...] = 2

    solver.add_callback(lambda: seen.append(("start", solver.iter)), replace_gradients)
    solver.step(4)
    assert seen == [(name, at) for at in range(4) for name in ("start", "ready")]
    assert_close(parameters(solver.net), before - 4 * 0.0625)


def test_passes_by_hand_and_apply_update_equal_steps(mode):
    by_hand, stepped = (regression(type="Adam", momentum=0.5, lr_policy="exp", gamma=0.5) for _ in range(2))
    stepped.step(4)
    for _ in range(4):
        by_hand.net.clear_param_diffs()
        by_hand.net.forward()
        by_hand.net.backward()
        by_hand.apply_update()
    assert by_hand.iter == 4
    assert_close(parameters(by_hand.net), parameters(stepped.net))


def test_a_net_that_shares_the_weights_follows_training(mode):
    solver = regression()
    net = caffelite.Net.from_string(inputs(x=(1, 5)) + dense("fit", "x", 1))
    solver.share_weights(net)
    for _ in range(3):
        solver.step(1)
        assert_close(net.forward(x=np.ones((1, 5)))["fit"], [[parameters(solver.net).sum()]], 1e-5)


def test_the_rate_and_the_settings_can_be_changed(mode):
    solver = regression(lr_policy="exp", gamma=0.5, display=1)
    solver.step(1)
    solver.param.base_lr = 0.25
    assert solver.lr == 0.125
    solver.step(1)
    before, solver.lr = parameters(solver.net), 0
    solver.step(2)
    assert np.array_equal(parameters(solver.net), before)
    solver.lr, solver.param.max_iter = None, 5
    solver.solve()
    assert [each.lr for each in solver.displays] == [0.0625, 0.125, 0, 0, 0.25 / 16]
    with pytest.raises(caffelite.ModelError, match="nan"):
        solver.lr = float("nan")


@pytest.mark.parametrize(("field", "value"), [("iter_size", 2), ("type", "Adam"), ("momentum", -1), ("lr_policy", "x")])
def test_an_edit_that_cannot_work_is_refused(field, value):
    solver = regression()
    setattr(solver.param, field, value)
    with pytest.raises(caffelite.ModelError, match=f"solver.prototxt: {field}"):
        solver.step(1)


def test_fine_tuning_loads_each_file_into_the_nets_that_have_its_layers(mode):
    donors = {name: caffelite.Net.from_string(inputs(x=(1, 5)) + dense(name, "x", 1)) for name in ("fit", "teacher")}
    for name, net in donors.items():
        net.save(f"{name}.caffemodel")
    layers = dense("fit", "x", 1) + dense("teacher", "x", 1, "include { phase: TRAIN }")
    solver = regression("", layers, weights="fit.caffemodel, teacher.caffemodel,", test_iter=1, test_interval=9)
    assert np.array_equal(parameters(solver.net), np.r_[saved("fit.caffemodel"), saved("teacher.caffemodel")])
    assert np.array_equal(parameters(solver.test_nets[0]), saved("fit.caffemodel")) and solver.iter == 0
    with pytest.raises(caffelite.ModelError, match=r"teacher\.caffemodel: has no weights for this net"):
        regression(weights="teacher.caffemodel")


def test_debug_info_logs_on_display_iterations(mode, caplog):
    solver = regression(options={"keep": ()}, debug_info=True, display=2)
    size = abs(parameters(solver.net))
    solver.step(3)
    found = re.findall(r"\[Forward\] Layer fit, param blob 0 data: (\S+)", caplog.text)
    assert len(found) == 2 and float(found[0]) == pytest.approx(size[:5].mean(), rel=1e-4)
    assert float(re.search(r"All net params.*L1 norm = \((\S+),", caplog.text)[1]) == pytest.approx(
        size.sum(), rel=1e-4
    )
    assert caplog.text.count("[Backward] Layer loss, bottom blob fit diff") == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"type": "adam"}, "type is 'adam'.*did you mean 'Adam'"),
        ({"lr_policy": None}, "lr_policy is ''"),
        ({"lr_policy": "step", "gamma": 0.1}, "stepsize is 0"),
        ({"lr_policy": "exp"}, "needs gamma"),
        ({"lr_policy": "poly"}, "max_iter is 0"),
        ({"lr_policy": "exp", "gamma": 1e38, "base_lr": 0}, "no rate at iteration 9"),
        ({"regularization_type": "L3"}, "regularization_type"),
        ({"base_lr": None}, "base_lr must be set"),
        ({"base_lr": float("nan")}, "base_lr is nan"),
        ({"clip_gradients": float("nan")}, "clip_gradients is nan"),
        ({"iter_size": 0}, "iter_size is 0"),
        ({"average_loss": 2**30}, "average_loss is above the limit"),
        ({"display": -1}, "display is -1"),
        ({"type": "AdaGrad", "momentum": 0.9}, "takes no momentum"),
        ({"type": "Adam", "momentum2": 1}, "momentum2 is 1"),
        ({"type": "AdaDelta", "momentum": 95}, "momentum is 95"),
        ({"net": None}, "exactly one of net"),
        ({"train_net": "net.prototxt"}, "exactly one of net"),
        ({"net": "lost.prototxt"}, "net is 'lost.prototxt'.*working directory"),
        ({"test_net": "lost.prototxt", "test_iter": 1, "test_interval": 1}, "test_net is 'lost.prototxt'"),
        ({"test_net": "net.prototxt"}, "test_iter"),
        ({"test_iter": 1}, "test_interval"),
        ({"test_iter": 1, "test_interval": 1, "more": "test_state {} test_state {}"}, "2 test_state"),
        ({"snapshot": 5, "snapshot_prefix": "lost/s"}, "snapshot_prefix is 'lost/s'"),
        ({"max_iters": 5}, "6: .*did you mean 'max_iter'"),
        ({"type": "SGD", "more": "solver_type: SGD"}, "solver_type"),
    ],
)
def test_a_bad_file_names_itself_and_the_setting(settings, message):
    with pytest.raises(caffelite.ModelError, match=rf"^solver\.prototxt:.*{message}"):
        regression(**settings).step(10)


def test_a_file_saved_on_windows_trains_alike():
    write_classifier()
    clean = caffelite.get_solver(write_solver())
    text = Path("solver.prototxt").read_bytes()
    Path("solver.prototxt").write_bytes(b"\xef\xbb\xbf" + text.replace(b"\n", b" \r\n\r\n"))
    assert caffelite.get_solver("solver.prototxt").param == clean.param


@pytest.mark.parametrize("iter_size", [1, 2])
@pytest.mark.parametrize("snapshot", [0, 1])
def test_a_bad_loss_stops_the_run_and_harms_nothing(mode, iter_size, snapshot):
    """Row 24 is negative, so its logarithm is NaN."""
    rows, failing = abs(noise(48, 5, 1, 1)) + 1, 6 // iter_size
    write_net(MEMORY, layer("log", "Log", "x", "log"), dense("fit", "log", 1), SQUARES)
    path = write_solver(momentum=0.5, iter_size=iter_size, snapshot=snapshot, max_iter=20)
    solver, twin = caffelite.get_solver(path), caffelite.get_solver(path)
    twin.net.set_input_arrays(rows.copy(), noise(48))
    twin.param.snapshot = 0
    twin.step(failing)
    rows[24] = -1
    solver.net.set_input_arrays(rows, noise(48))
    with pytest.raises(caffelite.DataError, match=rf"loss is nan at iteration {failing},.*layer 'log' \(Log\)"):
        solver.solve()
    assert solver.iter == failing and snapshots() == list(range(1, failing + 1)) * snapshot
    assert np.array_equal(parameters(solver.net), parameters(twin.net))
    assert not snapshot or np.array_equal(saved(f"s_iter_{failing}.caffemodel"), parameters(twin.net))
    for each in solver, twin:  # the momentum is whole too, and training can go on
        each.net.set_input_arrays(abs(rows), noise(48))
        each.step(3)
    assert solver.iter == failing + 3
    assert_close(parameters(solver.net), parameters(twin.net))


def test_a_bad_loss_that_surfaces_in_another_call_still_sets_the_iteration(mode):
    solver = regression()
    solver.step(3)
    solver.net.params["fit"][0].data[0, 0] = np.inf
    with pytest.raises(caffelite.DataError, match=r"at iteration 3,.*layer 'fit'"):
        solver.step(1)
        caffelite.synchronize()
    assert solver.iter == 3


def test_weights_that_are_not_finite_replace_no_snapshot(mode):
    solver = regression()
    solver.snapshot()
    before = {path: path.read_bytes() for path in Path().iterdir()}
    solver.net.params["fit"][1].data[...] = np.nan
    with pytest.raises(caffelite.DataError, match=r"layer 'fit'.*s_iter_0\.caffemodel was not written"):
        solver.snapshot()
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_loss_scaling_lets_fp16_learn_from_tiny_gradients(gpu):
    loss = layer("loss", "SoftmaxWithLoss", "fc label", "loss", "loss_weight: 1e-7")
    hidden = dense("hidden", "x", 32) + layer("relu", "ReLU", "hidden", "hidden")
    write_net(inputs(x=(16, 32), label=(16,)), hidden, dense("fc", "hidden", 8), loss)
    path = write_solver(base_lr=1e6)
    narrow, wide = (caffelite.get_solver(path, precision=each) for each in ("fp16", "fp32"))
    copy_params(wide.net, narrow.net)
    for net in narrow.net, wide.net:
        net.blobs["x"].data[...], net.blobs["label"].data[...] = noise(16, 32), np.arange(16) % 8
    first = narrow.net.forward()["loss"].copy()
    narrow.net.backward()
    assert not narrow.net.params["hidden"][0].diff.any(), "without scaling, these gradients underflow"
    for solver in narrow, wide:
        solver.step(100)
    assert narrow.loss / 1e-7 < first / 5
    assert narrow.loss == pytest.approx(wide.loss, rel=0.1, abs=0)


@pytest.mark.parametrize(
    ("precision", "settings"),
    [("fp32", {}), ("fp16", {"type": "Adam", "iter_size": 2, "clip_gradients": 1, "average_loss": 5})],
)
def test_between_displays_a_gpu_only_replays(dry_gpu, monkeypatch, precision, settings):
    write_classifier()
    write_net(feed("Data", 4), dense("a", "x", 8), layer("relu", "ReLU", "a", "a"), dense("fc", "a", 3), SCORES)
    path = write_solver(lr_policy="inv", gamma=0.1, power=1, display=20, **settings)
    solver = caffelite.get_solver(path, precision=precision, keep=())
    solver.step(10)
    dry_gpu.counts.clear()
    dry_gpu.launched.clear()
    with monkeypatch.context() as patch:
        patch.setattr(caffelite.devices.cuda, "synchronize", lambda: pytest.fail("the host waited"))
        solver.step(9)
        solver.step(1)
    batches = 10 * solver.param.iter_size
    assert dry_gpu.counts == {"replays": batches, "uploads ahead": batches}
    assert dry_gpu.launched.count("set_rates") == 10 and "update" not in dry_gpu.launched
    solver.step(1)
    assert dry_gpu.counts["downloads"]
