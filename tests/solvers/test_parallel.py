import json
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import caffelite
from caffelite.cli import launcher, main, train
from caffelite.devices.cores import usable_cores
from caffelite.proto import caffe_pb2

from ..nets import assert_close, layer
from .runs import (
    CAFFELITE,
    ENDLESS,
    PATIENCE,
    TRAIN,
    finish,
    log,
    mpirun,
    parameters,
    regression,
    running,
    saved,
    snapshots,
    wait_until,
    write_classifier,
    write_net_with_every_state,
    write_solver,
)

SETTINGS = {"momentum": 0.9, "weight_decay": 0.01, "clip_gradients": 0.5, "test_iter": 1, "test_interval": 4}
# As `--gpu 0,1` starts its ranks, but they stay on the CPU.
LAUNCH = """
import sys
from caffelite.cli import launcher, signals
with signals.listening("stop", "snapshot") as requests:
    print("listening", file=sys.stderr, flush=True)
    sys.exit(launcher.start_ranks(2, sys.argv[1:], requests))
"""


def on_two_ranks(code):
    """Returns what each rank left in `result`."""
    start = "import json, numpy as np, caffelite\nfrom mpi4py.MPI import COMM_WORLD as comm\n"
    end = "\nresults = comm.gather(result)\nif results: print(json.dumps(results))"
    Path("script.py").write_text(start + code + end)
    return json.loads(finish(*mpirun(), sys.executable, "-m", "mpi4py", "script.py").stdout)


def test_two_ranks_at_batch_32_equal_one_at_64(mode):
    """On a GPU the two share the card."""
    card = ["-gpu", "0"] * (mode == "gpu")
    train = [*TRAIN[:3], *card] if card else TRAIN
    write_classifier(32)
    write_solver(**SETTINGS, max_iter=8, display=4, snapshot_prefix="two")
    told = finish(*mpirun(), *CAFFELITE, *train).stderr
    write_classifier(64)
    write_solver(**SETTINGS, max_iter=8, display=4, snapshot_prefix="one")
    assert main([*train, "-log_dir", "."]) == 0
    assert_close(saved("two_iter_8.caffemodel"), saved("one_iter_8.caffemodel"), 2e-5)
    losses = (
        [float(line.split()[-1]) for line in text.splitlines() if ", loss = " in line]
        for text in (told, Path("caffe.INFO").read_text())
    )
    assert next(losses) == pytest.approx(next(losses), rel=1e-4)
    assert len({line.split()[2] for line in told.splitlines() if ".py:" in line}) == 1, "only one process logs"
    assert told.count("Snapshotting") == 2 and "Training on 2 ranks, over MPI" in told


def test_ranks_stay_equal_and_resume_exactly():
    write_net_with_every_state()
    write_solver(**SETTINGS, snapshot=3, random_seed=None)
    first, second = on_two_ranks("""
def learnt(solver):
    return [blob.data.tolist() for name in ("conv", "lstm", "fc") for blob in solver.net.params[name]]

def make():
    solver = caffelite.get_solver("solver.prototxt", comm=comm)
    for net in solver.net, *solver.test_nets:
        net.plan.prefer("NUMPY")
    return solver

whole = make()
whole.step(5)
result = {"whole": learnt(whole), "kept": (whole.net.blobs["conv"].data != 0).tolist()}
result["tests"] = len(whole.test_results)
resumed = make()
resumed.restore("s_iter_3.solverstate")
resumed.step(2)
result["resumed"] = learnt(resumed)
resumed.net.forward(), resumed.net.backward(), resumed.apply_update()
result["by hand"] = learnt(resumed)
""")
    assert first["whole"] == first["resumed"] == second["whole"] == second["resumed"]
    assert first["by hand"] == second["by hand"] != first["whole"]
    assert first["kept"] != second["kept"], "each rank has its own Dropout masks"
    assert (first["tests"], second["tests"]) == (2, 0)
    alone = caffelite.get_solver("solver.prototxt")
    alone.restore("s_iter_3.solverstate")
    assert np.array_equal(parameters(alone.net), saved("s_iter_3.caffemodel"))


def test_a_failing_rank_ends_the_job_with_its_error():
    Path("picky.py").write_text("""
import os
import caffe

class Picky(caffe.Layer):
    def setup(self, bottom, top): pass
    def reshape(self, bottom, top): pass
    def forward(self, bottom, top):
        if caffe.solver_rank() == 1:
            raise caffe.DataError(f"unhappy with {os.environ['NUMBA_NUM_THREADS']} threads")
""")
    write_classifier(4, layer("picky", "Python", "label", "", 'python_param { module: "picky" layer: "Picky" }'))
    write_solver(max_iter=ENDLESS)
    mpirun()
    told = finish(sys.executable, "-c", LAUNCH, *TRAIN, status=1).stderr
    threads = usable_cores(2, 2)
    assert "caffelite: rank 1: " in told and f"(Python): unhappy with {threads} threads" in told
    assert "Traceback" not in told


def test_the_launcher_passes_requests_on_even_before_the_ranks_are_up():
    mpirun()
    write_classifier()
    write_solver(max_iter=ENDLESS)
    with running(sys.executable, "-c", LAUNCH, *TRAIN) as job:
        wait_until(lambda: "listening" in log(), job)
        job.send_signal(signal.SIGHUP)
        wait_until(snapshots, job)
        job.send_signal(signal.SIGINT)
        assert job.wait(PATIENCE) == 0, log()
    assert "Optimization stopped early." in log() and f"s_iter_{snapshots()[-1]}.solverstate" in log()


def test_ranks_do_not_outlive_a_killed_launcher():
    mpirun()
    write_classifier()
    write_solver(max_iter=10**5)
    with running(sys.executable, "-c", LAUNCH, *TRAIN) as job:
        wait_until(lambda: "Solving" in log(), job)
        job.kill()
    wait_until(lambda: "Optimization stopped early." in log())
    assert len(snapshots()) == 1


def test_a_signal_to_any_one_rank_stops_them_all():
    write_classifier()
    write_solver(max_iter=ENDLESS)
    noting = "sh", "-c", 'echo $$ > "pid_${OMPI_COMM_WORLD_RANK:-$PMI_RANK}"; exec "$@"', "sh"
    with running(*mpirun(), *noting, *CAFFELITE, *TRAIN) as job:
        wait_until(lambda: "Solving" in log(), job)
        os.kill(int(Path("pid_1").read_text()), signal.SIGTERM)
        assert job.wait(PATIENCE) == 0, log()
    assert len(snapshots()) == 1


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, False),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, True),
        ({"PMI_SIZE": "4"}, True),
        ({"PMI_SIZE": "1"}, False),
        ({"PMIX_RANK": "0"}, True),
        ({"PMIX_RANK": "0", "SLURM_STEP_NUM_TASKS": "1"}, False),
    ],
)
def test_launchers_are_recognised(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", variables)
    assert launcher.under_mpi() == expected


@pytest.mark.parametrize(("tasks", "warned"), [("4", True), ("1", False)])
def test_tasks_that_srun_did_not_join_say_so(monkeypatch, capsys, tasks, warned):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", tasks)
    write_classifier()
    write_solver(max_iter=1)
    assert main(TRAIN) == 0
    assert capsys.readouterr().err.count("srun --mpi=pmix") == warned


@pytest.mark.parametrize(("sharers", "expected"), [(1, [2]), (4, [0, 1, 2, 0])])
def test_device_id_holds_only_for_a_rank_alone_on_its_machine(monkeypatch, caplog, sharers, expected):
    monkeypatch.setattr(train, "set_mode_gpu", lambda: None)
    monkeypatch.setattr(train, "mpi", lambda: SimpleNamespace(COMM_TYPE_SHARED=0))
    monkeypatch.setattr(train.cuda, "device_count", lambda: 3)

    def card(turn):
        comm = SimpleNamespace(rank=turn, Split_type=lambda _: SimpleNamespace(rank=turn, size=sharers))
        return train._card(caffe_pb2.SolverParameter(device_id=2), [], comm)

    assert [card(turn) for turn in range(sharers)] == expected
    assert ("device_id is ignored" in caplog.text) == (sharers > 1)


def test_without_mpi4py_the_message_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.setenv("PMI_SIZE", "2")
    assert main(["train", "-solver", write_solver()]) == 1
    assert 'pip install ".[mpi]"' in capsys.readouterr().err


@pytest.fixture
def nccl(gpu):
    if not caffelite.has_nccl():
        pytest.skip("NCCL is not installed")


@pytest.mark.parametrize("precision", ["fp32", "fp64"])
def test_pycaffes_nccl_with_one_rank_changes_nothing(nccl, precision):
    solver, alone = (regression(options={"precision": precision}, momentum=0.9) for _ in range(2))
    link = caffelite.NCCL(solver, caffelite.NCCL.new_uid())
    link.bcast()
    solver.add_callback(link)
    if solver.param.layer_wise_reduce:
        solver.net.after_backward(link)
    for each in solver, alone:
        each.step(6)
    assert_close(parameters(solver.net), parameters(alone.net))


def test_a_communicator_of_one_rank_changes_nothing(mode):
    if mode == "gpu" and not caffelite.has_nccl():
        pytest.skip("NCCL is not installed")
    write_classifier()
    alone = caffelite.get_solver(write_solver(**SETTINGS, max_iter=6))
    alone.step(6)
    code = f"caffelite.set_mode_{mode}(); caffelite.get_solver('solver.prototxt', comm=MPI.COMM_SELF).solve()"
    told = finish(*mpirun(1), sys.executable, "-c", f"import caffelite; from mpi4py import MPI; {code}").stderr
    assert f"over {'NCCL' if mode == 'gpu' else 'MPI'}" in told
    assert_close(saved("s_iter_6.caffemodel"), parameters(alone.net), 2e-5)
