"""The examples of Python's interfaces run in any folder, and leave nothing there."""

import re
import runpy

import pytest

from .nets import ROOT


@pytest.fixture
def output(tmp_path, monkeypatch, capsys):
    def run(name):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("PYTHONPATH", str(ROOT))
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        assert not list(tmp_path.iterdir())
        return capsys.readouterr().out

    return run


def test_from_memory(output):
    told = output("from_memory.py")
    assert "Same weights: True" in told and "EuclideanLoss" in told


def test_follow_training(output):
    told = output("follow_training.py")
    assert "Iteration 30: loss 0.00" in told and "Test at 40: loss 0.00" in told and "\n40,test0/output/loss," in told


def test_onnx_at_any_size(output):
    pytest.importorskip("onnxruntime")
    assert "(1, 3, 45, 80) gives (1, 2, 45, 80)" in output("onnx_at_any_size.py")


def test_in_pytorch(output):
    pytest.importorskip("torch").manual_seed(0)
    falls = re.findall(r"fell from (\S+) to (\S+)", output("in_pytorch.py"))
    assert len(falls) == 2 and all(float(last) < float(first) / 2 for first, last in falls)
