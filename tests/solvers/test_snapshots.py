import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import caffelite
from caffelite.cli import main
from caffelite.proto import caffe_pb2

from ..data.sets import write_database
from ..nets import assert_close, dense
from .runs import (
    CAFFELITE,
    ENDLESS,
    TRAIN,
    parameters,
    regression,
    running,
    saved,
    snapshots,
    wait_until,
    write_net_with_every_state,
    write_solver,
)

STORED = Path(__file__).parent / "stored"  # written by version 0.1.0; never rewrite these
FORMATS = pytest.mark.parametrize(("kind", "suffix"), [("BINARYPROTO", ""), ("HDF5", ".h5")])
BUSY = {"type": "Adam", "momentum": 0.9, "base_lr": 0.01, "lr_policy": "step", "gamma": 0.9, "stepsize": 4}
BUSY |= {"iter_size": 2, "test_iter": 2, "test_interval": 3}


@FORMATS
@pytest.mark.parametrize("precision", ["fp32", "fp64"])
def test_a_resumed_run_continues_exactly(mode, kind, suffix, precision, caplog):
    write_net_with_every_state()
    path = write_solver(f"snapshot_format: {kind}", **BUSY, snapshot=1, max_iter=9, random_seed=None)
    whole = caffelite.get_solver(path, precision=precision)
    whole.solve()
    tolerance = 0 if mode == "cpu" else 1e-3
    for start in 3, 5:  # with a test due, and without
        resumed = caffelite.get_solver(path, precision=precision)
        resumed.param.snapshot = 0
        resumed.solve(f"s_iter_{start}.solverstate{suffix}")
        # The bias before a BatchNorm has only rounding for a gradient, which Adam magnifies and a GPU may not repeat.
        for name in whole.net.params if mode == "cpu" else ("lstm", "fc"):
            for ours, theirs in zip(resumed.net.params[name], whole.net.params[name]):
                assert_close(ours.data, theirs.data, tolerance)
        if mode == "cpu":
            assert resumed.test_results == [each for each in whole.test_results if each.iteration >= start]
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize("suffix", ["", ".h5"])
def test_snapshots_of_the_first_release_resume(mode, suffix, caplog):
    """They hold Adam's two histories, a set rate, a data position and an LSTM's state, after three iterations."""
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    write_database((np.arange(7 * 6) * 37 % 256).astype(np.uint8).reshape(7, 2, 1, 3))
    solver = caffelite.get_solver("solver.prototxt")
    solver.restore(f"first_iter_3.solverstate{suffix}")
    assert (solver.iter, solver.lr) == (3, 0.125)
    solver.step(2)
    assert_close(parameters(solver.net), saved("first_iter_5.caffemodel"), 1e-4)
    assert "WARNING" not in caplog.text


def test_the_files_have_caffes_fields():
    solver = regression(**BUSY, snapshot_diff=True)
    solver.step(9)
    solver.snapshot()
    state = caffe_pb2.SolverState.FromString(Path("s_iter_9.solverstate").read_bytes())
    assert (state.iter, state.learned_net, state.current_step) == (9, "s_iter_9.caffemodel", 2)
    assert [list(blob.shape.dim) for blob in state.history] == [[1, 5], [1]] * 2
    blobs = caffe_pb2.NetParameter.FromString(Path("s_iter_9.caffemodel").read_bytes()).layer[1].blobs
    assert list(blobs[0].diff) == solver.net.params["fit"][0].diff.ravel().tolist()


def rewrite_state(change):
    state = caffe_pb2.SolverState.FromString(Path("s_iter_2.solverstate").read_bytes())
    change(state)
    Path("s_iter_2.solverstate").write_bytes(state.SerializeToString())


def edit_progress(**fields):
    return lambda: rewrite_state(lambda s: setattr(s, "progress", json.dumps(json.loads(s.progress) | fields)))


def test_a_state_without_progress_resumes_as_in_caffe():
    solver = regression(momentum=0.9, snapshot=2)
    solver.step(2)
    solver.net.set_input_arrays(*(array.copy() for array in solver.net.layers[0].arrays))  # back to the first row
    solver.step(1)
    rewrite_state(lambda state: state.ClearField("progress"))
    resumed = regression(momentum=0.9)
    resumed.restore("s_iter_2.solverstate")
    resumed.step(1)
    assert resumed.iter == 3 and np.array_equal(parameters(resumed.net), parameters(solver.net))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda: Path("s_iter_2.solverstate").unlink(), "cannot be read"),
        (lambda: Path("s_iter_2.caffemodel").unlink(), "s_iter_2.caffemodel: cannot be read"),
        (lambda: Path("s_iter_2.solverstate").write_bytes(Path("s_iter_2.solverstate").read_bytes()[:-9]), "truncated"),
        (lambda: regression(type="Adam", snapshot=2).step(2), "another net or type of solver"),
        (lambda: regression("", dense("a", "x", 5) + dense("fit", "a", 1), snapshot=2).step(2), "another net"),
        (edit_progress(version=99), "later caffelite"),
        (edit_progress(ranks=[]), "damaged"),
        (edit_progress(lr="fast"), "damaged"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(harm, message):
    regression(momentum=0.9, snapshot=2).step(2)
    solver, twin = (regression(momentum=0.9, random_seed=5) for _ in range(2))
    harm()
    solver.step(1)
    with pytest.raises(caffelite.ModelError, match=rf"^s_iter_2\.solverstate: .*{message}"):
        solver.restore("s_iter_2.solverstate")
    solver.step(2)
    twin.step(3)
    assert solver.iter == 3 and np.array_equal(parameters(solver.net), parameters(twin.net))


@FORMATS
def test_a_moved_pair_resumes_and_other_weights_get_a_warning(kind, suffix, caplog):
    Path("old").mkdir()
    first = regression(f"snapshot_format: {kind}", snapshot_prefix="old", snapshot=2)
    first.step(2)
    Path("old").rename("new")
    solver = regression()
    solver.restore(f"new/solver_iter_2.solverstate{suffix}")
    assert np.array_equal(parameters(solver.net), parameters(first.net)) and "WARNING" not in caplog.text
    regression().net.save(f"new/solver_iter_2.caffemodel{suffix}")
    solver.restore(f"new/solver_iter_2.solverstate{suffix}")
    assert "are not those that" in caplog.text


def test_without_a_prefix_snapshots_take_the_solvers_name():
    regression(snapshot_prefix=None, max_iter=1).solve()
    assert snapshots("solver") == [1]


def test_a_killed_run_resumes_to_the_weights_of_one_never_stopped():
    write_net_with_every_state()
    write_solver(**BUSY, snapshot=1, max_iter=ENDLESS)
    with running(*CAFFELITE, *TRAIN) as job:
        wait_until(lambda: len(snapshots()) > 4, job)
        job.kill()
    last = snapshots()[-1]
    for prefix, flags in ("resumed", ["-snapshot", f"s_iter_{last}.solverstate"]), ("whole", []):
        write_solver(**BUSY, max_iter=last + 5, snapshot_prefix=prefix)
        assert main([*TRAIN, *flags]) == 0
    assert np.array_equal(*(saved(f"{prefix}_iter_{last + 5}.caffemodel") for prefix in ("resumed", "whole")))
