"""OpenCV's backends and targets, and running one net on a device other than the process's."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ..devices import mode
from ..errors import EngineError, logger

DNN_BACKEND_DEFAULT, DNN_BACKEND_HALIDE, DNN_BACKEND_INFERENCE_ENGINE, DNN_BACKEND_OPENCV = range(4)
DNN_BACKEND_VKCOM, DNN_BACKEND_CUDA, DNN_BACKEND_WEBNN, DNN_BACKEND_TIMVX, DNN_BACKEND_CANN = range(4, 9)
DNN_TARGET_CPU, DNN_TARGET_OPENCL, DNN_TARGET_OPENCL_FP16, DNN_TARGET_MYRIAD, DNN_TARGET_VULKAN = range(5)
DNN_TARGET_FPGA, DNN_TARGET_CUDA, DNN_TARGET_CUDA_FP16, DNN_TARGET_HDDL, DNN_TARGET_NPU = range(5, 10)
DNN_TARGET_CPU_FP16 = 10

CUDA_TARGETS = DNN_TARGET_CUDA, DNN_TARGET_CUDA_FP16

_switching = threading.RLock()


@contextmanager
def on_device(gpu: bool) -> Iterator[None]:
    if not gpu and not mode.gpu_mode():  # nets on the CPU may run side by side
        yield
        return
    with _switching:
        before = mode.gpu_mode()
        try:
            _set_mode(gpu)
            yield
        finally:
            _set_mode(before)


def _set_mode(gpu: bool) -> None:
    if gpu != mode.gpu_mode():
        (mode.set_mode_gpu if gpu else mode.set_mode_cpu)()


def _why_no_gpu() -> str:
    try:
        with on_device(gpu=True):
            return ""
    except EngineError as error:
        return str(error)


def check_backend(backend: int) -> None:
    if backend not in range(DNN_BACKEND_CANN + 1):
        raise EngineError(f"the backend is {backend!r}; it must be one of the DNN_BACKEND_ constants")


def usable_target(target: int) -> int:
    """The CPU, with a notice, in place of a target that is not there."""
    if target not in range(DNN_TARGET_CPU_FP16 + 1):
        raise EngineError(f"the target is {target!r}; it must be one of the DNN_TARGET_ constants")
    if target in (DNN_TARGET_CPU, DNN_TARGET_CPU_FP16):
        return DNN_TARGET_CPU
    if reason := _why_no_gpu() if target in CUDA_TARGETS else "caffelite has only CPU and CUDA targets":
        logger.warning("Target %d cannot be used, so the net runs on the CPU: %s", target, reason)
        return DNN_TARGET_CPU
    return target


def getAvailableTargets(be: int) -> tuple[int, ...]:
    check_backend(be)
    if be == DNN_BACKEND_CUDA:
        return () if _why_no_gpu() else CUDA_TARGETS
    return (DNN_TARGET_CPU,) if be in (DNN_BACKEND_DEFAULT, DNN_BACKEND_OPENCV) else ()
