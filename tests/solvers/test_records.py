"""Callbacks for displays and tests, and the files that `train` writes from them."""

import csv
import errno
import io
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

import caffelite
from caffelite import ModelError
from caffelite.cli import main
from caffelite.solvers import records, scores
from caffelite.solvers.report import Display

from .runs import CAFFELITE, ENVIRONMENT, PATIENCE, TRAIN, mpirun, regression, write_classifier, write_solver


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(*flags):
    write_classifier()
    write_solver(max_iter=6, display=1, snapshot=3, test_iter=1, test_interval=3)
    return main([*TRAIN, *flags])


def rows(path="run.csv"):
    with open(path, newline="", encoding="utf-8") as file:
        return [(int(row["iteration"]), row["name"], float(row["value"])) for row in csv.DictReader(file)]


def test_callbacks_hear_each_result_once(mode):
    solver, displays, tests = regression(display=2, test_iter=1, test_interval=3, max_iter=6), [], []
    solver.after_display(lambda shown: displays.append((shown, solver.iter)))
    solver.after_test(tests.append)
    solver.solve()
    solver.test()
    assert displays == list(zip(solver.displays, [1, 3, 5]))
    assert tests == solver.test_results and [result.iteration for result in tests] == [0, 3, 6, 6]


def test_a_callback_may_end_training_between_iterations():
    def stop(shown):
        if shown.iteration == 2:
            raise StopIteration

    solver = regression(display=1)
    solver.after_display(stop)
    with pytest.raises(StopIteration):
        solver.step(9)
    solver.step(2)
    whole = regression(display=1)
    whole.step(5)
    assert solver.displays == whole.displays


def test_csv_holds_the_solvers_numbers_and_a_resumed_run_gives_the_same_file():
    assert not train("--csv", "run.csv")
    whole, solver = rows(), caffelite.get_solver("solver.prototxt")
    solver.param.snapshot_prefix = "other"
    solver.solve()
    for name, want in {
        "train/loss": [(each.iteration, each.loss) for each in solver.displays],
        "train/lr": [(each.iteration, each.lr) for each in solver.displays],
        "test0/loss": [(each.iteration, each.loss) for each in solver.test_results],
        "test0/output/accuracy": [(each.iteration, each.scores["accuracy"]) for each in solver.test_results],
    }.items():
        np.testing.assert_allclose([(row[0], row[2]) for row in whole if row[1] == name], want, rtol=1e-4)
    saved = Path("run.csv").read_bytes()
    for variant in saved, saved + b"1", b"\xef\xbb\xbf" + saved.replace(b"\n", b" \r\n\r\n"):
        Path("run.csv").write_bytes(variant)
        assert not train("--csv", "run.csv", "--snapshot", "s_iter_3.solverstate")
        assert Path("run.csv").read_bytes() == saved


def test_one_rank_writes_for_all():
    train("--csv", "alone.csv")
    write_classifier(batch=2)
    command = [*mpirun(), *CAFFELITE, *TRAIN, "--csv", "run.csv"]
    subprocess.run(command, env=ENVIRONMENT, timeout=PATIENCE, check=True, capture_output=True)
    shown = (
        [(at, value) for at, name, value in rows(path) if name == "train/loss"] for path in ("run.csv", "alone.csv")
    )
    np.testing.assert_allclose(*shown, rtol=1e-4)


def test_names_stay_text_and_each_value_has_a_row():
    records.CsvRecord("run.csv", 0).test(scores.TestResult(4, 1, 0.5, {'=a,"b"': np.array([1, np.inf])}))
    records.CsvRecord("run.csv", 5)
    assert rows() == [(4, "test1/loss", 0.5), (4, 'test1/output/=a,"b"/0', 1), (4, 'test1/output/=a,"b"/1', np.inf)]


@pytest.mark.parametrize(
    ("content", "message"), [("my notes\n", "name another file"), ("iteration,name,value\nx,y,1\n", "run.csv:2: 'x'")]
)
def test_another_file_is_not_overwritten(content, message):
    Path("run.csv").write_text(content)
    with pytest.raises(ModelError, match=message):
        records.CsvRecord("run.csv", 0)
    assert Path("run.csv").read_text() == content


@pytest.mark.parametrize("flags", [("--csv", "lost/run.csv"), ("--tensorboard", "solver.prototxt")])
def test_a_bad_place_fails_before_training(flags):
    assert train(*flags) == 1 and not list(Path().glob("s_iter*"))


def test_a_full_disk_is_said_once_and_loses_nothing_if_room_comes_back(monkeypatch, caplog):
    room = [10]

    class Disk(io.FileIO):
        def write(self, content):
            if not room[0]:
                raise OSError(errno.ENOSPC, "No space left on device")
            room[0] -= (count := super().write(content[: room[0]]))
            return count

    record = records.CsvRecord("run.csv", 0)
    monkeypatch.setattr(records, "open", lambda path, mode, **_: Disk(path, mode), raising=False)
    for iteration in range(3):
        record.display(Display(iteration, 1, 2))
    record.close()
    assert caplog.text.count("No space left") == caplog.text.count("lacks its last") == 1
    room[0] = 1000
    record.close()
    assert rows() == [(at, *pair) for at in range(3) for pair in (("train/loss", 1), ("train/lr", 2))]


def test_events_hold_the_same_numbers_and_mark_where_a_run_resumed():
    Event = pytest.importorskip("tensorboardX.proto.event_pb2").Event

    def events(path):
        file = io.BytesIO(path.read_bytes())
        while head := file.read(12):
            yield Event.FromString(file.read(struct.unpack("<QI", head)[0] + 4)[:-4])

    assert not train("--tensorboard", "logs/a", "--csv", "run.csv")
    assert not train("--tensorboard", "logs/a", "--snapshot", "s_iter_3.solverstate")
    for first, path in zip((0, 3), sorted(Path("logs/a").iterdir()), strict=True):
        version, start, *rest = events(path)
        assert version.file_version and (start.step, start.session_log.status) == (first, start.session_log.START)
        found = [(event.step, value.tag, value.simple_value) for event in rest for value in event.summary.value]
        assert found == [(at, name, pytest.approx(value)) for at, name, value in rows() if at >= first]
