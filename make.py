"""Run `python make.py demo`, `test`, `lint`, `proto` or `docs`. Each sets up what it needs in .venv.

The GPU extra is the one that suits the NVIDIA driver, if there is one. The variable EXTRA names another, such as
cuda12, and `none` or nothing leaves it out.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
PROTOC = "grpc_tools.protoc -Iproto --descriptor_set_out=caffelite/proto/schema.binpb caffe.proto weights.proto"
# The extra that each needs ("base" for none), whether it uses the GPU, and the modules that it runs.
TARGETS = {
    "demo": ("base", True, ["caffelite demo"]),
    "test": ("test", True, ["pytest --numprocesses 2 --dist worksteal"]),
    "lint": ("lint", False, ["ruff check .", "ruff format --check .", "mypy"]),
    "proto": ("test", False, [PROTOC]),
    "docs": ("test", False, ["tests.layers.table"]),
}


def nvidia_smi(*arguments: str) -> str:
    try:
        return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, errors="replace").stdout
    except OSError:
        return ""


def gpu_extra() -> str:
    if (named := os.environ.get("EXTRA")) is not None:
        return "" if named.strip() == "none" else named.strip()
    if not (driver := re.search(r"CUDA.* Version: *(1[23])\.", nvidia_smi())):
        return ""
    cards = re.findall(r"^\d+\.\d", nvidia_smi("--query-gpu=compute_cap", "--format=csv,noheader"), re.MULTILINE)
    return "cuda12" if any(float(card) < 7.5 for card in cards) else f"cuda{driver[1]}"  # CUDA 13 has dropped those


def run(*command: object) -> None:
    print(*command, flush=True)
    if status := subprocess.run([str(word) for word in command], cwd=ROOT).returncode:
        sys.exit(status)


def install(extra: str) -> None:
    if not PYTHON.exists():
        run(sys.executable, "-m", "venv", VENV)
    done = VENV / f"has-{extra}"
    if not done.exists() or done.stat().st_mtime < (ROOT / "pyproject.toml").stat().st_mtime:
        run(PYTHON, "-m", "pip", "install", "--quiet", "--editable", "." if extra == "base" else f".[{extra}]")
        done.touch()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    extra, uses_gpu, commands = TARGETS[parser.parse_args().target]
    if sys.version_info < (3, 11) and not PYTHON.exists():
        sys.exit(f"caffelite needs Python 3.11 or later, and this is {sys.version.split()[0]}")
    install(extra)
    if uses_gpu and (gpu := gpu_extra()):
        install(gpu)
    for command in commands:
        run(PYTHON, "-m", *command.split())


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
