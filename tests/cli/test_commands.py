import re
import subprocess
import sys

import pytest

import caffelite
from caffelite.cli import main
from caffelite.devices import cuda, libraries
from caffelite.engines import CPU_ENGINES, ENGINES

from ..nets import ROOT


def test_demo_learns_and_lists_every_engine(mode, capsys):
    assert main(["demo"] + ["--cpu"] * (mode == "cpu")) == 0
    printed = capsys.readouterr().out
    assert f"Running on the {mode.upper()}" in printed
    assert float(re.search(r"new pictures: ([\d.]+)%", printed)[1]) > 90
    rows = [line.split() for line in printed.rpartition("backward ms")[2].splitlines()[1:]]
    assert tuple(row[0] for row in rows) == (ENGINES if mode == "gpu" else CPU_ENGINES)
    assert all(float(row[-1]) < 1e-5 and float(row[-3]) < 1e-5 for row in rows)


def test_device_query_shows_the_gpu(gpu, capsys):
    assert main(["device_query", "-gpu", "0"]) == 0
    assert cuda.chip().name in capsys.readouterr().out


def test_without_cupy_the_message_says_what_to_install():
    on_a_pc = "import platform; platform.system, platform.machine = lambda: 'Linux', lambda: 'x86_64'\n"
    code = "import sys; sys.modules['cupy'] = None; from caffelite.cli import main; sys.exit(main(sys.argv[1:]))"
    for arguments, status in ([], 0), (["--gpu=0"], 1):
        done = subprocess.run(
            [sys.executable, "-c", on_a_pc + code, "device_query", *arguments], cwd=ROOT, capture_output=True, text=True
        )
        assert done.returncode == status and "Traceback" not in done.stderr
        assert re.search(r'needs CuPy.*pip install "\.\[cuda12\]"', done.stdout + done.stderr)


def test_without_cublas_or_a_driver_gpu_mode_is_refused(monkeypatch, tmp_path):
    class NoDriver:
        cuda = runtime = property(lambda self: self)

        def getDeviceCount(self):
            raise RuntimeError("cudaErrorInsufficientDriver")

    monkeypatch.setattr(cuda, "cupy", NoDriver)
    with pytest.raises(caffelite.EngineError, match="install or update the NVIDIA driver"):
        caffelite.set_mode_gpu()
    monkeypatch.setattr(cuda, "chosen_chip", lambda: None)
    monkeypatch.setattr(libraries, "_locate", lambda name: tmp_path / f"lib{name}.so.9")
    monkeypatch.setattr(libraries, "cublas", libraries.cublas.__wrapped__)
    with pytest.raises(caffelite.EngineError, match=r"cuBLAS cannot be loaded.*cuda12"):
        caffelite.set_mode_gpu()
