"""What SSD's fork adds to the solver: mAP, and the plateau policy."""

import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import caffelite
from caffelite.proto import caffe_pb2
from caffelite.solvers.average_precision import average_precisions

from ..nets import dense, inputs, layer
from .runs import CAFFELITE, finish, parameters, regression, write_classifier, write_net, write_solver

PLATEAU = {"lr_policy": "plateau", "gamma": 0.5, "plateau_winsize": [2, 3]}


def table(hits, boxes):
    return np.array([[-1, 1, boxes, -1, -1], *([0, 1, -rank, hit, not hit] for rank, hit in enumerate(hits))], float)


@given(st.lists(st.booleans(), max_size=25), st.integers(0, 5))
def test_each_kind_of_average_precision_follows_its_definition(hits, missed):
    boxes, found = max(sum(hits) + missed, 1), np.cumsum(hits)
    precisions = found / np.arange(1, len(hits) + 1)
    want = {
        "Integral": sum(precisions[np.flatnonzero(hits)]) / boxes,
        "MaxIntegral": sum(max(precisions[at:]) for at in np.flatnonzero(hits)) / boxes,
        "11point": sum(max(precisions[10 * found >= tenths * boxes], default=0) for tenths in range(11)) / 11,
    }
    for version, value in want.items():
        assert average_precisions(table(hits, boxes)[::-1], version)[0] == pytest.approx(value)


def test_classes_that_were_not_found_count_as_0_and_ignored_rows_not_at_all():
    rows = np.vstack([table([1], 1), [-1, 2, 0, -1, -1], [-1, 1, 1, -1, -1], [0, 1, 5, 0, 0]])
    assert average_precisions(rows, "Integral") == (0.25, {1: 0.5})


class HalfFound(caffelite.Layer):
    """Each batch has two boxes, of which the second detection finds one."""

    def reshape(self, bottom, top):
        top[0].reshape(1, 1, 2, 7)
        top[1].reshape(1, 1, 2, 8)

    def forward(self, bottom, top):
        top[0].data[...] = [[0, 1, 0.9, 0.8, 0.8, 1, 1], [0, 1, 0.5, 0, 0, 0.5, 0.5]]
        top[1].data[...] = [[0, 1, 0, 0, 0, 0.5, 0.5, 0], [0, 1, 1, 0, 0.6, 0.1, 0.7, 0]]


def write_detector():
    only = "include { phase: TEST }"
    write_net(
        inputs(x=(1, 2)),
        dense("fit", "x", 1, "loss_weight: 1"),
        layer(
            "feed", "Python", "", "found label", f'{only} python_param {{ module: "{__name__}" layer: "HalfFound" }}'
        ),
        layer(
            "eval",
            "DetectionEvaluate",
            "found label",
            "detection_eval",
            only + " detection_evaluate_param { num_classes: 2 }",
        ),
    )


def test_train_test_and_plot_report_the_map_of_all_batches_together():
    write_detector()
    write_solver(test_iter=2, test_interval=1, max_iter=1, eval_type="detection", show_per_class_result=True)
    log = finish(*CAFFELITE, "train", "-solver", "solver.prototxt", "-engine", "NUMPY").stderr
    assert "] class1: 0.208333\n" in log and "Test net output #0: detection_eval = 0.208333\n" in log
    flags = "-model", "net.prototxt", "-weights", "s_iter_1.caffemodel", "-iterations", "2", "-engine", "NUMPY"
    tested = finish(*CAFFELITE, "test", *flags, "-ap_version", "MaxIntegral").stderr
    assert re.findall(r"(class1: .*|detection_eval = .*)", tested) == ["class1: 0.25", "detection_eval = 0.25"]
    pytest.importorskip("matplotlib")
    Path("log.txt").write_text(log)
    finish(*CAFFELITE, "plot", "log.txt", "curve.svg")
    assert (
        "<!-- mAP -->" in Path("curve.svg").read_text()
        and "detection_eval (last 0.2083)" in Path("curve.svg").read_text()
    )


def test_eval_type_must_suit_the_test_nets():
    tests = {"test_iter": 1, "test_interval": 1}
    with pytest.raises(caffelite.ModelError, match="no test net ends in DetectionEvaluate"):
        regression(eval_type="detection", **tests)
    write_detector()
    with pytest.raises(caffelite.ModelError, match='needs eval_type: "detection"'):
        caffelite.get_solver(write_solver(**tests))


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"eval_type": "detection", "ap_version": "11points"}, "ap_version is '11points'.*'11point'"),
        (PLATEAU | {"plateau_winsize": None}, "needs plateau_winsize"),
        (PLATEAU | {"gamma": None}, "needs gamma"),
    ],
)
def test_bad_settings_are_refused(settings, complaint):
    with pytest.raises(caffelite.ModelError, match=complaint):
        regression(**settings)


def steered(**settings):
    """Its loss is its input."""
    frozen = "param { lr_mult: 0 } bias_param { num_axes: 0 } loss_weight: 1"
    write_net(inputs(x=(1,)), layer("y", "Bias", "x", "y", frozen))
    return caffelite.get_solver(
        write_solver(f"solver_mode: {settings.pop('mode', 'cpu').upper()}", base_lr=1, display=1, **PLATEAU | settings)
    )


def rates_for(solver, losses):
    for loss in losses:
        solver.net.blobs["x"].data[...] = loss
        solver.step(1)
    return [shown.lr for shown in solver.displays[-len(losses) :]]


def test_the_rate_drops_when_no_loss_has_been_lowest_for_a_while(mode):
    assert rates_for(steered(mode=mode), [5, 6, 4, 4, 4, 9, 9, 9, 9, 9, 9, 9]) == [1] * 4 + [0.5] * 3 + [0.25] * 5
    assert rates_for(steered(mode=mode, average_loss=2), [4, 6, 1, 5, 5, 5]) == [1] * 5 + [0.5]


@pytest.mark.parametrize("kind", ["BINARYPROTO", "HDF5"])
def test_a_plateau_resumes_bit_for_bit(kind):
    write_classifier()
    path = write_solver(f"snapshot_format: {kind}", **PLATEAU, average_loss=3, iter_size=2, snapshot=1, display=1)
    whole = caffelite.get_solver(path)
    whole.step(14)
    assert len({shown.lr for shown in whole.displays}) == 3
    for start in range(1, 12, 2):
        resumed = caffelite.get_solver(path)
        resumed.param.snapshot = 0
        resumed.restore(f"s_iter_{start}.solverstate" + ".h5" * (kind == "HDF5"))
        resumed.step(14 - start)
        assert parameters(resumed.net).tobytes() == parameters(whole.net).tobytes()


def test_the_forks_fields_are_written_and_are_enough_to_resume():
    solver = steered()
    rates_for(solver, [3, 4, 4, 4])
    solver.snapshot()
    state = caffe_pb2.SolverState.FromString(Path("s_iter_4.solverstate").read_bytes())
    assert (state.current_step, state.minimum_loss, state.iter_last_event) == (1, 3, 2)
    state.ClearField("progress")
    Path("s_iter_4.solverstate").write_bytes(state.SerializeToString())
    solver = steered()
    solver.restore("s_iter_4.solverstate")
    assert rates_for(solver, [3.5, 3.5]) == [0.5, 0.25]
