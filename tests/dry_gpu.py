"""A stand-in for the GPU, to test what the host does for it.

Memory is NumPy's, and kernels compute nothing. With `compiles` set, each kernel that is asked for is compiled by
NVRTC, and every launch's arguments are checked against the compiled signature.
"""

import collections
import contextlib
import ctypes
import functools
import re
import types
from unittest.mock import MagicMock

import numpy as np

from caffelite.blob import Value
from caffelite.devices import cuda, faults, launch, libraries, mode, staging
from caffelite.devices.formats import FLOAT64
from caffelite.engines import Registry, tuning
from caffelite.engines.caffe import gemm, head, lt
from caffelite.process import randomness


@functools.cache
def compile_with_nvrtc(source, name, architecture):
    """Returns the kinds of the kernel's parameters: "double", "word" or a structure's size."""
    from cuda.bindings import nvrtc

    def checked(status, *results):
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, text(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        return results

    def text(size, content):
        buffer = b" " * size(program)[1]
        content(program, buffer)
        return buffer.decode()

    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    checked(*nvrtc.nvrtcAddNameExpression(program, name.encode()))
    options = [b"--std=c++17", b"--device-as-default-execution-space", f"-arch=sm_{architecture}".encode()]
    checked(*nvrtc.nvrtcCompileProgram(program, len(options), options))
    signature = re.search(r"\.entry [^(]*\(([^)]*)\)", text(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX))[1]
    nvrtc.nvrtcDestroyProgram(program)
    return [
        int(size[1]) if (size := re.search(r"\[(\d+)\]", parameter)) else "double" if ".f64" in parameter else "word"
        for parameter in signature.split(",")
    ]


def oldest_architecture():
    """The GTX 10 series with CUDA 12, and Turing with CUDA 13."""
    from cuda.bindings import nvrtc

    return 61 if nvrtc.nvrtcVersion()[1] == 12 else 75


def _kind(argument):
    if isinstance(argument, np.ndarray) and argument.dtype.names:
        return argument.itemsize
    return "double" if isinstance(argument, float) else "word"


class Shuttle:
    def __init__(self, counts, size):
        self.memory, self._counts = np.zeros(size, np.uint8), counts

    def queue(self, address, size, up):
        self._counts["uploads" if up else "downloads"] += 1
        ctypes.memmove(*(address, self.memory.ctypes.data)[:: 1 if up else -1], size)

    def wait(self):
        pass


class DryGpu:
    def __init__(self):
        self.compiles = False
        self.counts = collections.Counter()
        self.kernels = set()
        self.launched = []
        self.queued = []

    def install(self, monkeypatch):
        replacements = {
            "cupy": lambda: np,
            "activate": lambda: None,
            "stream": lambda: 0,
            "synchronize": lambda: None,
            "chip": lambda: cuda.Chip("dry", (9, 0), 132, 80 << 30),
            "chosen_chip": lambda: cuda.chip(),
            "wait_for_stream": lambda: None,
            "Shuttle": functools.partial(Shuttle, self.counts),
            "apart": contextlib.nullcontext,
            "zeros": self._counted("allocations", np.zeros),
            "address": lambda array: array.ctypes.data,
            "upload": self._counted("uploads", np.copyto),
            "download": self._counted("downloads", np.copyto),
            "pinned_bytes": lambda count: np.zeros(count, np.uint8),
            "record_event": lambda: types.SimpleNamespace(synchronize=lambda: None),
            "upload_ahead": self._counted("uploads ahead", lambda to, pinned, _: np.copyto(to[: pinned.size], pinned)),
            "beside": contextlib.nullcontext,
            "fill_bytes": lambda array, byte: array.view(np.uint8).fill(byte),
            "new_fault": lambda describe: faults.Fault(np.zeros(2), describe, lambda: None),
            "compile_function": self._function,
            "allow_shared_memory": lambda *_: None,
            "resident_blocks": lambda *_: launch.MOST_BLOCKS,
            "Lanes": lambda: self,
            "capture": self._counted("captures", self._capture),
        }
        for name, replacement in replacements.items():
            monkeypatch.setattr(cuda, name, replacement)
        monkeypatch.setattr(staging, "_idle", collections.deque())
        monkeypatch.setattr(mode, "_gpu_mode", True)
        monkeypatch.setattr(Registry.engines["CUDNN"], "kernels_for", lambda _: [])
        monkeypatch.setattr(libraries, "why_no_cudnn", lambda: "")
        monkeypatch.setattr(libraries, "fits_cluster", lambda *_: True)
        monkeypatch.setattr(gemm, "cublas", MagicMock)
        monkeypatch.setattr(gemm, "_handle", MagicMock)
        monkeypatch.setattr(lt, "cublaslt", MagicMock)
        monkeypatch.setattr(lt, "_handle", MagicMock)
        monkeypatch.setattr(lt, "_suggestions", lambda product: [lt._Suggestion()])
        monkeypatch.setattr(randomness, "_masks", Value(FLOAT64, (1,)))
        monkeypatch.setattr(head, "_keeps_nan", {})
        monkeypatch.setattr(tuning, "SMALLEST_TIMED", np.inf)
        launch._compiled.cache_clear()
        yield self
        launch._compiled.cache_clear()

    def run(self, lane, after, work):
        """As cuda.Lanes."""
        work()
        self.queued.append((lane, after, work))
        return len(self.queued) - 1

    def join(self):
        pass

    def _counted(self, name, function):
        def counted(*arguments):
            self.counts[name] += 1
            return function(*arguments)

        return counted

    def _capture(self, work):
        before = self.counts.copy()
        work()
        assert self.counts == before, "a capture may not allocate or copy"
        return self._counted("replays", lambda: None)

    def _function(self, source, name):
        template = name.partition("<")[0]
        if self.compiles and template not in self.kernels and not template.startswith("cluster"):
            compile_with_nvrtc(source, name, oldest_architecture())
        self.kernels.add(template)

        def run(blocks, threads, arguments, *_):
            self.launched.append(template)
            if self.compiles:
                assert [_kind(argument) for argument in arguments] == compile_with_nvrtc(source, name, 90), name

        return run
