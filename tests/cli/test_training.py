import os
import re
import signal
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

import caffelite
from caffelite.cli import main
from caffelite.cli.signals import listening
from caffelite.solvers.requests import Request

from ..conftest import why_no_gpu
from ..nets import dense, inputs, layer
from ..solvers.runs import (
    CAFFELITE,
    ENDLESS,
    ENVIRONMENT,
    PATIENCE,
    TRAIN,
    finish,
    log,
    running,
    saved,
    snapshots,
    wait_until,
    write_classifier,
    write_net,
    write_solver,
)

PREFIX = re.compile(r"[IW]\d{4} \d\d:\d\d:\d\d\.\d{6} +\d+ \w+\.py:\d+\] ")
NUMBER = r"-?\d[\d.]*(?:e[-+]\d+)?"
MODEL = "-model", "net.prototxt"
HANG_UP = "SIGHUP" if hasattr(signal, "SIGHUP") else "SIGBREAK"


@pytest.fixture(autouse=True)
def classifier(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_classifier()
    write_solver(max_iter=2)


def status(*arguments):
    try:
        return main(arguments)
    except SystemExit as stop:
        return stop.code


def messages(capsys, *arguments):
    assert status(*arguments) == 0
    lines = capsys.readouterr().err.splitlines()
    assert all(map(PREFIX.match, lines))
    return "".join(f"{PREFIX.sub('', line)}\n" for line in lines)


def assert_has(told, *lines):
    """One after another. N stands for any number."""
    pattern = "".join(re.sub(r"\bN(?=\b|s)", lambda _: NUMBER, re.escape(line)) + "\n" for line in lines)
    assert re.search(f"^{pattern}", told, re.MULTILINE), told


def edit_net(old, new):
    Path("net.prototxt").write_text(Path("net.prototxt").read_text().replace(old, new))


def card(mode):
    return ["-gpu", "0"] * (mode == "gpu")


def test_train_logs_as_caffe_does(mode, capsys):
    write_solver(max_iter=2, display=2, test_iter=1, test_interval=2, test_compute_loss=True)
    told = messages(capsys, "train", "-solver", "solver.prototxt", *card(mode))
    assert_has(told, "Top shape: 4 2 5 5 (200)", "Memory required for data: N")
    tested = "Test loss: N", "    Test net output #0: accuracy = N", "    Test net output #1: loss = N (* 1 = N loss)"
    assert_has(
        told,
        "Solving small",
        "Learning Rate Policy: fixed",
        "Iteration 0, Testing net (#0)",
        *tested,
        "Iteration 0 (0 iter/s, Ns/2 iters), loss = N",
        "    Train net output #0: loss = N (* 1 = N loss)",
        "Iteration 0, lr = 0.0625",
        "Snapshotting to binary proto file s_iter_2.caffemodel",
        "Snapshotting solver state to binary proto file s_iter_2.solverstate",
        "Iteration 2, loss = N",
        "Iteration 2, Testing net (#0)",
        *tested,
        "Optimization Done.",
    )
    assert_has(messages(capsys, *TRAIN, "-snapshot", "s_iter_2.solverstate"), "Resuming from s_iter_2.solverstate")
    edit_net('name: "fc"', 'name: "new"')
    told = messages(capsys, *TRAIN, "-weights", "s_iter_2.caffemodel")
    assert "Finetuning from s_iter_2.caffemodel\n" in told and "Ignoring source layer fc\n" in told


def test_test_gives_each_batch_and_the_means(mode, capsys):
    edit_net("mirror: true", "")
    net = caffelite.Net("net.prototxt")
    net.save("w.caffemodel")
    expected = np.mean([float(net.forward()["loss"]) for _ in range(2)])
    told = messages(capsys, "test", *MODEL, "-weights", "w.caffemodel", "-iterations", "2", *card(mode))
    batches = [f"Batch {at}, {name} = N" for at in (0, 1) for name in ("accuracy", "loss")]
    assert_has(told, *batches, "Loss: N", "accuracy = N", "loss = N (* 1 = N loss)")
    assert float(re.search(r"Loss: (.*)", told)[1]) == pytest.approx(expected, rel=1e-4)


def test_time_gives_caffes_lines(mode, capsys):
    told = messages(capsys, "time", *MODEL, "-iterations=2", *card(mode))
    assert_has(told, "      conv\tforward: N ms.", "      conv\tbackward: N ms.")
    totals = "Average Forward pass", "Average Backward pass", "Average Forward-Backward", "Total Time"
    assert_has(told, *(f"{name}: N ms." for name in totals))


def test_a_profile_has_engines_counts_and_times(mode):
    net = caffelite.Net("net.prototxt", caffelite.TRAIN)
    profile = net.profile(3)
    rows = {row.name: row for row in profile.layers}
    assert {name: row.engine for name, row in rows.items()} == net.engines
    assert (rows["conv"].forward_passes, rows["conv"].backward_passes, rows["feed"].backward_passes) == (3, 3, 0)
    assert min(rows["conv"].forward_ms, rows["conv"].backward_ms, profile.forward_ms, profile.backward_ms) > 0
    assert net.profile(1, backward=False).backward_ms == 0


@pytest.mark.parametrize(
    ("flags", "engines"),
    [(["--engine=numpy"], ["NUMPY", "NUMPY"]), (["-engine", "b=NUMBA", "-engine", "NUMPY"], ["NUMPY", "NUMBA"])],
)
def test_a_layers_engine_wins_over_the_general_one(capsys, flags, engines):
    write_net(inputs(x=(2, 3)), layer("a", "Softmax", "x", "a"), layer("b", "Softmax", "x", "b"))
    assert status("time", *MODEL, "-iterations", "1", *flags) == 0
    rows = {name: engine for name, _, engine, *_ in map(str.split, capsys.readouterr().out.splitlines())}
    assert [rows["a"], rows["b"]] == engines


def test_precision_reaches_the_snapshot():
    assert status(*TRAIN, "--precision", "FP64") == 0
    assert saved("s_iter_2.caffemodel").dtype == np.float64


@pytest.mark.parametrize(
    "words",
    [
        "time -model net.prototxt -phase TEST -stage train,x -level 1",
        "time --model=net.prototxt -phase=test --stage train -level=1 -noallow_python -gpu=",
        "-phase test -stage train -level 1 -model net.prototxt time",
        "-stage train -logtostderr time --model net.prototxt --phase TEST --level 2 -allow_python=false",
        "time -model net.prototxt -phase TEST -stage train -level 1 -solver unused -sigint_effect none",
    ],
)
def test_flags_take_caffes_spellings(capsys, words):
    write_net(
        inputs(x=(2, 3)), layer("picked", "AbsVal", "x", "y", 'include { phase: TEST stage: "train" min_level: 1 }')
    )
    assert "picked\tforward" in messages(capsys, *words.split())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "name a command"),
        ("trian", "did you mean 'train'"),
        ("train", "--solver"),
        ("train -solver lost", "lost: cannot be read"),
        ("train -solver net.prototxt", "net.prototxt:1: .*no field 'name'"),
        ("train -solver solver.prototxt -bogus", "-bogus"),
        ("train -solver solver.prototxt -snapshot a -weights b", "not both"),
        ("train -solver solver.prototxt -snapshot lost", "lost: cannot be read"),
        ("train -solver solver.prototxt -weights db", "db: cannot be read"),
        ("train -solver solver.prototxt -gpu first", "--gpu is 'first'"),
        ("train -solver solver.prototxt -gpu 0,99", "GPU"),
        ("train -solver solver.prototxt -sigint_effect pause", "pause"),
        ("train -solver solver.prototxt -log_dir lost", "lost.caffe.INFO: cannot be written"),
        ("train -solver solver.prototxt -engine cudn", "did you mean 'CUDNN'"),
        ("train -solver solver.prototxt -engine cnv=NUMPY", "did you mean 'conv'"),
        ("train -solver solver.prototxt -engine conv=CUDNN", "layer 'conv'.*CUDNN"),
        ("train -solver solver.prototxt -precision fp8", "fp8"),
        ("test -model net.prototxt", "--weights"),
        ("test -model net.prototxt -weights=", "must name a file"),
        ("time -model net.prototxt -iterations 0", "above 0"),
        ("time -model net.prototxt -phase both", "BOTH"),
        ("time -model net.prototxt -allow_python=perhaps", "true or false"),
    ],
)
def test_a_mistake_gives_a_message_and_status_1(capsys, words, message):
    assert status(*words.split()) == 1
    assert re.search(message, capsys.readouterr().err.splitlines()[-1])


def test_solver_mode_gpu_uses_one_or_says_why_not(capsys):
    write_solver("solver_mode: GPU", max_iter=1)
    told = messages(capsys, "train", "-solver", "solver.prototxt")
    assert re.search("solver_mode is GPU, but .*Training on the CPU" if why_no_gpu() else "Using GPU 0", told)
    assert snapshots() == [1]


def test_divergence_ends_with_status_1_and_reaches_the_saved_log(capsys):
    source = 'dummy_data_param { shape { dim: 4 dim: 1 } data_filler { type: "gaussian" } }'
    write_net(
        layer("x", "DummyData", "", "x y", source), dense("fit", "x", 1), layer("l", "EuclideanLoss", "fit y", "l")
    )
    write_solver(base_lr=1000, max_iter=1000, snapshot=2)
    assert status(*TRAIN, "-log_dir", ".", "-minloglevel", "1") == 1
    [told], [kept] = capsys.readouterr().err.splitlines(), Path("caffe.INFO").read_text().splitlines()
    assert re.search(r"loss is inf at iteration \d+.*layer 'l'", told) and kept.endswith(told.partition(": ")[2])
    assert np.isfinite(saved(f"s_iter_{snapshots()[-1]}.caffemodel")).all()


@pytest.mark.skipif(os.name == "nt" or not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_under_the_log_is_said_once_and_training_goes_on(capsys):
    os.symlink("/dev/full", "caffe.INFO")
    assert status(*TRAIN, "-log_dir", ".") == 0 and snapshots() == [2]
    told = capsys.readouterr().err
    assert told.count("caffe.INFO: cannot be written: No space") == 1 and "Traceback" not in told


def test_a_nets_debug_info_works_from_the_command_line(capsys):
    write_classifier(4, "debug_info: true")
    assert "[Forward] Layer conv, top blob conv data" in messages(capsys, *TRAIN)


def test_a_python_layer_may_import_caffe_and_set_up_logging():
    Path("own.py").write_text(
        "import caffe, logging\nlogging.basicConfig()\n"
        "class Own(caffe.Layer):\n    setup = reshape = forward = lambda self, bottom, top: None\n"
    )
    write_classifier(4, layer("own", "Python", "label", "", 'python_param { module: "own" layer: "Own" }'))
    assert all(map(PREFIX.match, finish(*CAFFELITE, *TRAIN).stderr.splitlines()))
    assert status(*TRAIN, "--noallow_python") == 1


@pytest.mark.skipif(os.name == "nt", reason="Windows kills a process that is sent a signal")
def test_hanging_up_snapshots_and_terminating_stops():
    write_solver(max_iter=ENDLESS, snapshot_after_train=False)
    with running(*CAFFELITE, *TRAIN) as job:
        wait_until(lambda: "Solving" in log(), job)
        job.send_signal(signal.SIGHUP)
        wait_until(snapshots, job)
        assert "stopped" not in log()
        job.terminate()
        assert job.wait(PATIENCE) == 0
    assert log().endswith("Optimization stopped early.\n") and f"s_iter_{snapshots()[-1]}.solverstate" in log()


def signal_in_pass(monkeypatch, number, phase, at):
    """The signal arrives as the data layer of that phase reads its batch number `at`."""
    kind = caffelite.layer._registry["Data"]
    forward, passes = kind.forward, []

    def counting(self, bottom, top):
        if self.phase == phase:
            if len(passes) == at:
                signal.raise_signal(number)
            passes.append(at)
        forward(self, bottom, top)

    monkeypatch.setattr(kind, "forward", counting)


@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        ("SIGINT", [], [3]),
        ("SIGINT", ["-sigint_effect", "snapshot"], [3, 6]),
        ("SIGINT", ["-sigint_effect", "none"], [6]),
        (HANG_UP, [], [3, 6]),
        (HANG_UP, ["-sighup_effect", "stop"], [3]),
        (HANG_UP, ["-sighup_effect", "none"], [6]),
        ("SIGTERM", ["-sigint_effect", "none"], [3]),
        ("SIGUSR1", [], [3]),
        ("SIGUSR2", [], [3, 6]),
    ],
)
def test_signals_act_after_the_iteration(monkeypatch, name, flags, expected):
    number = getattr(signal, name, None) or pytest.skip(f"there is no {name} here")
    write_solver(max_iter=6)
    signal_in_pass(monkeypatch, number, caffelite.TRAIN, 2)
    before = signal.getsignal(number)
    assert status(*TRAIN, *flags) == 0 and snapshots() == expected
    assert signal.getsignal(number) == before


def test_a_stop_cuts_a_test_short_and_the_resumed_run_repeats_it(monkeypatch, capsys):
    write_solver(max_iter=4, test_iter=5, test_interval=2)
    whole = re.findall("Test net output.*", messages(capsys, *TRAIN))
    weights = saved("s_iter_4.caffemodel")
    signal_in_pass(monkeypatch, signal.SIGTERM, caffelite.TEST, 6)
    told = messages(capsys, *TRAIN)
    assert_has(told, "Test interrupted.", "Snapshotting to binary proto file s_iter_2.caffemodel")
    told += messages(capsys, *TRAIN, "-snapshot", "s_iter_2.solverstate")
    assert re.findall("Test net output.*", told) == whole and np.array_equal(saved("s_iter_4.caffemodel"), weights)


def test_a_second_interrupt_does_not_wait_unless_it_is_an_echo(monkeypatch):
    with listening("stop", "snapshot") as requests:
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        assert requests.take() == Request.STOP
        monkeypatch.setattr("caffelite.cli.signals._ECHO_SECONDS", -1)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_a_terminal_shows_a_bar_that_leaves_log_lines_whole():
    fcntl, termios = pytest.importorskip("fcntl"), pytest.importorskip("termios")
    write_solver(max_iter=ENDLESS, display=20)
    ours, theirs = os.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
    bar, shown = rb"\d+/100000000 \[\d\d:\d\d<[\d:]+, +[\d.]+iter/s, loss [\d.]+\]", b""
    with subprocess.Popen([*CAFFELITE, *TRAIN], env=ENVIRONMENT, stderr=theirs) as job, open(ours, "rb", 0) as terminal:
        os.close(theirs)
        try:
            while not re.search(bar + rb".*lr = ", shown, re.DOTALL) and shown.count(b"lr = ") < 500:
                shown += terminal.read(65536)
        finally:
            job.kill()
    assert re.search(bar, shown)
    for line in shown.split(b"\r\n")[:-1]:
        *erased, left = line.decode().split("\r")
        assert PREFIX.match(left) and (not erased or not erased[-1].strip())
