"""The commands of docs/detection.md, on a few scenes of made-up items."""

import gzip
import os
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import caffelite
from caffelite.cli import main

from .nets import ROOT
from .solvers.runs import parameters


def edit(name, *pairs):
    text = (path := Path("models/ssd", name)).read_text()
    for old, new in pairs:
        assert old in text
        text = text.replace(old, new)
    path.write_text(text)


@pytest.fixture
def commands(tmp_path, monkeypatch):
    """An item is a bar whose width tells its class."""
    shutil.copytree(ROOT / "models/ssd", tmp_path / "models/ssd", ignore=shutil.ignore_patterns("snapshot_*"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend("models/ssd")
    labels = np.arange(10, dtype=np.uint8)
    images = np.broadcast_to(np.arange(28) < 10 + 2 * labels[:, None, None], (10, 28, 28)) * np.uint8(255)
    for part in "train", "t10k":
        Path(f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + images.tobytes()))
        Path(f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels.tobytes()))
    edit("train_test.prototxt", ("batch_size: 32", "batch_size: 4"), ("batch_size: 20", "batch_size: 1"))
    edit("solver.prototxt", ("max_iter: 2000", "max_iter: 6 snapshot: 3"), ("r: 50", "r: 3"), ("l: 250", "l: 2"))
    edit("detect.py", ("LEAST_SCORE = 0.4", "LEAST_SCORE = 0.1"))
    script = re.search(r"```sh\n(.*?)```", (ROOT / "docs/detection.md").read_text(), re.DOTALL)[1]
    script = re.sub(
        r"for part in .*\n(.*\n)done\n",
        lambda body: "".join(re.sub(r"\$\{?part\}?", part, body[1]) for part in ("train", "test")),
        script,
    )
    script = script.replace("/usr/share/datasets/fashion-mnist", "--scenes 20 .").replace(
        "-iterations 50", "-iterations 2"
    )
    script = script.replace("$S", "data/scenes").replace("$W", "models/ssd/snapshot_iter_6.caffemodel")
    return [shlex.split(line) for line in script.splitlines() if " " in line]


def run(command, monkeypatch):
    if command[0] == "caffelite":
        assert not main(command[1:])
    else:
        monkeypatch.setattr(sys, "argv", command[1:])
        runpy.run_path(command[1], run_name="__main__")


def test_the_commands_lead_from_xml_to_the_same_detections_in_dnn_and_onnx(commands, monkeypatch, capfd):
    for module in "matplotlib", "onnxruntime":
        pytest.importorskip(module)
    monkeypatch.setitem(sys.modules, "caffe", caffelite)  # or the commands would install their alias for good
    found = []
    for command in commands:
        capfd.readouterr()
        run(command, monkeypatch)
        found += [sorted(capfd.readouterr().out.splitlines())] * command[1].endswith("detect.py")
    assert "detection_eval = " in Path("data/scenes/caffe.INFO").read_text() and os.path.getsize(
        "data/scenes/curve.png"
    )
    assert found[0] and found[0] == found[1]


def test_a_detector_resumes_bit_for_bit(commands, monkeypatch):
    for command in commands[:4]:
        run(command, monkeypatch)
    Path("sizes").write_text("a 96 96\nb 2 2\nc 9 9\nd 3 3\n")
    edit("train_test.prototxt", ("detection_evaluate_param {", 'detection_evaluate_param { name_size_file: "sizes"'))
    whole, resumed = (caffelite.get_solver("models/ssd/solver.prototxt") for _ in range(2))
    whole.solve()
    resumed.solve("models/ssd/snapshot_iter_3.solverstate")
    assert parameters(resumed.net).tobytes() == parameters(whole.net).tobytes()
    assert resumed.test_results == whole.test_results[1:]
    assert np.array_equal(*(solver.test_nets[0].blobs["detection_eval"].data for solver in (whole, resumed)))
