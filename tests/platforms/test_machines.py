"""Installing and starting on Macs, Arm boards and containers."""

import math
import os
import platform
import runpy
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import platformdirs
import pytest
from packaging.requirements import Requirement

import caffelite
from caffelite.data import databases, workers
from caffelite.devices import cores, cuda
from caffelite.engines.numba import native
from caffelite.process.cache import cache_folder

from ..nets import ROOT, build, conv, dense, inputs, layer


@pytest.mark.parametrize(
    ("system", "machine", "python", "numba"),
    [
        ("linux", "x86_64", "3.11", "0.68"),
        ("linux", "aarch64", "3.13", "0.68"),
        ("linux", "armv7l", "3.11", None),
        ("linux", "riscv64", "3.11", None),
        ("darwin", "arm64", "3.14", "0.68"),
        ("darwin", "x86_64", "3.13", "0.62"),
        ("darwin", "x86_64", "3.14", None),
        ("win32", "AMD64", "3.11", "0.68"),
        ("win32", "ARM64", "3.11", None),
        ("win32", "ARM64", "3.12", "0.68"),
    ],
)
def test_numba_is_asked_for_only_where_it_has_a_wheel(system, machine, python, numba):
    listed = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    place = {"sys_platform": system, "platform_machine": machine, "python_version": python}
    asked = {each.name: each.specifier for each in listed if not each.marker or each.marker.evaluate(place)}
    if numba:
        assert max(asked["numba"].filter(["0.62", "0.63", "0.68"])) == numba
    else:
        assert not {"numba", "llvmlite"} & set(asked)


def test_leveldbs_message_says_what_its_extra_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "plyvel", None)
    with pytest.raises(caffelite.DataError, match=r"leveldb extra.*a compiler.*backend: LMDB"):
        databases.library("leveldb")


@pytest.mark.parametrize(
    ("system", "machine", "driver", "advised"),
    [
        ("Darwin", "arm64", None, False),
        ("Darwin", "x86_64", None, False),
        ("Linux", "aarch64", None, False),
        ("Linux", "armv7l", None, False),
        ("Linux", "aarch64", "nvidia-smi", True),
        ("Linux", "aarch64", "/etc/nv_tegra_release", True),
        ("Windows", "AMD64", None, True),
    ],
)
def test_the_cuda_extra_is_advised_only_where_it_could_work(monkeypatch, system, machine, driver, advised):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    with monkeypatch.context() as patch, pytest.raises(caffelite.EngineError, match="GPU") as caught:
        patch.setattr(shutil, "which", lambda name: name == driver)
        patch.setattr(os.path, "exists", lambda name: name == driver)
        cuda.cupy.__wrapped__()
    assert ("cuda12" in str(caught.value)) == ("nvidia-smi" in str(caught.value)) == advised


def version_1(folder, quota):
    return {f"cpu/{folder}cpu.cfs_quota_us": f"{quota}\n", f"cpu/{folder}cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("own", "files", "quota"),
    [
        ("", {}, math.inf),
        ("0::/", {"cpu.max": "max 100000\n"}, math.inf),
        ("0::/", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/a/b", {"a/cpu.max": "300000 100000\n", "a/b/cpu.max": "max 100000\n"}, 3),
        ("3:cpu,cpuacct:/docker/hosts-name", version_1("", 50000), 1),
        ("3:cpu,cpuacct:/", version_1("", -1), math.inf),
        ("4:memory:/b\n3:cpu:/a", version_1("", -1) | version_1("a/", 400000) | version_1("b/", 100000), 4),
    ],
)
def test_quotas_of_both_versions_of_cgroups(tmp_path, own, files, quota):
    for name, text in {"proc/self/cgroup": own, **{f"sys/fs/cgroup/{name}": files[name] for name in files}}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    assert cores._quota.__wrapped__(tmp_path) == quota


def test_a_quota_limits_the_kernels_threads_and_the_datas(monkeypatch):
    monkeypatch.setattr(cores, "allowed_cores", lambda: set(range(64)))
    monkeypatch.setattr(cores, "_quota", lambda: 3)
    monkeypatch.setattr(cores, "chosen", None)
    assert cores.thread_count() == workers.Workers()._size == 3


def test_the_caches_place(monkeypatch, tmp_path):
    monkeypatch.delenv("NUMBA_CACHE_DIR")
    monkeypatch.setenv("CAFFELITE_CACHE_DIR", "ours")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert native.cache_folder() == cache_folder() == Path("ours")
    monkeypatch.delenv("CAFFELITE_CACHE_DIR")
    assert native.cache_folder() == tmp_path / "caffelite"
    monkeypatch.delenv("XDG_CACHE_HOME")
    usual = {"win32": "AppData/Local/caffelite/Cache", "darwin": "Library/Caches/caffelite"}
    assert cache_folder() == Path.home() / usual.get(sys.platform, ".cache/caffelite")


def test_a_user_with_no_home_gets_a_notice(monkeypatch, caplog):
    def homeless(*_, **__):
        raise RuntimeError("could not determine the home directory")

    for name in "NUMBA_CACHE_DIR", "CAFFELITE_CACHE_DIR", "XDG_CACHE_HOME":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(platformdirs, "user_cache_path", homeless)
    native._store(native.cache_folder() / "kernel.bin", b"code")
    assert "Set NUMBA_CACHE_DIR" in caplog.text


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_jetson_orin_gets_a_plan_without_hoppers_clusters(dry_gpu, monkeypatch, caplog, precision):
    monkeypatch.setattr(cuda, "chip", lambda: cuda.Chip("Orin", (8, 7), 8, 8 << 30))
    wide = inputs(x=(2, 8, 6, 6), row=(2, 40000), column=(2, 1000, 8), label=(2,))
    softmaxes = (layer(f"{name}s", "Softmax", name, f"{name}s") for name in ("row", "column"))
    head = conv("c", "x", 8), dense("fc", "c", 8), layer("loss", "SoftmaxWithLoss", "fc label", "loss")
    net = build(wide, *softmaxes, *head, precision=precision)
    net.forward()
    net.backward()
    assert {net.engines[name] for name in ("rows", "columns", "loss")} == {"FUSED"} and not caplog.records
    assert "long_rows" in dry_gpu.launched and not any(name.startswith("cluster") for name in dry_gpu.launched)


@pytest.mark.parametrize(
    ("variable", "driver", "cards", "extras"),
    [
        (None, None, "", []),
        (None, "CUDA Version: 13.0", "9.0\r\n12.0\r\n", ["cuda13"]),
        (None, "CUDA UMD Version: 13.1", "8.6\n6.1\n", ["cuda12"]),
        (None, "CUDA Version: 12.4", "[N/A]\n", ["cuda12"]),
        (None, "CUDA Version: 11.8", "6.1\n", []),
        ("", "CUDA Version: 13.0", "9.0\n", []),
        ("none", "CUDA Version: 13.0", "9.0\n", []),
        ("cuda12", None, "", ["cuda12"]),
    ],
)
def test_the_first_command_installs_once_and_needs_no_shell(monkeypatch, variable, driver, cards, extras):
    def run(command, **options):
        assert not options.get("shell")
        if command[0] == "nvidia-smi":
            if not driver:
                raise FileNotFoundError
            return subprocess.CompletedProcess(command, 0, cards if command[1:] else driver)
        if command[2] == "venv":
            python.parent.mkdir(parents=True)
            python.touch()
        ran.append((Path(command[0]).resolve() == python.resolve(), command[2], command[-1]))
        return subprocess.CompletedProcess(command, 0)

    python, ran = Path(".venv", "Scripts/python.exe" if os.name == "nt" else "bin/python"), []
    for name in "make.py", "pyproject.toml":
        shutil.copy2(ROOT / name, name)
    monkeypatch.delenv("EXTRA", raising=False) if variable is None else monkeypatch.setenv("EXTRA", variable)
    monkeypatch.setattr(subprocess, "run", run)
    monkeypatch.setattr(sys, "argv", ["make.py", "demo"])
    for _ in range(2):
        runpy.run_path("make.py", run_name="__main__")
    installs = [(True, "pip", target) for target in (".", *(f".[{extra}]" for extra in extras))]
    assert ran[0][1] == "venv" and ran[1:] == [*installs, *[(True, "caffelite", "demo")] * 2]
