"""The engines. Each folder maps the ops that it implements to kernels, in its `KERNELS`. Internal."""

import functools
import importlib
from types import ModuleType

from ..errors import EngineError, did_you_mean
from ..ops import Op
from ..process.interrupts import uninterrupted
from .kernel import Kernel, Setting, Unsupported

CPU_ENGINES = ("NUMBA", "NUMPY")  # each in DEFAULT's order of preference
GPU_ENGINES = ("FUSED", "CUDNN", "CAFFE")
ENGINES = GPU_ENGINES + CPU_ENGINES


def check_engine(engine: str) -> None:
    if engine not in (known := ("DEFAULT", *ENGINES)):
        raise EngineError(f"there is no engine {engine!r}, only {', '.join(known)}{did_you_mean(str(engine), known)}")


def offer(engine: str, op: Op | None, setting: Setting) -> Kernel:
    """The engine's kernel for an op. Raises Unsupported, with the reason, if it has none."""
    kernels = {} if engine == "NUMPY" else _module(engine).KERNELS
    if type(op) not in kernels:
        raise Unsupported("it has no kernel for this layer with these settings")
    if engine == "CUDNN":
        _module(engine).check(setting)
    return kernels[type(op)](op, setting)


@functools.cache
def _module(engine: str) -> ModuleType:
    with uninterrupted():
        return importlib.import_module(f"{__name__}.{engine.lower()}")
