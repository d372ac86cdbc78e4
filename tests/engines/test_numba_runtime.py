"""The NUMBA engine's threads, and its cache of machine code."""

import multiprocessing
import os
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl

import caffelite
from caffelite.devices import cores
from caffelite.engines.numba import native, threads
from caffelite.engines.numba.kernels.arguments import SLEEPERS

from ..nets import ROOT, build, conv, inputs, layer, noise

# Prints whether it had to compile.
RELU = """
import sys
from tests.nets import *
assert build(inputs(x=(2,)), layer("y", "ReLU", "x", "y")).forward(x=[-1, 2])["y"].tolist() == [0, 2]
print("numba" in sys.modules)
"""
USERS_OWN = """
import numba
total = numba.njit(lambda values: min(divmod(len(values), 7)) + values.sum())
assert total(np.ones(100, np.int32)) == 102
assert " x i64>" in total.inspect_llvm(total.signatures[0]), "it is still vectorised"
"""


@pytest.fixture(autouse=True)
def default_threads(monkeypatch):
    monkeypatch.setattr(cores, "chosen", None)
    with threadpoolctl.threadpool_limits():
        yield
    if threads._team:
        threads._team.dismiss()
    threads._forget_team()


def both_passes(seed=0):
    pool = layer("p", "Pooling", "a", "p", "pooling_param { kernel_size: 2 }")
    net = build(inputs(x=(4, 8, 30, 30)), conv("a", "x", 40), pool, conv("y", "p", 24))
    for blobs in net.params.values():
        blobs[0].data[...] = noise(*blobs[0].shape)
    for _ in range(5):
        y = net.forward(x=noise(4, 8, 30, 30, seed=seed) / 3)["y"]
        dx = net.backward(y=y)["x"]
    return np.concatenate([y.ravel(), dx.ravel(), net.params["a"][0].diff.ravel()]).tobytes()


def helpers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("caffelite-")]


def test_any_number_of_threads_gives_the_same_bits():
    found = set()
    for count in 1, 2, 5:
        before = helpers()
        caffelite.set_num_threads(count)
        assert all(
            pool["num_threads"] <= count for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"
        )
        found.add(both_passes())
        assert len(set(helpers()) - set(before)) == count - 1
    assert len(found) == 1


def test_helpers_sleep_when_idle_and_leave_when_dismissed():
    before = helpers()
    caffelite.set_num_threads(3)
    both_passes()
    ours, deadline = set(helpers()) - set(before), time.monotonic() + 30
    while threads._team.words[SLEEPERS] < 2 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert threads._team.words[SLEEPERS] == 2
    caffelite.set_num_threads(1)
    both_passes()
    for thread in ours:
        thread.join(30)
        assert not thread.is_alive()


def test_separate_nets_run_in_separate_threads():
    caffelite.set_num_threads(3)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(both_passes, range(8))) == list(map(both_passes, range(8)))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork here")
def test_a_forked_worker_starts_threads_of_its_own():
    caffelite.set_num_threads(2)
    expected = both_passes()
    with warnings.catch_warnings(action="ignore"), multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(both_passes).get(timeout=60) == expected
        assert pool.apply_async(threading.active_count).get(timeout=60) == 2


@pytest.mark.parametrize(
    ("variables", "count"),
    [
        ({"NUMBA_NUM_THREADS": "3", "OMP_NUM_THREADS": "5"}, 3),
        ({"OMP_NUM_THREADS": " 5,2"}, 5),
        ({"NUMBA_NUM_THREADS": "", "OMP_NUM_THREADS": "0", "OPENBLAS_NUM_THREADS": "7"}, 7),
    ],
)
def test_the_environment_sets_the_count_unless_the_program_does(monkeypatch, variables, count):
    monkeypatch.setattr(os, "environ", variables)
    assert cores.thread_count() == count
    caffelite.set_num_threads(1)
    assert cores.thread_count() == 1


def test_bad_counts_are_refused(monkeypatch):
    for count in 0, -1, 10**6:
        with pytest.raises(caffelite.EngineError, match=f"from 1 to 1024, not {count}"):
            caffelite.set_num_threads(count)
    monkeypatch.setenv("NUMBA_NUM_THREADS", "many")
    with pytest.raises(caffelite.EngineError, match="NUMBA_NUM_THREADS is 'many'"):
        cores.thread_count()


def python(code, cache):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache)}
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_the_first_run_says_that_it_compiles_and_the_next_does_without_numba(tmp_path):
    first, second = python(RELU + USERS_OWN, tmp_path), python(RELU, tmp_path)
    assert (first.stdout, first.stderr.count("compiling CPU kernels")) == ("True\n", 1)
    assert (second.stdout, second.stderr) == ("False\n", "")


def test_damaged_code_is_not_loaded(tmp_path):
    native._store(path := tmp_path / "kernel.bin", b"code")
    assert native._stored(path) == b"code"
    for damaged in path.read_bytes()[:-1], b"":
        path.write_bytes(damaged)
        assert native._stored(path) is None


def test_a_cache_that_cannot_be_written_is_only_a_notice(tmp_path, caplog):
    (tmp_path / "file").touch()
    native._store(path := tmp_path / "file" / "kernel.bin", b"code")
    assert native._stored(path) is None
    assert "cannot be written" in caplog.text


REGISTERS = {"AVX-512": (16, 32), "AVX": (8, 16), "NEON": (4, 32), "SSE": (4, 16)}
OUR_REGISTERS = native.machine().lanes, native.machine().registers
PRODUCTS_AND_STRIPS = """
from tests.engines.test_numba_layers import *
test_every_tile_with_every_remainder()
for head in "direct", "depthwise", "narrow groups":
    shape = 2, 20, 9, 11
    assert_same_outputs(*block(head, "PReLU", shape), x=noise(*shape), other=noise(*shape, seed=1))
"""


@pytest.mark.parametrize("processor", [name for name, each in REGISTERS.items() if each != OUR_REGISTERS])
def test_the_tiles_of_other_processors(processor):
    """LLVM splits or joins their registers to suit this one."""
    code = f"from caffelite.engines.numba.native import *\nMachine.lanes, Machine.registers = {REGISTERS[processor]}"
    python(code + PRODUCTS_AND_STRIPS, native.cache_folder().parent)


def test_products_and_strips_compile_for_arm(tmp_path):
    python(
        """
import llvmlite.binding as llvm, numpy as np
from caffelite.engines.numba import native
llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
native.machine = lambda: native.Machine("aarch64-unknown-linux-gnu", "generic", "")
from caffelite.engines.numba.kernels.conv_arguments import Finish, Product, Strips
from caffelite.engines.numba.kernels.compiler import compile_kernel
table = np.zeros(1, np.int64)
product = Product(None, table, table, 0, None, 0, 0, 0, None, table, *[0] * 10, False, Finish(), True)
strips = Strips(3, 3, 1, 1, 4, 0, 0, None, 0, 0, 0, None, None, *[0] * 8, Finish(), False)
for given in product, strips:
    assert compile_kernel(given, "entry", native.machine())[18] == 183, "ELF's number for AArch64"
""",
        tmp_path,
    )
