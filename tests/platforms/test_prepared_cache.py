"""Processor levels, `caffelite prepare`, and what a stored kernel needs of the process that loads it."""

import os
import sys
from pathlib import Path

import llvmlite.binding as llvm
import pytest

import caffelite
from caffelite.cli import main
from caffelite.engines.numba import levels, native
from caffelite.engines.numba.native import Machine
from caffelite.engines.numba.symbols import outside_symbols

from ..nets import build, inputs, layer
from ..solvers.runs import finish, snapshots, write_classifier, write_net, write_solver

X86 = "x86_64-unknown-linux-gnu"
CALLER = """
declare void @elsewhere()
define void @own(i8* %to, i64 %size) {
  call void @llvm.memset.p0i8.i64(i8* %to, i8 1, i64 %size, i1 false)
  call void @elsewhere()
  ret void
}
declare void @llvm.memset.p0i8.i64(i8*, i8, i64, i1)
"""
# On a processor with another name, and with no Numba.
ELSEWHERE = """
import sys, llvmlite.binding, caffelite
sys.modules["numba"], llvmlite.binding.get_host_cpu_name = None, lambda: "another"
net = caffelite.Net("net.prototxt", caffelite.TEST)
assert net.forward(x=[-1, 2])["y"].tolist() == [0, 2] and net.engines["y"] == "NUMBA"
"""


def having(level, *less):
    names = levels.LEVELS[level].features.split()
    return ",".join(f"{'-' if name in less else '+'}{name}" for name in names)


def chosen_on(monkeypatch, host, level):
    monkeypatch.setattr(native, "_host", lambda: host)
    monkeypatch.setenv(levels.VARIABLE, level)
    return native.machine.__wrapped__()


def test_processors_that_have_a_level_share_its_kernels(monkeypatch):
    hosts = Machine(X86, "haswell", having("x86-64-v3")), Machine(X86, "znver4", having("x86-64-v4") + ",+sha")
    [shared] = {chosen_on(monkeypatch, host, " X86-64-v3") for host in hosts}
    assert (shared.cpu, shared.lanes) == ("x86-64-v3", 8)
    assert chosen_on(monkeypatch, hosts[1], "") == hosts[1]
    assert chosen_on(monkeypatch, Machine("arm64-apple-darwin", "apple-m1", ""), "armv8-a").cpu == "generic"


@pytest.mark.parametrize(
    ("host", "level", "lacking"),
    [
        (Machine(X86, "znver3", having("x86-64-v3")), "x86-64-v4", "avx512bw"),
        (Machine(X86, "virtual", having("x86-64-v3", "fma")), "x86-64-v3", "fma"),
        (Machine(X86, "unknown", ""), "x86-64-v2", "cmov"),
        (Machine(X86, "znver3", having("x86-64-v3")), "armv8-a", "the aarch64"),
        (Machine("aarch64-unknown-linux-gnu", "cortex-a72", "+neon"), "x86-64", "the x86_64"),
    ],
)
def test_a_level_that_the_processor_lacks_is_neither_run_nor_prepared(
    monkeypatch, caplog, capsys, host, level, lacking
):
    assert not native.why_absent()
    assert chosen_on(monkeypatch, host, level) == host and f"lacks {lacking}" in caplog.text
    assert main(["prepare", "net.prototxt"]) == 1 and f"lacks {lacking}" in capsys.readouterr().err


def test_an_unknown_level_is_refused(monkeypatch):
    with pytest.raises(caffelite.EngineError, match=r"CAFFELITE_CPU_LEVEL is 'x86_64_v3'.*did you mean 'x86-64-v3'"):
        chosen_on(monkeypatch, native.machine(), "x86_64_v3")


def prepare(*arguments, status=0, **variables):
    code = (
        f"import os, sys; os.environ.update({variables}); from caffelite.cli import main; sys.exit(main(sys.argv[1:]))"
    )
    return finish(sys.executable, "-c", code, "prepare", *arguments, status=status)


def test_a_prepared_cache_serves_another_processor_without_numba():
    write_net(inputs(x=(2,)), layer("y", "ReLU", "x", "y"))
    level = "x86-64" if native.machine().triple.startswith("x86") else "armv8-a"
    variables = {"NUMBA_CACHE_DIR": "made", levels.VARIABLE: level}
    assert "3 kernels are ready in made" in prepare("net.prototxt", **variables).stdout
    os.rename("made", "moved")
    variables["NUMBA_CACHE_DIR"] = "moved"
    assert not finish(sys.executable, "-c", f"import os; os.environ.update({variables})\n{ELSEWHERE}").stderr


def test_a_prepared_solver_trains_with_nothing_more(monkeypatch):
    write_classifier()
    write_solver(max_iter=3, snapshot=1, test_iter=9, test_interval=2, test_initialization=False)
    asked, real = set(), native.address_of
    monkeypatch.setattr(native, "address_of", lambda given, signature: asked.add(signature) or real(given, signature))
    monkeypatch.setattr(native, "files_used", [])
    assert main(["prepare", "--solver", "solver.prototxt"]) == 0 and not snapshots()
    prepared = set(asked)
    assert main(["train", "--solver", "solver.prototxt"]) == 0
    assert asked == prepared and any("update" in signature[0] for signature in asked)


def test_preparing_fails_if_nothing_is_named_or_stored(monkeypatch, capsys):
    write_net(inputs(x=(2,)))
    monkeypatch.setattr(native, "files_used", [Path("unwritten", "kernel.bin")])
    assert main(["prepare"]) == main(["prepare", "net.prototxt"]) == 1
    first, *_, last = capsys.readouterr().err.splitlines()
    assert "name the prototxt" in first and "unwritten: cannot be written" in last


def compiled(triple):
    return llvm.Target.from_triple(triple).create_target_machine(jit=True).emit_object(llvm.parse_assembly(CALLER))


@pytest.mark.parametrize("system", ["unknown-linux-gnu", "pc-windows-msvc-elf", "apple-darwin"])
def test_the_calls_that_code_generation_adds_are_found(monkeypatch, system):
    triple = f"{native.machine().triple.partition('-')[0]}-{system}"
    with monkeypatch.context() as patch:
        patch.setattr(llvm.targets, "os", type("os", (), {"name": "posix"}))  # or on Windows all would be ELF
        code = compiled(triple)
    assert outside_symbols(code) == {"memset", "elsewhere"}


def test_a_kernel_that_calls_what_the_process_lacks_is_not_loaded(monkeypatch, caplog):
    """LLVM would abort."""
    code = compiled(native.machine().triple)
    monkeypatch.setattr(native, "_why_absent", "")
    monkeypatch.setattr(native, "_addresses", {})
    monkeypatch.setattr(native, "_stored", lambda _: code)
    net = build(inputs(x=(2,)), layer("y", "ReLU", "x", "y"))
    assert net.forward(x=[-1, 2])["y"].tolist() == [0, 2] and net.engines["y"] == "NUMPY"
    assert "calls elsewhere, which this process lacks" in caplog.text
