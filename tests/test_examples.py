"""The scripts in examples/, run as a user runs them: in a process of their own, from another folder."""

import os
import re
import subprocess
import sys

import pytest

import caffelite

from .nets import ROOT


def run(folder, script, *arguments, mode="cpu", status=0):
    command = [sys.executable, ROOT / "examples" / script, *arguments, *["--gpu"] * (mode == "gpu")]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True
    )
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


def number_after(words, text):
    return float(re.search(rf"{words} ([-+.e\d]+)", text)[1])


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    run(folder := tmp_path_factory.mktemp("toy"), "toy.py", ".")
    return folder


def test_classify(mode, tmp_path):
    title, *rows = run(tmp_path, "classify.py", mode=mode).splitlines()
    score, name = rows[0].split()
    assert (title, name, len(rows)) == ("7.png is:", "7", 5) and float(score) > 0.9
    assert not list(tmp_path.iterdir())


def test_classify_takes_files(toy, tmp_path):
    files, labels = (toy / "deploy.prototxt", toy / "digits.caffemodel", toy / "7.png"), tmp_path / "labels"
    labels.write_text("".join(f"digit {digit}\n" for digit in range(10)))
    assert run(tmp_path, "classify.py", *files, "--labels", labels).splitlines()[1].endswith("  digit 7")
    assert "all 3 files, or none" in run(tmp_path, "classify.py", files[0], status=1)


def test_fine_tune(mode, toy, tmp_path):
    files = toy / "deploy.prototxt", toy / "digits.caffemodel", toy / "letters.txt"
    text = run(tmp_path, "fine_tune.py", *files, "--save", "new.caffemodel", mode=mode)
    assert "starts afresh: scores_new\n" in text
    assert number_after("before:", text) < 0.5 and number_after("after:", text) > 0.85
    assert caffelite.Net(files[0]).copy_from(tmp_path / "new.caffemodel").loaded == ["conv", "hidden"]


def test_net_surgery(mode, tmp_path):
    text = run(tmp_path, "net_surgery.py", mode=mode)
    assert "hidden: (64, 576) -> (64, 16, 6, 6)" in text and number_after("differ by", text) < 1e-4
    assert text.splitlines()[-1].split()[::7] == list("2719")  # windows are 4 pixels apart, and digits 28


def test_own_layer(mode, tmp_path):
    text = run(tmp_path, "own_layer.py", "snake.onnx", mode=mode)
    assert number_after("differences to", text) < 1e-6 and number_after("Runtime agrees to", text) < 1e-5
    assert f"learnt the frequency 2.50, on {'CAFFE' if mode == 'gpu' else 'NUMPY'}" in text


def test_own_cuda_kernel(tmp_path):
    text = run(tmp_path, "own_cuda_kernel.py", "shrink.onnx")
    losses, engines = zip(*re.findall(r"loss after: (\S+), on (\w+)", text))
    assert engines == ("NUMPY" if "No GPU" in text else "MINE", "NUMPY")
    assert max(map(float, losses)) < number_after("before:", text) / 5
    assert number_after("differences to", text) < 1e-6 and (tmp_path / "shrink.onnx").exists()
